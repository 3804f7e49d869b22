package kernel

import (
	"log/slog"
	"math"
	"os"
	"slices"
	"sync/atomic"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/buffer"
	"go.uber.org/zap/exp/zapslog"
	"go.uber.org/zap/zapcore"
	"golang.org/x/term"

	"github.com/keelson/keelson/kernel/internal/logsink"
)

// Logging provides a *zap.Logger and a *slog.Logger that write to stderr as log.level
// and log.format say, and sends fx's own events there at debug. fx.Replace or
// fx.Decorate of the *zap.Logger changes all three. It needs [Module].
var Logging = fx.Options(eventLogging, fx.Provide(newZapLogger), Slog)

var eventLogging = fx.Options(Once("kernel.Logging"), fx.WithLogger(newEventLogger))

// newZapLogger asks for the level so that the configuration has been read.
func newZapLogger(k *core, _ LogLevel) *zap.Logger { return k.logs.stderr }

// Logger is where the kernel and its modules log: the program's *zap.Logger if it
// provides one, and otherwise stderr.
type Logger struct{ *zap.Logger }

// LogLevel is the level, at first log.level, of the loggers that the kernel builds.
// It can be changed while the program runs.
type LogLevel struct{ zap.AtomicLevel }

type loggerParams struct {
	fx.In
	Core     *core
	Level    LogLevel
	Provided *zap.Logger `optional:"true"`
}

func newLogger(p loggerParams) Logger {
	k := p.Core
	if p.Provided != nil {
		k.useLogger(p.Provided)
		return Logger{k.logs.chosen}
	}
	// A program that has not asked for logs hears only of trouble.
	if !k.store.IsSet("log.level") && p.Level.Level() == zapcore.InfoLevel {
		p.Level.SetLevel(zapcore.WarnLevel)
	}
	k.useLogger(k.logs.stderr)
	return Logger{k.logs.chosen}
}

// logs is where one application logs.
type logs struct {
	level    LogLevel
	sink     *logsink.Sink
	stderr   *zap.Logger  // writes to sink, at level
	warnings zapcore.Core // writes warnings and errors to sink

	chosen *zap.Logger // what [Logger] holds; nil until the program's logger has been built
	hooks  int         // how many hooks, from the first, may close the program's logger
	closed atomic.Bool // the OnStop of one of those has begun
}

func (l *logs) configure(cfg logConfig) error {
	level, err := zap.ParseAtomicLevel(cfg.Level)
	if err != nil {
		return err
	}
	encoder := newEncoder(cfg.Format)
	l.level, l.sink = LogLevel{level}, logsink.New(os.Stderr)
	l.stderr = zap.New(zapcore.NewCore(encoder, l.sink, level))
	l.warnings = zapcore.NewCore(encoder, l.sink, zapcore.WarnLevel)
	return nil
}

// flush writes what is still queued for stderr, unless that is blocked.
func (l *logs) flush() {
	_ = l.sink.Sync() // it reports no errors
	if dropped := l.sink.Dropped(); dropped > 0 {
		zap.New(l.warnings).Warn("stderr was blocked during the stop, and lines were lost", zap.Int64("lost", dropped))
		_ = l.sink.Sync()
	}
}

func newEncoder(format string) zapcore.Encoder {
	layout := zap.NewProductionEncoderConfig()
	layout.TimeKey, layout.EncodeTime, layout.EncodeDuration = "time", zapcore.RFC3339NanoTimeEncoder, zapcore.StringDurationEncoder
	terminal := term.IsTerminal(int(os.Stderr.Fd()))
	if format == "json" || format == "auto" && !terminal {
		return zapcore.NewJSONEncoder(layout)
	}
	layout.EncodeTime, layout.EncodeLevel = zapcore.TimeEncoderOfLayout("15:04:05.000"), zapcore.CapitalLevelEncoder
	layout.ConsoleSeparator = "  "
	if terminal && os.Getenv("NO_COLOR") == "" {
		layout.EncodeLevel = zapcore.CapitalColorLevelEncoder
	}
	return stacksBelow{zapcore.NewConsoleEncoder(layout)}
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
