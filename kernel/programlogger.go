package kernel

import (
	"context"
	"log/slog"
	"reflect"
	"sync/atomic"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/internal/fxprivate"
	"github.com/keelson/keelson/kernel/internal/logsink"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// This file is how the kernel uses a *zap.Logger that the program provides. Asking fx for
// it would build it, and all that it needs, earlier than the program does. So the kernel
// only takes note when something else has built it, and asks for it at the start.

var loggerKey = fxprivate.Key{Type: reflect.TypeFor[*zap.Logger]()}

// kernelTypes are built from no hook and no service.
var kernelTypes = []reflect.Type{
	reflect.TypeFor[*core](), reflect.TypeFor[*config.Store](), reflect.TypeFor[LogLevel](), reflect.TypeFor[*Reloader](),
	reflect.TypeFor[*lifecycle.Controller](), reflect.TypeFor[*probes.Registry](), reflect.TypeFor[Name](), reflect.TypeFor[fx.Shutdowner](),
}

func (k *core) noticeLogger() {
	if k.logs.chosen != nil {
		return
	}
	if built, ok := k.fx.Built(loggerKey); ok && !built.IsNil() {
		log, _ := reflect.TypeAssert[*zap.Logger](built)
		k.useLogger(log)
	}
}

// useLogger chooses the logger, the first time that it is called. If the logger was built
// from fx.Lifecycle, any of the hooks so far may be the one that opens or closes it.
func (k *core) useLogger(log *zap.Logger) {
	if k.logs.chosen != nil {
		return
	}
	builtFrom := func(t reflect.Type) bool {
		return log != k.logs.stderr && k.fx.MayNeed(loggerKey, t, kernelTypes...)
	}
	fromHooks := builtFrom(reflect.TypeFor[fx.Lifecycle]())
	fromServices := builtFrom(reflect.TypeFor[predecessor]()) // which every [Service] is given
	k.origins.loggerBuilt(k.controller, fromHooks, fromServices)
	if fromHooks {
		k.logs.hooks = k.hooks.Appended()
	}
	if k.logs.hooks > 0 {
		log = log.WithOptions(zap.WrapCore(func(own zapcore.Core) zapcore.Core {
			return closableCore{closed: &k.logs.closed, own: own, afterwards: k.logs.warnings}
		}))
	}
	k.logs.chosen = log
}

// buildLogger returns the [Logger], once all the program's invokes have run.
func (k *core) buildLogger() (log Logger) {
	err := k.fx.Invoke(func(built Logger) { log = built })
	switch {
	case err == nil:
		return log
	case k.logs.chosen != nil:
		return Logger{k.logs.chosen}
	}
	// The program has no use for this logger itself, so it runs without it, as under fx.
	log = Logger{zap.New(k.logs.warnings)}
	log.Warn("the kernel logs to stderr, because it cannot get the program's logger", zap.Error(err))
	return log
}

// beforeOnStop stops using the program's logger before a hook that may close it.
func (k *core) beforeOnStop(index int) {
	if index >= k.logs.hooks || k.logs.closed.Load() {
		return
	}
	k.controller.FlushLog() // the lines so far belong in the program's logger
	k.logs.closed.Store(true)
	k.controller.FlushLog() // a write that began just now must end first
}

// closableCore writes to the program's own logger until that may have been closed.
type closableCore struct {
	closed          *atomic.Bool
	own, afterwards zapcore.Core
}

func (c closableCore) current() zapcore.Core {
	if c.closed.Load() {
		return c.afterwards
	}
	return c.own
}

func (c closableCore) Enabled(level zapcore.Level) bool { return c.current().Enabled(level) }
func (c closableCore) Sync() error                      { return c.current().Sync() }

func (c closableCore) With(fields []zapcore.Field) zapcore.Core {
	return closableCore{closed: c.closed, own: c.own.With(fields), afterwards: c.afterwards.With(fields)}
}

func (c closableCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	return c.current().Check(entry, checked)
}

func (c closableCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	return c.current().Write(entry, fields)
}

// survivingHandler keeps the controller's lines from killing the process with SIGPIPE,
// since the program's logger may write straight to stdout or stderr.
type survivingHandler struct{ slog.Handler }

func (h survivingHandler) Handle(ctx context.Context, record slog.Record) error {
	logsink.SurviveClosedOutput()
	return h.Handler.Handle(ctx, record)
}
