package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keelson/keelson/probes"
)

var (
	// ErrStopped is the cause of a plain Stop or Detach. It is also wrapped by
	// whatever is refused because the other side has stopped or not yet started:
	// an Attach, a Restart, or the use of a [Handle].
	ErrStopped = errors.New("stopped")
	// ErrRestart is the cause that a generation sees when a restart is requested.
	ErrRestart = errors.New("restart requested")
	// ErrUnavailable marks a failure as the fault of a dependency that is down.
	// A service that fails with it backs off but never gives up. A wait on a
	// [Handle] that runs out of time wraps it.
	ErrUnavailable = errors.New("unavailable")
	// ErrGenerationEnded refuses a caller whose context belongs to a generation
	// that has returned or been abandoned.
	ErrGenerationEnded = errors.New("its generation has ended")
	// ErrDuplicate refuses a name that is in use.
	ErrDuplicate = errors.New("the name is in use")
	// ErrNotFound refuses a name that is not in use.
	ErrNotFound = errors.New("not found")

	errStillRunning = errors.New("its abandoned generation is still running")
	errReturned     = errors.New("returned without being asked to stop (a service that is meant to finish needs lifecycle.Task)")
)

// ServiceError names the service that an error is about.
type ServiceError struct {
	Service string // the name given to Register or Attach
	Err     error
	what    string
}

func (e *ServiceError) Error() string {
	if e.what == "" {
		return fmt.Sprintf("%s: %v", e.Service, e.Err)
	}
	return fmt.Sprintf("%s: %s: %v", e.Service, e.what, e.Err)
}

func (e *ServiceError) Unwrap() error { return e.Err }

// PanicError is a contained panic or runtime.Goexit.
type PanicError = probes.PanicError

// AbandonedError is a generation that had not returned by its stop deadline.
type AbandonedError struct {
	Waited time.Duration
	stack  func() string
}

// Stack returns the service's goroutines as they were just after the deadline.
// They are read in the background, so that reading them cannot delay a stop;
// Stack and Error wait for that.
func (e *AbandonedError) Stack() string {
	if e.stack == nil {
		return ""
	}
	return e.stack()
}

func (e *AbandonedError) Error() string {
	text := fmt.Sprintf("abandoned: still running %v after being asked to stop", e.Waited.Round(time.Millisecond))
	line := probes.UserLine(e.Stack())
	if line != "" {
		text += ", at " + line
	}
	return text
}

// Unwrap returns [context.DeadlineExceeded].
func (e *AbandonedError) Unwrap() error { return context.DeadlineExceeded }

// stopFailure is a failed stop even if it wraps a cancellation error.
type stopFailure struct{ error }

func (e stopFailure) Error() string { return fmt.Sprint(e.error) }
func (e stopFailure) Unwrap() error { return e.error }

// onlyCancellation reports whether err says no more than that the service was
// told to stop. One real error among joined ones is enough to say more.
func onlyCancellation(err, cause error) bool {
	if errors.Is(cause, err) && errors.Is(err, cause) {
		return true
	}
	switch e := err.(type) { //nolint:errorlint // this function visits each wrapped error itself
	case nil:
		return true
	case stopFailure, *PanicError:
		return false
	case interface{ Unwrap() []error }:
		return !slices.ContainsFunc(e.Unwrap(), func(e error) bool { return !onlyCancellation(e, cause) })
	}
	inner := errors.Unwrap(err)
	if inner != nil {
		return onlyCancellation(inner, cause)
	}
	return errors.Is(err, context.Canceled)
}

// withFixedText returns err with its text worked out, so that the text can be read
// under a lock without running user code.
func withFixedText(err error) error { return fmt.Errorf("%w", err) }

// maxNamed bounds the names in one message.
const maxNamed = 10

// listNames joins the first names of total, and counts the rest.
func listNames(names []string, total int, sep string) string {
	names = names[:min(len(names), maxNamed)]
	if total > len(names) {
		return fmt.Sprintf("%s%sand %d more", strings.Join(names, sep), sep, total-len(names))
	}
	return strings.Join(names, sep)
}

// joinSome joins the first errors, and counts the rest.
func joinSome(errs []error) error {
	if len(errs) > maxNamed {
		errs = append(errs[:maxNamed], fmt.Errorf("and %d more", len(errs)-maxNamed))
	}
	return errors.Join(errs...)
}
