package relay

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/serving"
)

// ErrorFilter keeps the text of a server's errors from its clients, since that text can
// name hosts, users and queries. The zero value is ready to use.
type ErrorFilter struct {
	second   atomic.Int64 // the Unix time in which warnings are being counted
	warnings atomic.Int64
}

// maxWarningsPerSecond keeps a dependency's outage, which fails every call, from
// flooding the log.
const maxWarningsPerSecond = 10

// hasStatus is an error that says what a gRPC client is to get.
type hasStatus interface {
	error
	GRPCStatus() *status.Status
}

// ForClient returns the status that the client of ctx may see for err, and logs err if
// the status leaves out some of it. Only a status that the program made keeps its text.
func (f *ErrorFilter) ForClient(ctx context.Context, method string, err error) *status.Status {
	if own, is := err.(hasStatus); is && own.GRPCStatus() != nil { //nolint:errorlint // a wrapped status is the next case
		return own.GRPCStatus()
	}
	var sent *status.Status
	switch wrapped, isWrapped := errors.AsType[hasStatus](err); {
	case isWrapped && wrapped.GRPCStatus() != nil:
		sent = wrapped.GRPCStatus()
	// This comes before the context's errors, since a wait for a handle wraps both.
	case errors.Is(err, lifecycle.ErrUnavailable), errors.Is(err, lifecycle.ErrStopped), errors.Is(err, lifecycle.ErrGenerationEnded):
		sent = Opaque(ctx, codes.Unavailable)
	case errors.Is(err, context.DeadlineExceeded):
		sent = status.FromContextError(context.DeadlineExceeded)
	case errors.Is(err, context.Canceled):
		sent = status.FromContextError(context.Canceled)
	default:
		sent = Opaque(ctx, codes.Unknown)
	}
	f.log(ctx, method, sent.Code(), err)
	return sent
}

func (f *ErrorFilter) log(ctx context.Context, method string, code codes.Code, err error) {
	level := zap.DebugLevel // the client is at fault, or has left
	switch code {
	case codes.Unknown, codes.Internal, codes.DataLoss:
		level = zap.ErrorLevel
	case codes.Unavailable, codes.DeadlineExceeded, codes.Canceled:
		if (code == codes.Unavailable || ctx.Err() == nil) && f.mayWarn() {
			level = zap.WarnLevel
		}
	}
	serving.Logger(ctx).Log(level, "a call failed", zap.String("method", method), zap.Stringer("code", code), zap.String("error", err.Error()))
}

func (f *ErrorFilter) mayWarn() bool {
	now := time.Now().Unix()
	if f.second.Swap(now) != now {
		f.warnings.Store(0)
	}
	return f.warnings.Add(1) <= maxWarningsPerSecond
}

// Opaque returns a status that tells only the id under which the cause is logged.
func Opaque(ctx context.Context, code codes.Code) *status.Status {
	text := "internal error"
	if code == codes.Unavailable {
		text = "temporarily unavailable"
	}
	if id := serving.RequestID(ctx); id != "" {
		text += " (request id " + id + ")"
	}
	return status.New(code, text)
}
