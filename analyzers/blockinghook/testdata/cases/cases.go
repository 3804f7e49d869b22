package cases

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"time"

	"go.uber.org/fx"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/keelson/keelson/analyzers/blockinghook/testdata/cases/lib"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/lifecycle/bridge"
)

type worker struct {
	srv        *http.Server
	jobs       chan int
	loaded     chan int
	stop, done chan struct{}
}

func newWorker() *worker {
	return &worker{jobs: make(chan int), loaded: make(chan int), stop: make(chan struct{}), done: make(chan struct{})}
}

func (w *worker) Stop() { close(w.stop); close(w.jobs) }

func (w *worker) load() { close(w.loaded); close(w.done) }

func (w *worker) Start(context.Context) error {
	return w.srv.ListenAndServe() // want `blockinghook: ListenAndServe keeps this start hook from returning: nothing after it starts`
}

func (w *worker) poll(ctx context.Context) error {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
			if err := ping(); err != nil {
				return err
			}
		}
	}
}

func (w *worker) serve(wait bool) {
	if wait {
		log.Print(w.srv.ListenAndServe())
	}
}

func ping() error { return nil }

func wrong(lc fx.Lifecycle, w *worker, rpc *grpc.Server, ln net.Listener) {
	lc.Append(fx.Hook{OnStart: w.Start})
	lc.Append(fx.StartHook(w.srv.ListenAndServe))                   // want `ListenAndServe keeps`
	lc.Append(fx.StartHook(func() error { return rpc.Serve(ln) }))  // want `Serve keeps`
	lc.Append(fx.StartHook(func() error { return lib.Run(":80") })) // want `ListenAndServe \(in lib.Run\) keeps`
	lc.Append(fx.Hook{OnStart: func(ctx context.Context) error {
		return w.poll(ctx) // want `a loop keeps.* SEE for {`
	}})
	lc.Append(fx.StartHook(func() {
		for { // want `a loop keeps`
			time.Sleep(time.Second)
		}
	}))
	lc.Append(fx.StartHook(func() {
		for range time.Tick(time.Second) { // want `a loop keeps`
			ping()
		}
	}))
	lc.Append(fx.StartHook(func() {
		for job := range w.jobs { // want `a loop keeps`
			fmt.Println(job)
		}
	}))
	lc.Append(fx.StartHook(func() {
		for { // want `a loop keeps`
			select {
			case <-w.stop:
				return
			case <-w.jobs:
			}
		}
	}))
	lc.Append(fx.StartHook(func() error {
		for { // want `an accept loop keeps`
			conn, err := ln.Accept()
			if err != nil {
				return err
			}
			go conn.Close()
		}
	}))
	lc.Append(fx.StartHook(func(ctx context.Context) {
		<-ctx.Done() // want `waiting for the context to end keeps`
	}))
	lc.Append(fx.StartHook(func() {
		select {} // want `an empty select keeps`
	}))
	lc.Append(fx.StartHook(func() error {
		var g errgroup.Group
		g.Go(func() error { return w.srv.Serve(ln) }) // want `Serve keeps`
		return g.Wait()
	}))
}

func serveUntil(ctx context.Context, srv *http.Server) error {
	ended := make(chan error, 1)
	go func() { ended <- srv.ListenAndServe() }()
	select {
	case err := <-ended:
		return err
	case <-ctx.Done():
		return srv.Close()
	}
}

func tell(result chan<- error) { result <- nil }

func waitsForItsServer(lc fx.Lifecycle, srv *http.Server) {
	lc.Append(fx.StartHook(func(ctx context.Context) error {
		return serveUntil(ctx, srv) // want `waiting for a server to end keeps.* SEE select {`
	}))
	lc.Append(fx.StartHook(func() error {
		ended := make(chan error, 1)
		go func() {
			if err := srv.ListenAndServe(); err != http.ErrServerClosed {
				ended <- err
			}
		}()
		return <-ended // want `waiting for a server to end keeps`
	}))
}

func waitsForItsServerOnlyToBegin(lc fx.Lifecycle, srv *http.Server) {
	lc.Append(fx.StartHook(func() error {
		ended := make(chan error, 1)
		go func() { ended <- srv.ListenAndServe() }()
		select {
		case err := <-ended:
			return err
		case <-time.After(time.Second):
			return nil
		}
	}))
	lc.Append(fx.StartHook(func() error {
		result := make(chan error, 2)
		go func() {
			result <- ping()
			result <- srv.ListenAndServe()
		}()
		return <-result
	}))
	lc.Append(fx.StartHook(func() error {
		result := make(chan error, 2)
		go func() { result <- srv.ListenAndServe() }()
		go tell(result)
		return <-result
	}))
	lc.Append(fx.StartHook(func() error {
		ended := make(chan error, 1)
		go func() { ended <- srv.ListenAndServe() }()
		srv.Close()
		return <-ended
	}))
}

var others = []any{
	fx.OnStart(func(srv *http.Server) error { return srv.ListenAndServe() }),                  // want `ListenAndServe keeps`
	lifecycle.Hooks(func(context.Context) error { return http.ListenAndServe("", nil) }, nil), // want `ListenAndServe keeps`
	bridge.Service(func(lc fx.Lifecycle) error {
		lc.Append(fx.StartHook(func() error { return http.ListenAndServe("", nil) })) // want `ListenAndServe keeps`
		return nil
	}),
	lifecycle.Worker(func(context.Context) error { return http.ListenAndServe("", nil) }),
}

func right(lc fx.Lifecycle, w *worker, in *bufio.Reader) {
	lc.Append(fx.StartHook(func() {
		go func() { log.Print(w.srv.ListenAndServe()) }()
		go w.poll(context.Background())
		w.serve(false)
	}))
	lc.Append(fx.StartHook(func(ctx context.Context) error {
		for ping() != nil {
			select {
			case <-ctx.Done():
				return ctx.Err()
			case <-time.After(time.Second):
			}
		}
		return nil
	}))
	lc.Append(fx.StartHook(func(ctx context.Context) error {
		warmUp, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		return w.poll(warmUp)
	}))
	lc.Append(fx.StartHook(func() {
		go w.load()
		for range w.loaded {
		}
		for {
			select {
			case <-w.done:
				return
			case <-time.After(time.Second):
			}
		}
	}))
	lc.Append(fx.StartHook(func() error {
		for {
			if _, err := in.ReadString('\n'); err != nil {
				return err
			}
		}
	}))
	lc.Append(fx.StartHook(func(ctx context.Context) error {
		if err := w.poll(ctx); err != io.EOF {
			return err
		}
		return nil
	}))
	lc.Append(fx.StartHook(func() error {
		for try := 0; ; try++ {
			if err := ping(); err == nil || try == 3 {
				return err
			}
			time.Sleep(time.Second)
		}
	}))
}
