package kerneltest_test

import (
	"context"
	"errors"
	"testing"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
)

func newIndexer() lifecycle.Service {
	return lifecycle.Worker(func(ctx context.Context) error {
		<-ctx.Done()
		return nil
	})
}

func ExampleStart() {
	var t *testing.T // the test's own

	app := kerneltest.Start(t, kernel.Service("indexer", newIndexer))
	app.Fail("indexer", errors.New("drill"))
	app.WaitState("indexer", lifecycle.Up)
}

func ExampleRestartable() {
	var t *testing.T // the test's own

	kerneltest.Restartable(t, newIndexer())
}
