// Package adapt holds adapters and helpers that the cases use from another package.
package adapt

import (
	"context"
	"net/http"

	"go.uber.org/fx"
)

func Plain(f func() error) func(context.Context) error {
	return func(context.Context) error { return f() }
}

func Async(f func() error) func(context.Context) error {
	return Plain(func() error {
		go f()
		return nil
	})
}

func OnStart(lc fx.Lifecycle, f func() error) { lc.Append(fx.Hook{OnStart: Plain(f)}) }

func OnStop(lc fx.Lifecycle, f func() error) { lc.Append(fx.Hook{OnStop: Plain(f)}) }

func Serving(srv *http.Server) func() error {
	return func() error { return srv.ListenAndServe() }
}

type Job struct{ Work func() error }

func (j Job) Start(context.Context) error { return j.Work() }

func StopAfter(app fx.Shutdowner, f func() error) error {
	defer app.Shutdown()
	return f()
}

func Call(f func() error) error { return f() }
