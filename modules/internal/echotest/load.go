package echotest

import (
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"
)

// RestartUnderLoad restarts each service so many times, while every call is made over
// and over by a client of its own. No call may fail, and between restarts the
// clients take turns to show that they are served.
func (a *App) RestartUnderLoad(times int, calls []func() error, services ...string) {
	a.t.Helper()
	var clients sync.WaitGroup
	var done atomic.Bool
	answered := make([]chan struct{}, len(calls))
	for i, call := range calls {
		answered[i] = make(chan struct{})
		clients.Go(func() {
			defer close(answered[i])
			for !done.Load() {
				if err := call(); err != nil {
					a.t.Errorf("client %d: %v", i, err)
					return
				}
				select {
				case answered[i] <- struct{}{}:
				default:
				}
			}
		})
	}
	defer clients.Wait()
	defer done.Store(true)
	for i := 0; i < times*len(services) && !a.t.Failed(); i++ {
		Await(a.t, answered[i%len(calls)])
		if err := a.Controller.Restart(Context(a.t), services[i%len(services)]); err != nil {
			a.t.Fatal(err)
		}
	}
}

// NoLeaks returns a check that no goroutine or file descriptor has been added since.
func NoLeaks(t testing.TB) (check func()) {
	descriptors := func() int {
		open, _ := os.ReadDir("/dev/fd") // none, where there is no such directory
		return len(open)
	}
	descriptors() // the first use starts the poller, which has its own
	before, goroutines := descriptors(), goleak.IgnoreCurrent()
	return func() {
		t.Helper()
		goleak.VerifyNone(t, goroutines)
		if after := descriptors(); after > before {
			t.Errorf("%d file descriptors are open, up from %d", after, before)
		}
	}
}
