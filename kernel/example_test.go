package kernel_test

import (
	"context"
	"fmt"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
)

type IndexerConfig struct {
	Interval time.Duration `help:"time between passes"`
}

func NewIndexer(cfg IndexerConfig) lifecycle.Service {
	return lifecycle.Func(func(ctx context.Context, ready func()) error {
		fmt.Println("indexing every", cfg.Interval)
		ready()
		<-ctx.Done()
		return nil
	})
}

func ExampleService() {
	app := fx.New(kernel.Module, fx.NopLogger,
		kernel.Config("indexer", IndexerConfig{Interval: time.Minute}),
		kernel.Service("indexer", NewIndexer),
		kernel.Set("indexer.interval", "5s"),
		kernel.Set("log.level", "error"),
	)
	fmt.Println(app.Start(context.Background()), app.Stop(context.Background()))
	// Output:
	// indexing every 5s
	// <nil> <nil>
}
