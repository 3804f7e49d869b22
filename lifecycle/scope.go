package lifecycle

import (
	"context"
	"runtime/pprof"
	"sync"
)

// group is what the units of one controller or one supervisor share.
type group struct {
	mu          sync.Mutex // guards the controller or supervisor, its units and their generations
	scope       *scope     // nil until it first runs
	spareTimers []*unitTimer
}

// scope is what a group's generations inherit. A controller builds one at each Start,
// and a supervisor at each call of Run. It does not change once it is built.
type scope struct {
	ctx        context.Context // values only
	id         string          // the value of the label "lifecycle"
	controller *Controller     // nil under a supervisor that is run directly

	// For a supervisor's children:
	supervised bool
	host       *generation // the generation that runs the supervisor, if any
	service    string      // the controller's service above them
	prefix     string      // the path of the supervisor below that service

	limits   *limits
	stopping chan struct{} // closed when the controller begins to stop
	stream   *eventStream
	profiler *profiler
}

// names returns [Event.Service] and [Event.Child] for one of the group's units.
func (sc *scope) names(unit string) (service, child string) {
	if sc.supervised {
		return sc.service, sc.prefix + unit
	}
	return unit, ""
}

// path joins the two names with a slash.
func (sc *scope) path(unit string) string {
	service, child := sc.names(unit)
	if service == "" || child == "" {
		return service + child
	}
	return service + "/" + child
}

// labels returns a context that holds only the profiler labels of one of the group's
// units. Setting them all at once is cheaper than adding to those of sc.ctx.
func (sc *scope) labels(unit string) context.Context {
	if sc.supervised {
		return pprof.WithLabels(context.Background(), pprof.Labels(labelChild, sc.prefix+unit, labelLifecycle, sc.id, labelService, sc.service))
	}
	return pprof.WithLabels(context.Background(), pprof.Labels(labelLifecycle, sc.id, labelService, unit))
}

func (sc *scope) routineImportance() importance {
	if sc.supervised {
		return childRoutine
	}
	return routine
}
