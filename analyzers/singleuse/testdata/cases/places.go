package cases

import (
	"context"
	"database/sql"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"

	"go.uber.org/fx"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/lifecycle/bridge"
)

var global = &http.Server{}

func serveGlobal(ctx context.Context) error {
	return global.ListenAndServe() // want `the HTTP server cases.global.* SEE var global`
}

func serveLocal(ctx context.Context) error { return new(http.Server).ListenAndServe() }

type api struct{ srv http.Server }

func (a *api) serve(ctx context.Context, ready func()) error {
	ready()
	return a.srv.ListenAndServe() // want `the HTTP server a.srv`
}

func (a *api) notAService() error { return a.srv.ListenAndServe() }

type opener struct{ file *os.File }

func (o *opener) open(context.Context) (err error) {
	o.file, err = os.Open("f")
	return err
}

func (o *opener) close(context.Context) error { return o.file.Close() }

func forms(a *api, o *opener, ln net.Listener) []lifecycle.Service {
	captured, stopped := &http.Server{}, &http.Server{}
	var rebuilt *http.Server
	return []lifecycle.Service{
		lifecycle.Worker(serveGlobal),
		lifecycle.Worker(serveLocal),
		lifecycle.Func(a.serve),
		lifecycle.Func(func(ctx context.Context, ready func()) error {
			ready()
			return ln.Close() // want `the listener ln`
		}),
		lifecycle.Hooks(
			func(context.Context) error {
				go func() { log.Print(captured.ListenAndServe()) }() // want `the HTTP server captured.* SEE captured, stopped :=`
				return nil
			},
			func(ctx context.Context) error { return captured.Shutdown(ctx) }),
		lifecycle.Hooks(
			func(context.Context) error {
				rebuilt = &http.Server{}
				return nil
			},
			func(ctx context.Context) error { return rebuilt.Shutdown(ctx) }),
		lifecycle.Hooks(nil, stopped.Shutdown), // want `Shutdown uses up the HTTP server.* SEE captured, stopped :=`
		lifecycle.Hooks(o.open, o.close),
	}
}

func implicitFunc(file *os.File) lifecycle.Func {
	return func(ctx context.Context, ready func()) error {
		ready()
		return file.Close() // want `the file file`
	}
}

func bridged(shared *sql.DB) lifecycle.Service {
	return bridge.Service(func(lc fx.Lifecycle) error {
		own, err := sql.Open("", "")
		lc.Append(fx.StopHook(own.Close))
		lc.Append(fx.Hook{OnStop: func(context.Context) error {
			return shared.Close() // want `the connection shared`
		}})
		return err
	})
}

func children(ctx context.Context, s *lifecycle.Supervisor) error {
	return s.Sync(ctx, nil, func(name string) lifecycle.Service {
		cmd := exec.Command(name)
		return lifecycle.Worker(func(context.Context) error { return cmd.Run() }) // want `the command cmd`
	})
}

type generic[T any] struct{ out chan T }

func (g *generic[T]) finish() { close(g.out) } // want `the channel g.out`

func (g *generic[T]) Run(ctx context.Context, ready func()) error {
	defer g.finish()
	ready()
	return nil
}
