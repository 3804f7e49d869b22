package kernel

import (
	"reflect"
	"strings"
	"sync/atomic"

	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/keelson/keelson/kernel/internal/logsink"
)

// eventLogger logs fx's events at debug, errors too, since those reach the caller
// or the controller's log. It also tells the bridge which constructor is running.
type eventLogger struct {
	core *core
	out  atomic.Pointer[fxevent.ZapLogger] // nil until the program's logger has been built
	held []fxevent.Event                   // until then, which is before the start is over
}

// newEventLogger asks for the lifecycle so that the kernel has taken over.
func newEventLogger(k *core, _ fx.Lifecycle) fxevent.Logger {
	l := &eventLogger{core: k}
	provided := k.main != nil && k.main.ownLogger
	if !provided && !k.fx.HasDecorator(loggerKey) {
		l.sendTo(k.logs.stderr)
	}
	return l
}

func (l *eventLogger) LogEvent(event fxevent.Event) {
	k := l.core
	failed := false
	switch e := event.(type) {
	case *fxevent.BeforeRun:
		k.hooks.Attribute(e.Name)
	case *fxevent.Invoking:
		k.hooks.Attribute(e.FunctionName)
	case *fxevent.Invoked:
		failed = e.Err != nil
	case *fxevent.Stopping:
		k.logsStopping()
	case *fxevent.Stopped:
		defer k.logs.flush()
	}

	if l.out.Load() == nil {
		k.noticeLogger()
		switch {
		case k.logs.chosen != nil:
			l.sendTo(k.logs.chosen)
		case failed: // the program's logger will never be built
			l.sendTo(k.logs.stderr)
		default:
			l.held = append(l.held, event)
			return
		}
	}
	if l.enabled() {
		l.out.Load().LogEvent(event)
	}
}

func (l *eventLogger) sendTo(log *zap.Logger) {
	out := &fxevent.ZapLogger{Logger: log.Named("fx")}
	out.UseLogLevel(zapcore.DebugLevel)
	out.UseErrorLevel(zapcore.DebugLevel)
	for _, event := range l.held {
		out.LogEvent(event)
	}
	l.held = nil
	l.out.Store(out)
}

func (l *eventLogger) enabled() bool {
	out := l.out.Load()
	return out == nil || out.Logger.Core().Enabled(zapcore.DebugLevel)
}

// hookEvents returns where the bridge reports each hook, or nil if nothing listens.
func (k *core) hookEvents() fxevent.Logger {
	next := k.fx.EventLogger()
	if next == nil || reflect.TypeOf(next) == reflect.TypeOf(fxevent.NopLogger) {
		return nil
	}
	return &queuedEvents{next: next}
}

// queuedEvents waits for each event to be logged, as fx does, unless the log is blocked.
type queuedEvents struct {
	next  fxevent.Logger
	queue logsink.Queue
}

func (q *queuedEvents) LogEvent(event fxevent.Event) {
	if own, ok := q.next.(*eventLogger); ok && !own.enabled() {
		return
	}
	q.queue.Do(func() {
		logsink.SurviveClosedOutput()
		q.next.LogEvent(event)
	}, logsink.Patience)
}

// isProgramsEvent is false for an event about the kernel's own two hooks, which stand for
// all the others.
func isProgramsEvent(event fxevent.Event) bool {
	var caller string
	switch e := event.(type) {
	case *fxevent.OnStartExecuting:
		caller = e.CallerName
	case *fxevent.OnStartExecuted:
		caller = e.CallerName
	case *fxevent.OnStopExecuting:
		caller = e.CallerName
	case *fxevent.OnStopExecuted:
		caller = e.CallerName
	}
	return !strings.HasPrefix(caller, reflect.TypeFor[core]().PkgPath()+".(*core).")
}
