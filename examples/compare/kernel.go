package main

import (
	"context"
	"io"
	"log/slog"
	"sync"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
)

// quiet is the kernel with logging off.
var quiet = fx.Options(kernel.Module, fx.NopLogger, fx.Supply(zap.NewNop()))

// quietInfoLogger does all the work of logging at the default level.
func quietInfoLogger() *slog.Logger { return slog.New(slog.NewJSONHandler(io.Discard, nil)) }

func init() {
	const services = 50
	slowStart := func(context.Context) error { time.Sleep(10 * time.Millisecond); return nil }
	timeStart := func(m *meter, opts ...fx.Option) {
		app := fx.New(opts...)
		m.time(1, func() { check(app.Start(context.Background())) })
		check(app.Stop(context.Background()))
	}
	add(row{group: 2, name: "Start 50 independent 10 ms services", against: "fx hooks", target: 30, contenders: []contender{
		{keelson, func(m *meter) {
			opts := []fx.Option{quiet}
			for _, name := range numbered("s", services) {
				opts = append(opts, kernel.Service(name, func() lifecycle.Service { return lifecycle.Hooks(slowStart, nil) }))
			}
			timeStart(m, opts...)
		}},
		{"fx hooks", func(m *meter) { timeStart(m, fx.NopLogger, appendHooks(services, slowStart)) }},
		{"floor", func(m *meter) {
			m.time(1, func() {
				var wg sync.WaitGroup
				for range services {
					wg.Go(func() { check(slowStart(context.Background())) })
				}
				wg.Wait()
			})
		}},
	}})

	wholeLife := func(base fx.Option) func(*meter) {
		return func(m *meter) {
			m.loop(1, 20, func(int) {
				// The deadlines are the ones that fx.App.Run gives.
				ctx, cancel := context.WithTimeout(context.Background(), fx.DefaultTimeout)
				defer cancel()
				app := fx.New(base, appendHooks(1000, nothing))
				check(app.Start(ctx))
				check(app.Stop(ctx))
			})
		}
	}
	add(row{group: 2, name: "Build, start and stop 1,000 plain hooks", against: "fx", target: 1, contenders: []contender{
		{keelson, wholeLife(quiet)}, {"fx", wholeLife(fx.NopLogger)},
	}})
}

func nothing(context.Context) error { return nil }

func appendHooks(n int, start func(context.Context) error) fx.Option {
	return fx.Invoke(func(lc fx.Lifecycle) {
		for range n {
			lc.Append(fx.Hook{OnStart: start, OnStop: nothing})
		}
	})
}
