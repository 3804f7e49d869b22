package lifecycle

import (
	"context"
	"runtime/pprof"
	"sync"
	"time"

	"github.com/keelson/keelson/probes"
)

// layer is a Controller or a Supervisor, as its services see it. Its methods are
// called with the group's lock held.
type layer interface {
	// changed reacts to u's move from an earlier state.
	changed(u *unit, from State)
	// blocker returns something that u needs and is down, or nil.
	blocker(u *unit) *unit
	// released reacts to the late return of u's abandoned generation.
	released(u *unit)
	// whyNever explains why u, which is not up, will not be; or gives "".
	whyNever(u *unit) string
}

// group is what the two layers have in common.
type group struct {
	mu    sync.Mutex // guards the layer and all its units and generations
	layer layer
	scope *scope // nil while the layer has never run

	alarms   []*alarm // stopped, and kept for reuse
	relaying bool     // a hook's goroutine holds the lock, and is free to take baton
	baton    *generation
}

// scope is what the generations of one group share during one run of it. It does
// not change once it is built.
type scope struct {
	ctx        context.Context // values only
	id         string          // the label "lifecycle"
	controller *Controller     // nil under a supervisor that is run directly
	host       *generation     // the supervisor's own generation, if any
	children   bool            // the group is a supervisor
	service    string          // for children: the controller's service above them
	prefix     string          // for children: the path of the supervisor below that service

	stopLimit time.Duration
	stopping  chan struct{} // closed when the controller begins to stop
	probes    *probes.Registry
	stream    *stream
	profiler  *profiler
}

// names places one of the group's units in the tree.
func (sc *scope) names(unit string) (service, child string) {
	if sc.children {
		return sc.service, sc.prefix + unit
	}
	return unit, ""
}

func (sc *scope) path(unit string) string {
	if sc.children && sc.service != "" {
		return sc.service + "/" + sc.prefix + unit
	}
	return unit
}

// labels returns a context that holds only the profiler labels of one of the group's
// units. Setting them all at once is cheaper than adding to those of sc.ctx.
func (sc *scope) labels(unit string) context.Context {
	if sc.children {
		return pprof.WithLabels(context.Background(), pprof.Labels(labelChild, sc.prefix+unit, labelLifecycle, sc.id, labelService, sc.service))
	}
	return pprof.WithLabels(context.Background(), pprof.Labels(labelLifecycle, sc.id, labelService, unit))
}

func (sc *scope) programStopping() bool { return closed(sc.stopping) }

func closed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

// signal wakes those who wait for a change, and costs nothing if none do. The
// lock of what changes guards it.
type signal struct{ ch chan struct{} }

func (s *signal) next() <-chan struct{} {
	if s.ch == nil {
		s.ch = make(chan struct{})
	}
	return s.ch
}

func (s *signal) notify() {
	if s.ch != nil {
		close(s.ch)
		s.ch = nil
	}
}

// await gives up mu, which must be held, until done holds or ctx ends.
func (s *signal) await(ctx context.Context, mu *sync.Mutex, done func() bool) error {
	for !done() {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		changed := s.next()
		mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		mu.Lock()
	}
	return nil
}
