package cases

import (
	"context"
	"errors"
	"log"
	"os"
	"os/signal"
	"syscall"
	"testing"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/keelson/keelson/analyzers/signalowner/testdata/cases/lib"
	"github.com/keelson/keelson/lifecycle"
)

type logger interface {
	Infof(string, ...any)
	Fatalf(string, ...any)
}

type wrong struct {
	zap *zap.Logger
	log logger
}

var stopSignals = []os.Signal{syscall.SIGHUP, syscall.SIGTERM}

func must(err error) {
	if err != nil {
		log.Fatal(err) // want `signalowner: log.Fatal ends the process from inside a service or hook.* SEE must\(ctx.Err\(\)\)`
	}
}

func (w *wrong) Run(ctx context.Context, ready func()) error {
	ready()
	c := make(chan os.Signal, 1)
	signal.Notify(c, os.Interrupt)                      // want `signal.Notify listens for a stop signal inside a service or hook`
	signal.Notify(c)                                    // want `listens for a stop signal`
	signal.Notify(c, stopSignals...)                    // want `listens for a stop signal`
	ctx, _ = signal.NotifyContext(ctx, syscall.SIGTERM) // want `signal.NotifyContext listens`
	must(ctx.Err())
	lib.Must(ctx.Err())                 // want `os.Exit \(in lib.Must\) ends`
	go func() { w.zap.Fatal("lost") }() // want `zap.Logger.Fatal ends`
	w.zap.Sugar().Fatalw("lost")        // want `Fatalw ends`
	w.log.Fatalf("lost")                // want `Fatalf ends`
	os.Exit(1)                          // want `os.Exit ends`
	return nil
}

type right struct{ t testing.TB }

func (r *right) Run(ctx context.Context, ready func()) error {
	ready()
	signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP)
	lifecycle.RequestStop(ctx, errors.New("finished"))
	r.t.Fatal("ends only the test")
	return ctx.Err()
}

func hooks(lc fx.Lifecycle) lifecycle.Service {
	lc.Append(fx.StartStopHook(
		func() { signal.Notify(nil, syscall.SIGINT) }, // want `listens for a stop signal`
		func() { os.Exit(0) },                         // want `os.Exit ends`
	))
	return lifecycle.Hooks(nil, func(context.Context) error {
		log.Fatalln("stopping") // want `log.Fatalln ends`
		return nil
	})
}

func main() {
	ctx, _ := signal.NotifyContext(context.Background(), os.Interrupt)
	log.Fatal(lifecycle.NewController().Start(ctx))
}
