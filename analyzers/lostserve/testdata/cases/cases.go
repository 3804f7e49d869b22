package cases

import (
	"context"
	"errors"
	"log"
	"net"
	"net/http"
	"sync"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/keelson/keelson/analyzers/lostserve/testdata/cases/lib"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/lifecycle/bridge"
)

type web struct{ srv *http.Server }

func (w *web) serve() error { return w.srv.ListenAndServe() }

func (w *web) Start(context.Context) error {
	go w.srv.ListenAndServe() // want `lostserve: the error of ListenAndServe is dropped in a start hook's goroutine: if serving fails`
	return nil
}

func wrong(lc fx.Lifecycle, w *web, rpc *grpc.Server, ln net.Listener, wg *sync.WaitGroup) {
	lc.Append(fx.Hook{OnStart: w.Start})
	lc.Append(fx.StartHook(func() {
		go rpc.Serve(ln) // want `the error of Serve`
		go w.serve()     // want `the error of ListenAndServe`
		go lib.Run()     // want `ListenAndServe \(in lib.Run\)`
		lib.Spawn()      // want `ListenAndServe \(in lib.Spawn\)`
		go func() {
			defer wg.Done()
			_ = w.srv.Serve(ln) // want `the error of Serve`
			log.Print("stopped")
		}()
		wg.Go(func() { http.Serve(ln, nil) }) // want `the error of Serve`
		go func() {
			if err := w.serve(); err != nil && !errors.Is(err, http.ErrServerClosed) { // want `the error of ListenAndServe`
				return
			}
		}()
	}))
}

var others = []any{
	fx.OnStart(func(srv *http.Server) { go srv.ListenAndServe() }),                 // want `is dropped`
	lifecycle.Hooks(func(context.Context) error { go lib.Run(); return nil }, nil), // want `is dropped`
	bridge.Service(func(lc fx.Lifecycle) error {
		lc.Append(fx.StartHook(func() { go lib.Run() })) // want `is dropped`
		return nil
	}),
}

func right(lc fx.Lifecycle, w *web, stop fx.Shutdowner, g *errgroup.Group, failed chan error, logger *zap.Logger) {
	lc.Append(fx.StartHook(func() {
		go func() {
			if err := w.serve(); !errors.Is(err, http.ErrServerClosed) {
				stop.Shutdown(fx.ExitCode(1))
			}
		}()
		go func() {
			defer stop.Shutdown()
			w.serve()
		}()
		go func() { failed <- lib.Run() }()
		go func() { logger.Error("serving ended", zap.Error(w.serve())) }()
		g.Go(w.srv.ListenAndServe)
	}))
	go w.serve() // in no hook
}
