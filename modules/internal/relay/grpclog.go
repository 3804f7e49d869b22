package relay

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"

	"go.uber.org/zap"
	"google.golang.org/grpc/grpclog"
)

// libraryLog has to be package-level state: grpc has one logger for the process, which
// may be replaced only before its first use. A program that sets its own still can.
var libraryLog = &grpcLogger{LoggerV2: grpclog.NewLoggerV2(io.Discard, io.Discard, os.Stderr)}

func init() {
	// Whoever sets this variable is debugging grpc, and wants its own output.
	if os.Getenv("GRPC_GO_LOG_SEVERITY_LEVEL") == "" {
		grpclog.SetLoggerV2(libraryLog)
	}
}

// ForwardLibraryLog sends the errors of grpc and grpc-gateway to log, until stop is
// called. They would otherwise go to stderr as plain text. If a process runs several
// servers, the one that began last gets them.
func ForwardLibraryLog(log *zap.Logger) (stop func()) {
	own := log.Named("grpclog")
	libraryLog.mu.Lock()
	defer libraryLog.mu.Unlock()
	libraryLog.targets = append(libraryLog.targets, own)
	return func() {
		libraryLog.mu.Lock()
		defer libraryLog.mu.Unlock()
		libraryLog.targets = slices.DeleteFunc(libraryLog.targets, func(target *zap.Logger) bool { return target == own })
	}
}

// grpcLogger is grpc's default logger, except for errors while a server is running.
type grpcLogger struct {
	grpclog.LoggerV2

	mu      sync.Mutex // guards targets
	targets []*zap.Logger
}

func (l *grpcLogger) Error(args ...any)                 { l.write(fmt.Sprint(args...)) }
func (l *grpcLogger) Errorln(args ...any)               { l.write(fmt.Sprintln(args...)) }
func (l *grpcLogger) Errorf(format string, args ...any) { l.write(fmt.Sprintf(format, args...)) }

func (l *grpcLogger) write(line string) {
	line = strings.TrimSpace(line)
	switch target := l.target(); {
	case target == nil:
		l.LoggerV2.Error(line)
	case strings.HasPrefix(line, "["): // grpc names its component, as in "[core]"
		target.Error(line)
	default: // grpc-gateway reports what any client can cause, such as a malformed body
		target.Debug(line)
	}
}

func (l *grpcLogger) target() *zap.Logger {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.targets) == 0 {
		return nil
	}
	return l.targets[len(l.targets)-1]
}
