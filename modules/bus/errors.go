package bus

import (
	"errors"
	"fmt"
	"time"
)

// The bus also wraps lifecycle.ErrUnavailable when the broker cannot be reached,
// lifecycle.ErrDuplicate and lifecycle.ErrNotFound for names, and
// errors.ErrUnsupported for a guarantee that it cannot give.
var (
	// ErrInvalid refuses a bad subject, header, id, name or option.
	ErrInvalid = errors.New("invalid")
	// ErrTooLarge refuses a message whose data and headers exceed the backend's limit.
	ErrTooLarge = errors.New("the message is too large")
	// ErrFull refuses a message for which its stream has no room, and ends a
	// [Listener] that has fallen too far behind.
	ErrFull = errors.New("full")
	// ErrExists refuses a message that was published [IfFirst], and whose subject has one.
	ErrExists = errors.New("the subject has a message already")
	// ErrNoResponders fails a request to which nobody is subscribed.
	ErrNoResponders = errors.New("no responders")
)

func invalid(what, value string, why error) error {
	return fmt.Errorf("%w %s %.80q: %w", ErrInvalid, what, value, why)
}

// Permanent marks a handler's error as one that no retry can cure, so that a durable
// message becomes a dead letter at once. Permanent(nil) is nil.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return permanentError{err}
}

// IsPermanent reports whether err wraps a result of [Permanent].
func IsPermanent(err error) bool {
	_, is := errors.AsType[permanentError](err)
	return is
}

type permanentError struct{ error }

func (e permanentError) Unwrap() error { return e.error }

// RetryAfter marks a handler's error with the wait before its durable message is tried
// again, in place of the one that [Retry] gives. The failure spends an attempt as err itself
// would. err may be nil: the message is still retried.
func RetryAfter(delay time.Duration, err error) error {
	if err == nil {
		err = fmt.Errorf("the handler asked for a retry after %v", delay)
	}
	return retryAfterError{err, max(delay, 0)}
}

type retryAfterError struct {
	error
	delay time.Duration
}

func (e retryAfterError) Unwrap() error { return e.error }

// ReplyError is the error with which a responder answered a request.
type ReplyError struct{ Text string }

func (e *ReplyError) Error() string { return "the responder failed: " + e.Text }
