package natsserver

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/natsserver/internal/store"
)

// logger sends the server's log to zap. The log is also the only place where the server
// tells of its failures, so the logger passes those on to Run and to the store.
type logger struct {
	*zap.SugaredLogger
	store     *store.Store // nil without JetStream
	clustered bool

	started atomic.Bool
	fatal   chan error // holds the first
}

func newLogger(log *zap.Logger, st *store.Store, clustered bool) *logger {
	return &logger{SugaredLogger: log.Sugar(), store: st, clustered: clustered, fatal: make(chan error, 1)}
}

// Noticef is at debug, since a start alone has some thirty notices.
func (l *logger) Noticef(format string, args ...any) { l.Debugf(format, args...) }

func (l *logger) Tracef(format string, args ...any) { l.Debugf(format, args...) }

// Warnf fails a start that could not load a stream or a consumer for lack of descriptors
// or of disk. NATS would run on without it.
func (l *logger) Warnf(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	if !l.started.Load() && strings.HasPrefix(strings.TrimSpace(text), "Error") && isShortage(text) {
		l.Fatalf(format, args...)
		return
	}
	l.Warn(text)
	l.noticeDamage(text, args)
}

// Errorf makes a failed write to the store fatal. NATS would run on, with that stream or
// all of JetStream turned off until a restart, however soon the disk recovered.
func (l *logger) Errorf(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	l.noticeDamage(text, args)
	// In a cluster the same words are used for a member's own disagreements, which its
	// peers settle.
	_, system := errors.AsType[syscall.Errno](quoted(args))
	failedWrite := strings.Contains(strings.ToLower(text), "critical write error") && (!l.clustered || system || isShortage(text))
	if failedWrite || strings.HasSuffix(format, "will be DISABLED") {
		l.Fatalf(format, args...)
		return
	}
	l.Error(text)
}

// noticeDamage tells the store of a damaged record that the server has met.
func (l *logger) noticeDamage(text string, args []any) {
	switch {
	case l.store == nil:
	case strings.Contains(text, "malformed or corrupt message"):
		l.store.Verify()
	case strings.Contains(text, "corrupt record state in") && len(args) > 0:
		// The server cuts the file off as soon as this call returns.
		if err := l.store.Preserve(fmt.Sprint(args[0])); err != nil {
			l.Error(err)
		}
	}
}

// Fatalf only records the error: the server may hold locks that Shutdown needs.
func (l *logger) Fatalf(format string, args ...any) {
	err := fatalError{strings.TrimSpace(fmt.Sprintf(format, args...)), quoted(args)}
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

// isShortage reports whether text tells of a lack of descriptors or of disk. It goes by
// the words because NATS often quotes an error without wrapping it.
func isShortage(text string) bool {
	return slices.ContainsFunc([]syscall.Errno{syscall.EMFILE, syscall.ENFILE, syscall.ENOSPC, syscall.EDQUOT}, func(e syscall.Errno) bool {
		return strings.Contains(text, e.Error())
	})
}

// markShortage makes a failure for lack of descriptors or of disk wrap
// [lifecycle.ErrUnavailable]. Such a lack passes, so the service must not give up on it.
func markShortage(err error) error {
	if err == nil || errors.Is(err, lifecycle.ErrUnavailable) || !isShortage(err.Error()) {
		return err
	}
	return fmt.Errorf("the store is %w: %w", lifecycle.ErrUnavailable, err)
}
