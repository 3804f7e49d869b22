package cases

import (
	"context"
	"log"
	"net/http"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/analyzers/lostserve/testdata/cases/adapt"
)

type hookFunc = func(context.Context) error

func plain(f func() error) hookFunc { return func(context.Context) error { return f() } }

func generic[F ~func() error](f F) hookFunc { return func(context.Context) error { return f() } }

func timed(f hookFunc) hookFunc {
	return func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		return f(ctx)
	}
}

func detached(f hookFunc) hookFunc {
	return func(ctx context.Context) error { return f(context.WithoutCancel(ctx)) }
}

func inOrder(steps ...func() error) hookFunc {
	return func(context.Context) error {
		for _, step := range steps {
			if err := step(); err != nil {
				return err
			}
		}
		return nil
	}
}

func logged(f func() error) hookFunc {
	return func(context.Context) error {
		go func() { log.Print(f()) }()
		return nil
	}
}

func either(f func() error, wait bool) hookFunc {
	return func(context.Context) error {
		if wait {
			return f()
		}
		go func() { log.Print(f()) }()
		return nil
	}
}

func hookOf(start, stop func() error) fx.Hook {
	return fx.Hook{OnStart: func(context.Context) error { return start() }, OnStop: plain(stop)}
}

type simple func() error

func (s simple) start(context.Context) error { return s() }

type starter interface{ Start(context.Context) error }

func starting(s starter) hookFunc { return func(ctx context.Context) error { return s.Start(ctx) } }

type blocker struct{}

func (blocker) Start(context.Context) error {
	return http.ListenAndServe("", nil) // want `blockinghook`
}

func wrongThroughAdapters(lc fx.Lifecycle, srv *http.Server, poll func(context.Context)) {
	lc.Append(fx.Hook{OnStart: plain(func() error {
		go srv.ListenAndServe() // want `lostserve`
		return nil
	})})
	lc.Append(fx.Hook{OnStart: plain(srv.ListenAndServe)})                 // want `blockinghook`
	lc.Append(fx.Hook{OnStart: generic(srv.ListenAndServe)})               // want `blockinghook`
	lc.Append(fx.Hook{OnStart: timed(plain(srv.ListenAndServe))})          // want `blockinghook`
	lc.Append(fx.Hook{OnStart: inOrder(srv.Close, srv.ListenAndServe)})    // want `blockinghook`
	lc.Append(fx.Hook{OnStart: simple(srv.ListenAndServe).start})          // want `blockinghook`
	lc.Append(hookOf(srv.ListenAndServe, srv.Close))                       // want `blockinghook`
	lc.Append(fx.Hook{OnStart: adapt.Plain(srv.ListenAndServe)})           // want `blockinghook`
	lc.Append(fx.Hook{OnStart: adapt.Async(srv.ListenAndServe)})           // want `lostserve`
	lc.Append(fx.Hook{OnStart: adapt.Job{Work: srv.ListenAndServe}.Start}) // want `blockinghook`
	lc.Append(fx.Hook{OnStart: plain(adapt.Serving(srv))})                 // want `blockinghook: ListenAndServe \(in adapt.Serving\)`
	adapt.OnStart(lc, srv.ListenAndServe)                                  // want `blockinghook`
	lc.Append(fx.Hook{OnStart: starting(blocker{})})
	lc.Append(fx.Hook{OnStart: timed(func(ctx context.Context) error {
		go poll(ctx) // want `startctx`
		return nil
	})})
}

func rightThroughAdapters(lc fx.Lifecycle, srv *http.Server, poll func(context.Context)) {
	lc.Append(fx.Hook{OnStart: plain(srv.Close), OnStop: plain(srv.ListenAndServe)})
	lc.Append(hookOf(srv.Close, srv.ListenAndServe))
	adapt.OnStop(lc, srv.ListenAndServe)
	lc.Append(fx.Hook{OnStart: logged(srv.ListenAndServe)})
	lc.Append(fx.Hook{OnStart: either(srv.ListenAndServe, false)})
	lc.Append(fx.Hook{OnStart: detached(func(ctx context.Context) error {
		go poll(ctx)
		return nil
	})})
	lc.Append(fx.Hook{OnStart: timed(func(ctx context.Context) error {
		<-ctx.Done()
		return nil
	})})
	_ = plain(srv.ListenAndServe) // in no hook
}
