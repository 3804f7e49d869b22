package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

var errBoom = errors.New("boom")

// fixture is a controller under a fake clock, and a record of what its services did.
type fixture struct {
	*testing.T
	c       *lifecycle.Controller
	release chan struct{} // closed when the test ends, to free whatever hangs

	mu  sync.Mutex
	log []string
}

func withController(t *testing.T, test func(*fixture), opts ...lifecycle.ControllerOption) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := &fixture{T: t, release: make(chan struct{})}
		w.c = lifecycle.NewController(append([]lifecycle.ControllerOption{lifecycle.WithLogger(nil)}, opts...)...)
		defer func() {
			close(w.release)
			_ = w.c.Stop(context.Background())
		}()
		test(w)
	})
}

func (w *fixture) note(format string, args ...any) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.log = append(w.log, fmt.Sprintf(format, args...))
}

// saw checks what has been noted since the last call.
func (w *fixture) saw(want ...string) {
	w.Helper()
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	if !slices.Equal(w.log, want) {
		w.Errorf("saw %q, want %q", w.log, want)
	}
	w.log = nil
}

// service takes d to start, and notes when it is up and when it stops.
func (w *fixture) service(name string, d time.Duration) lifecycle.Service {
	return lifecycle.Func(func(ctx context.Context, ready func()) error {
		time.Sleep(d)
		w.note("+%s", name)
		ready()
		<-ctx.Done()
		if err := lifecycle.StopContext(ctx).Err(); err != nil {
			w.Errorf("%s stops with a dead context: %v", name, err)
		}
		w.note("-%s", name)
		return nil
	})
}

// ignoresStop ignores its cancellation until the test ends.
func (w *fixture) ignoresStop() lifecycle.Service {
	return lifecycle.Worker(func(context.Context) error {
		<-w.release
		return nil
	})
}

var idle = lifecycle.Worker(func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() })

// failing is up for d, and then fails.
func failing(d time.Duration) lifecycle.Service {
	return lifecycle.Worker(func(ctx context.Context) error {
		select {
		case <-time.After(d):
			return errBoom
		case <-ctx.Done():
			return nil
		}
	})
}

func (w *fixture) ok(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w *fixture) register(name string, svc lifecycle.Service, opts ...lifecycle.Option) {
	w.Helper()
	w.ok(w.c.Register(name, svc, opts...))
}

func (w *fixture) start() { w.Helper(); w.ok(w.c.Start(w.Context())) }
func (w *fixture) stop()  { w.Helper(); w.ok(w.c.Stop(w.Context())) }

// fails checks that err wraps target, if there is one, and has the parts in order.
func (w *fixture) fails(err, target error, parts ...string) {
	w.Helper()
	if err == nil || target != nil && !errors.Is(err, target) {
		w.Fatalf("got %v, want an error wrapping %v", err, target)
	}
	w.has(err.Error(), parts...)
}

func (w *fixture) has(text string, parts ...string) {
	w.Helper()
	rest := text
	var found bool
	for _, part := range parts {
		_, rest, found = strings.Cut(rest, part)
		if !found {
			w.Fatalf("%q lacks %q, in order", text, parts)
		}
	}
}

func (w *fixture) readiness(want probes.Status, parts ...string) {
	w.Helper()
	synctest.Wait()
	report := w.c.Probes().Report(probes.Readiness)
	if report.Status != want {
		w.Fatalf("readiness is %v, want %v", report, want)
	}
	w.has(fmt.Sprint(report.Problems), parts...)
}

func (w *fixture) status(name string) lifecycle.ServiceStatus {
	synctest.Wait()
	services := w.c.Status().Services
	return services[slices.IndexFunc(services, func(s lifecycle.ServiceStatus) bool { return s.Name == name })]
}

func (w *fixture) timed(f func()) time.Duration {
	began := time.Now()
	f()
	return time.Since(began)
}

func equal[T comparable](w *fixture, what string, got, want T) {
	w.Helper()
	if got != want {
		w.Errorf("%s is %v, want %v", what, got, want)
	}
}

// registerRecorder registers a service that hands out the context of each generation.
func (w *fixture) registerRecorder(name string, opts ...lifecycle.Option) <-chan context.Context {
	svc, contexts := recorder()
	w.register(name, svc, opts...)
	return contexts
}

func recorder() (lifecycle.Service, <-chan context.Context) {
	contexts := make(chan context.Context, 100)
	return lifecycle.Worker(func(ctx context.Context) error {
		contexts <- ctx
		<-ctx.Done()
		return nil
	}), contexts
}
