package bridge

import (
	"context"
	"net/url"
	"reflect"
	"runtime"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"

	"github.com/keelson/keelson/lifecycle"
)

// hook is one [fx.Hook] that has been appended.
type hook struct {
	fx.Hook
	owner  *hooks
	caller string // the full name of the function that appended it
	index  int    // how many hooks were appended before it

	// What the hook returned in the current run. The owner's lock guards both.
	startErr, stopErr error
}

func (h *hook) service() lifecycle.Service {
	if h.OnStop == nil {
		return lifecycle.Hooks(h.start, nil)
	}
	return lifecycle.Hooks(h.start, h.stop)
}

func (h *hook) start(generation context.Context) (err error) {
	run := h.owner.currentRun()
	if err := run.startContext.Err(); err != nil || h.OnStart == nil {
		return err
	}
	ctx := startContext(run.startContext, generation)
	defer ctx.hookReturned()
	if run.Events != nil {
		name := h.functionName("onStartName", h.OnStart)
		run.Events.LogEvent(&fxevent.OnStartExecuting{CallerName: h.caller, FunctionName: name})
		began := time.Now()
		defer func() {
			run.Events.LogEvent(&fxevent.OnStartExecuted{CallerName: h.caller, FunctionName: name, Runtime: time.Since(began), Err: err})
		}()
	}
	err = h.OnStart(ctx)
	// The error of a hook that was interrupted does not say why the start failed.
	if err != nil && ctx.Err() == nil {
		h.record(&h.startErr, err)
	}
	return err
}

func (h *hook) stop(controller context.Context) (err error) {
	run := h.owner.currentRun()
	if run.Events != nil {
		name := h.functionName("onStopName", h.OnStop)
		run.Events.LogEvent(&fxevent.OnStopExecuting{CallerName: h.caller, FunctionName: name})
		began := time.Now()
		defer func() {
			run.Events.LogEvent(&fxevent.OnStopExecuted{CallerName: h.caller, FunctionName: name, Runtime: time.Since(began), Err: err})
		}()
	}
	if run.BeforeOnStop != nil {
		run.BeforeOnStop(h.index)
	}
	ctx := stopContext(run.stopContext, controller)
	defer ctx.hookReturned()
	err = h.OnStop(ctx)
	if err != nil {
		h.record(&h.stopErr, err)
	}
	return err
}

func (h *hook) record(field *error, err error) {
	h.owner.mu.Lock()
	defer h.owner.mu.Unlock()
	*field = err
}

// functionName names a function of the hook as fx's events do. fx.StartHook and
// fx.StopHook wrap the function, and keep its name in a private field. If fx renames
// that field, the events name the wrapper instead.
func (h *hook) functionName(field string, f func(context.Context) error) string {
	name := reflect.ValueOf(&h.Hook).Elem().FieldByName(field)
	if name.Kind() == reflect.String && name.Len() > 0 {
		return name.String()
	}
	return unescape(runtime.FuncForPC(reflect.ValueOf(f).Pointer()).Name()) + "()"
}

// unescape undoes the linker's escaping of the dots in a package's path.
func unescape(function string) string {
	if plain, err := url.PathUnescape(function); err == nil {
		return plain
	}
	return function
}
