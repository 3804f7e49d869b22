package kerneltest

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// WaitState waits until a service or a child is in a state, and describes it. For a
// state that soon passes, use [App.WaitEvent].
func (a *App) WaitState(name string, state lifecycle.State) (s lifecycle.ServiceStatus) {
	a.t.Helper()
	a.WaitFor(fmt.Sprintf("%s to be %v", name, state), func() (found bool) {
		s, found = find(a.Controller.Status().Services, name)
		return found && s.State == state
	})
	return s
}

// WaitEvent returns the first event of a kind, about a service or a child, that it has
// not returned before. Events are kept from before the start, so none is missed by
// asking late. An empty name means the application itself.
func (a *App) WaitEvent(name string, kind lifecycle.EventKind) (e lifecycle.Event) {
	a.t.Helper()
	key := eventKey{name, kind}
	next := a.events.returned[key]
	a.WaitFor(fmt.Sprintf("the event %q of %q", kind, name), func() (found bool) {
		e, found = a.events.scan(&next, func(e lifecycle.Event) bool { return e.Kind == kind && subject(e) == name })
		return found
	})
	a.events.returned[key] = next
	return e
}

// WaitReady waits until the readiness probe passes.
func (a *App) WaitReady() {
	a.t.Helper()
	a.WaitFor("readiness", func() bool { return a.Controller.Probes().Report(probes.Readiness).Passes() })
}

// WaitFor waits until done reports true. Like every wait, it fails the test after
// [Patience], with what it waited for and the state of each service and check.
func (a *App) WaitFor(what string, done func() bool) {
	a.t.Helper()
	if !a.within(a.settings.patience, done) {
		a.t.Fatalf("waited %v for %s\n%s", a.settings.patience, what, a.summary())
	}
}

// within asks done after each event and, since not every change has one, at intervals
// that grow with the wait.
func (a *App) within(limit time.Duration, done func() bool) bool {
	for began := time.Now(); !done(); {
		waited := time.Since(began)
		if waited >= limit {
			return false
		}
		select {
		case <-a.events.arrived:
		case <-time.After(min(limit-waited, time.Millisecond+waited/8)):
		}
	}
	return true
}

func (a *App) summary() string {
	var b strings.Builder
	status := a.Controller.Status()
	fmt.Fprintf(&b, "the application is %v", status.State)
	for _, s := range status.Services {
		fmt.Fprintf(&b, "\n  %s: %v, generation %d", s.Name, s.State, s.Generation)
		if s.LastError != "" {
			fmt.Fprintf(&b, ", last error: %s", s.LastError)
		}
	}
	for _, r := range a.Controller.Probes().Results() {
		if r.Status != probes.OK {
			fmt.Fprintf(&b, "\n  check %s is %v: %s", r.Name, r.Status, r.Reason)
		}
	}
	return b.String()
}

func subject(e lifecycle.Event) string {
	if e.Child == "" {
		return e.Service
	}
	return e.Service + "/" + e.Child
}

type eventKey struct {
	name string
	kind lifecycle.EventKind
}

// recording keeps a controller's events.
type recording struct {
	arrived  chan struct{}
	stop     func()
	returned map[eventKey]int // where WaitEvent goes on from

	mu     sync.Mutex // guards events
	events []lifecycle.Event
}

func record(c *lifecycle.Controller) *recording {
	ctx, cancel := context.WithCancel(context.Background())
	var reader sync.WaitGroup
	r := &recording{arrived: make(chan struct{}, 1), returned: map[eventKey]int{}, stop: func() { cancel(); reader.Wait() }}
	events := c.Events(ctx)
	reader.Go(func() {
		for e := range events {
			r.mu.Lock()
			r.events = append(r.events, e)
			r.mu.Unlock()
			select {
			case r.arrived <- struct{}{}:
			default:
			}
		}
	})
	return r
}

// scan returns the first match from *next on, and moves *next past what it has read.
func (r *recording) scan(next *int, match func(lifecycle.Event) bool) (lifecycle.Event, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	i := slices.IndexFunc(r.events[*next:], match)
	if i < 0 {
		*next = len(r.events)
		return lifecycle.Event{}, false
	}
	*next += i + 1
	return r.events[*next-1], true
}

// finish ends the recording, and returns all of it.
func (r *recording) finish() []lifecycle.Event {
	r.stop()
	return r.events
}
