package kerneltest

import (
	"io"
	"log/slog"
	"sync"
	"testing"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/internal/wiring"
)

// logging provides, on t, those of kernel.Main's loggers that own does not. It provides
// them instead of decorating kernel.Logging's, so that fx.Replace is left to the test.
func logging(t testing.TB, own fx.Option) fx.Option {
	out := &testLog{to: t.Output()}
	t.Cleanup(out.close)
	layout := zap.NewDevelopmentEncoderConfig()
	layout.EncodeTime, layout.ConsoleSeparator = zapcore.TimeEncoderOfLayout("15:04:05.000"), "  "
	return fx.Options(
		unlessIn[*zap.Logger](own, fx.Provide(func(level kernel.LogLevel) *zap.Logger {
			return zap.New(zapcore.NewCore(zapcore.NewConsoleEncoder(layout), zapcore.AddSync(out), level))
		})),
		unlessIn[*slog.Logger](own, kernel.Slog),
	)
}

// unlessIn returns provide, unless own provides a T.
func unlessIn[T any](own fx.Option, provide fx.Option) fx.Option {
	if wiring.Provides[T](own) {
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
