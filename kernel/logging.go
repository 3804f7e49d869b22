package kernel

import (
	"log/slog"
	"math"
	"os"
	"slices"

	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"
	"go.uber.org/zap"
	"go.uber.org/zap/buffer"
	"go.uber.org/zap/exp/zapslog"
	"go.uber.org/zap/zapcore"
	"golang.org/x/term"
)

// Logging provides a *zap.Logger and a *slog.Logger that write to stderr as log.level
// and log.format say, and sends fx's own events there at debug. fx.Replace or
// fx.Decorate of the *zap.Logger changes all three. It needs [Module].
var Logging = fx.Options(
	Once("kernel.Logging"),
	fx.Provide(
		(*core).stderrLogger,
		func(log *zap.Logger) *slog.Logger { return slog.New(slogHandler(log)) },
	),
	fx.WithLogger(newEventLogger),
)

// Logger is where the kernel and its modules log: the program's *zap.Logger if it
// provides one, and otherwise stderr.
type Logger struct{ *zap.Logger }

// LogLevel is the level, at first log.level, of the loggers that the kernel builds.
// It can be changed while the program runs.
type LogLevel struct{ zap.AtomicLevel }

type loggerParams struct {
	fx.In
	Core  *core
	Level LogLevel
	Own   *zap.Logger `optional:"true"`
}

func newLogger(p loggerParams) Logger {
	if p.Own != nil {
		return Logger{p.Own}
	}
	return Logger{p.Core.stderrLogger(p.Level)}
}

func (k *core) stderrLogger(level LogLevel) *zap.Logger {
	format := k.config.log.Format
	layout := zap.NewProductionEncoderConfig()
	layout.TimeKey, layout.EncodeTime, layout.EncodeDuration = "time", zapcore.RFC3339NanoTimeEncoder, zapcore.StringDurationEncoder
	encoder := zapcore.NewJSONEncoder(layout)
	if terminal := term.IsTerminal(int(os.Stderr.Fd())); format == "console" || format == "auto" && terminal {
		layout.EncodeTime, layout.EncodeLevel = zapcore.TimeEncoderOfLayout("15:04:05.000"), zapcore.CapitalLevelEncoder
		layout.ConsoleSeparator = "  "
		if terminal && os.Getenv("NO_COLOR") == "" {
			layout.EncodeLevel = zapcore.CapitalColorLevelEncoder
		}
		encoder = stacksBelow{zapcore.NewConsoleEncoder(layout)}
	}
	k.ownLogger = zap.New(zapcore.NewCore(encoder, zapcore.Lock(os.Stderr), level))
	return k.ownLogger
}

// stacksBelow prints a "stack" field as lines under its entry, not as one escaped
// string.
type stacksBelow struct{ zapcore.Encoder }

func (e stacksBelow) Clone() zapcore.Encoder { return stacksBelow{e.Encoder.Clone()} }

func (e stacksBelow) EncodeEntry(entry zapcore.Entry, fields []zapcore.Field) (*buffer.Buffer, error) {
	if i := slices.IndexFunc(fields, func(f zapcore.Field) bool { return f.Key == "stack" && f.Type == zapcore.StringType }); i >= 0 {
		entry.Stack, fields = fields[i].String, slices.Concat(fields[:i], fields[i+1:])
	}
	return e.Encoder.EncodeEntry(entry, fields)
}

func slogHandler(log *zap.Logger) slog.Handler {
	return zapslog.NewHandler(log.Core(), zapslog.WithName(log.Name()), zapslog.AddStacktraceAt(math.MaxInt))
}

// eventLogger logs fx's events at debug, errors too, since those reach the caller
// or the controller's log. It also tells the bridge which constructor is running.
type eventLogger struct {
	core *core
	out  fxevent.ZapLogger
}

func newEventLogger(k *core, log *zap.Logger) fxevent.Logger {
	l := &eventLogger{core: k, out: fxevent.ZapLogger{Logger: log.Named("fx")}}
	l.out.UseLogLevel(zapcore.DebugLevel)
	l.out.UseErrorLevel(zapcore.DebugLevel)
	return l
}

func (l *eventLogger) LogEvent(event fxevent.Event) {
	switch e := event.(type) {
	case *fxevent.BeforeRun:
		l.core.hooks.Attribute(e.Name)
	case *fxevent.Invoking:
		l.core.hooks.Attribute(e.FunctionName)
	}
	if l.out.Logger.Core().Enabled(zapcore.DebugLevel) {
		l.out.LogEvent(event)
	}
}
