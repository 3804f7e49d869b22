package cases

import (
	"errors"
	"fmt"
	"log"
	"net/http"
	"time"

	"go.uber.org/fx"
	"golang.org/x/sync/errgroup"

	"github.com/keelson/keelson/analyzers/lostserve/testdata/cases/adapt"
)

func stopOnFailure(app fx.Shutdowner, f func() error) error {
	err := f()
	if err != nil {
		app.Shutdown(fx.ExitCode(1))
	}
	return err
}

func stopAfter(app fx.Shutdowner, f func()) {
	f()
	app.Shutdown()
}

func shutDown(app fx.Shutdowner) { app.Shutdown() }

func deferStop(app fx.Shutdowner, f func() error) error {
	defer shutDown(app)
	return f()
}

func notifyAfter(notify func(), f func() error) error {
	err := f()
	notify()
	return err
}

func logAndReturn(f func() error) (err error) {
	defer func() { log.Print(err) }()
	return f()
}

func sendTo(failed chan<- error, f func() error) { go func() { failed <- f() }() }

func discard(f func() error) { _ = f() }

func spawn(f func() error) { go func() { f() }() }

func ignoring(f func() error) func() { return func() { _ = f() } }

func logging(f func() error) func() { return func() { log.Print(f()) } }

func retry(f func() error) (err error) {
	for range 3 {
		err = f()
		time.Sleep(time.Second)
	}
	return err
}

func wrap(f func() error) error {
	if err := f(); err != nil {
		return fmt.Errorf("serving: %w", err)
	}
	return nil
}

func unlessClosed(err error) error {
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
}

func must(err error) {
	if err != nil {
		panic("serving failed")
	}
}

func inGroup(srv *http.Server) error {
	var g errgroup.Group
	g.Go(srv.ListenAndServe)
	return g.Wait()
}

func helpersThatDrop(lc fx.Lifecycle, srv *http.Server) {
	lc.Append(fx.StartHook(func() {
		go discard(srv.ListenAndServe)                     // want `lostserve`
		spawn(srv.ListenAndServe)                          // want `lostserve`
		go wrap(srv.ListenAndServe)                        // want `lostserve`
		go adapt.Call(srv.ListenAndServe)                  // want `lostserve`
		go retry(srv.ListenAndServe)                       // want `lostserve`
		go ignoring(srv.ListenAndServe)()                  // want `lostserve`
		go inGroup(srv)                                    // want `lostserve`
		go func() { unlessClosed(srv.ListenAndServe()) }() // want `lostserve`
		go func() {
			if srv.ListenAndServe() != nil { // want `lostserve`
				log.Print("serving has ended")
			}
		}()
	}))
}

func helpersThatHandle(lc fx.Lifecycle, srv *http.Server, app fx.Shutdowner, failed chan error, broken *bool, notify func()) {
	lc.Append(fx.StartHook(func() {
		go stopOnFailure(app, srv.ListenAndServe)
		go stopOnFailure(app, func() error { return wrap(srv.ListenAndServe) })
		go stopAfter(app, func() { srv.ListenAndServe() })
		go adapt.StopAfter(app, srv.ListenAndServe)
		go deferStop(app, srv.ListenAndServe)
		go notifyAfter(notify, srv.ListenAndServe)
		go logging(srv.ListenAndServe)()
		go logAndReturn(srv.ListenAndServe)
		sendTo(failed, srv.ListenAndServe)
		go func() { must(srv.ListenAndServe()) }()
		go func() { log.Print(wrap(srv.ListenAndServe)) }()
		go func() {
			if srv.ListenAndServe() != nil {
				*broken = true
			}
		}()
		go func() {
			if srv.ListenAndServe() != nil {
				log.Panic("serving has ended")
			}
		}()
	}))
}
