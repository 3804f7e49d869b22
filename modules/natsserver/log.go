package natsserver

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"syscall"

	"go.uber.org/zap"
)

// logger sends the server's log to zap, and its fatal errors to Run.
type logger struct {
	*zap.SugaredLogger
	fatal chan error // holds the first
}

func newLogger(log *zap.Logger) *logger {
	return &logger{log.Sugar(), make(chan error, 1)}
}

// Noticef is at debug, since a start alone has some thirty notices.
func (l *logger) Noticef(format string, args ...any) { l.Debugf(format, args...) }

func (l *logger) Tracef(format string, args ...any) { l.Debugf(format, args...) }

// Errorf makes a failed write to the store fatal. NATS would run on, with that stream or
// all of JetStream turned off until a restart, however soon the disk recovered.
func (l *logger) Errorf(format string, args ...any) {
	_, system := errors.AsType[syscall.Errno](quoted(args))
	if system && strings.Contains(strings.ToLower(format), "critical write error") || strings.HasSuffix(format, "will be DISABLED") {
		l.Fatalf(format, args...)
	} else {
		l.SugaredLogger.Errorf(format, args...)
	}
}

// Fatalf only records the error: the server may hold locks that Shutdown needs.
func (l *logger) Fatalf(format string, args ...any) {
	err := fatalError{fmt.Sprintf(format, args...), quoted(args)}
	if op, ok := errors.AsType[*net.OpError](err.cause); ok && strings.HasPrefix(format, "Error listening on port") {
		err.text = op.Error() + " (set --nats.listen)"
	}
	select {
	case l.fatal <- err:
	default:
		l.Error(err)
	}
}

// quoted returns the error among a message's arguments, if there is one.
func quoted(args []any) error {
	for _, arg := range args {
		if err, ok := arg.(error); ok {
			return err
		}
	}
	return nil
}

// fatalError has the server's words, and wraps the error that they quote.
type fatalError struct {
	text  string
	cause error
}

func (e fatalError) Error() string { return e.text }
func (e fatalError) Unwrap() error { return e.cause }
