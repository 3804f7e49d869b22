package kerneltest

import (
	"io"
	"log/slog"
	"math"
	"strings"
	"sync"
	"testing"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/exp/zapslog"
	"go.uber.org/zap/zapcore"

	"github.com/keelson/keelson/kernel"
)

// logging provides, on t, those of kernel.Main's loggers that own does not. It provides
// them instead of decorating kernel.Logging's, so that fx.Replace is left to the test.
func logging(t testing.TB, own fx.Option) fx.Option {
	out := &testLog{to: t.Output()}
	t.Cleanup(out.close)
	layout := zap.NewDevelopmentEncoderConfig()
	layout.EncodeTime, layout.ConsoleSeparator = zapcore.TimeEncoderOfLayout("15:04:05.000"), "  "
	return fx.Options(
		unlessIn(own, func(level kernel.LogLevel) *zap.Logger {
			return zap.New(zapcore.NewCore(zapcore.NewConsoleEncoder(layout), zapcore.AddSync(out), level))
		}),
		unlessIn(own, func(log *zap.Logger) *slog.Logger {
			return slog.New(zapslog.NewHandler(log.Core(), zapslog.AddStacktraceAt(math.MaxInt)))
		}),
	)
}

// unlessIn provides a constructor's result unless own does. fx has no way to ask but a
// dry run, which calls no constructor.
func unlessIn(own fx.Option, constructor any) fx.Option {
	provide := fx.Provide(constructor)
	if err := fx.ValidateApp(provide, own, fx.NopLogger); err != nil && strings.Contains(err.Error(), `already provided by "github.com/keelson/keelson/kernel/kerneltest"`) {
		return fx.Options()
	}
	return provide
}

// testLog drops what is written after the test has ended, which would otherwise panic.
type testLog struct {
	mu sync.Mutex // guards to
	to io.Writer
}

func (l *testLog) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.to.Write(line)
}

func (l *testLog) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.to = io.Discard
}
