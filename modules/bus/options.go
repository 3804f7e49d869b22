package bus

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus/internal/subjects"
)

// Option adjusts a subscription. One that cannot apply is an error.
type Option func(*options) error

type options struct {
	Spec
	atMostOnce     bool
	buffer         int
	bufferBytes    int64
	key            func(Message) string
	retry          lifecycle.Policy
	handlerTimeout time.Duration
	middleware     []Middleware
	restart        lifecycle.Policy
	stopTimeout    time.Duration
	onFailure      func(error)

	// The name of an option that was given, of each kind.
	needsDurable, needsVolatile, needsSupervisor, needsHandler string
}

// Durable insists on delivery at least once, which is the default for a subject that
// a declared stream covers. The subscription's name keeps its position in the stream,
// and all processes that use the name share the messages.
func Durable() Option { return durable("Durable", nil) }

// AtMostOnce gets only what is published while the subscription is open, even if the
// subject is in a stream. It is the default for a subject that is not.
func AtMostOnce() Option {
	return volatile("AtMostOnce", func(o *options) error {
		o.atMostOnce = true
		return nil
	})
}

// Group shares at-most-once messages among the subscriptions that name the group, in
// any process, so that each goes to one of them.
func Group(name string) Option {
	return volatile("Group", func(o *options) error {
		o.Group = name
		if err := subjects.Check(name, false); err != nil {
			return invalid("group", name, err)
		}
		return nil
	})
}

// Buffer bounds the at-most-once messages that wait for the handler; more are
// discarded and counted. The default is 65,536 messages and 64 MiB.
func Buffer(messages int, bytes int64) Option {
	return volatile("Buffer", func(o *options) error {
		o.buffer, o.bufferBytes = messages, bytes
		return atLeast("Buffer", min(int64(messages), bytes), 1)
	})
}

// Concurrency lets n handlers run at once, in no order unless [OrderBy] gives one.
// The default is one.
func Concurrency(n int) Option {
	return func(o *options) error {
		o.Concurrency, o.needsHandler = n, "Concurrency"
		return atLeast("Concurrency", n, 1)
	}
}

// HandlerTimeout ends the context of each call of the handler after d. The error that the
// handler then returns is an ordinary failure. The default, and zero, is no limit.
func HandlerTimeout(d time.Duration) Option {
	return func(o *options) error {
		o.handlerTimeout, o.needsHandler = d, "HandlerTimeout"
		return atLeast("HandlerTimeout", d, 0)
	}
}

// OrderBy has the messages with the same key handled one at a time, as they arrive in
// this process. Later messages pass one that waits for a retry; see [InOrder].
func OrderBy(key func(Message) string) Option {
	return func(o *options) error {
		o.key, o.needsHandler = key, "OrderBy"
		return nil
	}
}

// InOrder holds back each durable message until the one before is handled or is a dead
// letter, across retries and processes, at the cost of a round trip for each.
func InOrder() Option {
	return durable("InOrder", func(o *options) error {
		o.InOrder = true
		return nil
	})
}

// Retry makes a durable message a dead letter once its handler has failed attempts times,
// or never if that is negative. The waits between double from first to most. The default
// is 10, a second and a minute.
func Retry(attempts int, first, most time.Duration) Option {
	return durable("Retry", func(o *options) error {
		o.retry = lifecycle.Policy{Initial: first, Max: most, Limit: attempts}
		if attempts == 0 || first <= 0 || most < first {
			return fmt.Errorf("%w option: Retry needs attempts other than 0, and 0 < first <= most", ErrInvalid)
		}
		return nil
	})
}

// AckWait is how long a durable message stays with a process that has died before
// another gets it. A live one keeps it for as long as it works, but a handler that is still
// running d after it began, or after its [HandlerTimeout], makes the subscription degraded.
// The default is 30 s.
func AckWait(d time.Duration) Option {
	return durable("AckWait", func(o *options) error {
		o.AckWait = d
		return atLeast("AckWait", d, 100*time.Millisecond)
	})
}

// Prefetch bounds the durable messages that this process holds at once. Within that,
// it fetches only what its handlers will soon reach. The default is 512.
func Prefetch(n int) Option {
	return durable("Prefetch", func(o *options) error {
		o.Prefetch = n
		return atLeast("Prefetch", n, 1)
	})
}

// With wraps the handler, inside the bus's own middleware. The first is the outermost.
func With(middleware ...Middleware) Option {
	return func(o *options) error {
		o.middleware, o.needsHandler = slices.Concat(o.middleware, middleware), "With"
		return nil
	}
}

// OnFailure calls f, on a goroutine of its own, when the subscription gives up or is
// abandoned. A handler's error is not such a failure, and nor is an outage.
func OnFailure(f func(error)) Option {
	return supervised("OnFailure", func(o *options) { o.onFailure = f })
}

// Restart is the rule for reopening a subscription that is lost or cannot open. The
// default is lifecycle's, with waits of at most 5 s.
func Restart(policy lifecycle.Policy) Option {
	return supervised("Restart", func(o *options) { o.restart = policy })
}

// StopTimeout abandons handlers that are still running d after a stop begins.
func StopTimeout(d time.Duration) Option {
	return supervised("StopTimeout", func(o *options) { o.stopTimeout = d })
}

func durable(name string, apply Option) Option {
	return func(o *options) error {
		o.needsDurable = name
		return o.apply(apply)
	}
}

func volatile(name string, apply Option) Option {
	return func(o *options) error {
		o.needsVolatile = name
		return o.apply(apply)
	}
}

func supervised(name string, apply func(*options)) Option {
	return func(o *options) error {
		o.needsSupervisor = name
		apply(o)
		return nil
	}
}

func (o *options) apply(opt Option) error {
	if opt == nil {
		return nil
	}
	return opt(o)
}

func atLeast[T cmp.Ordered](option string, v, least T) error {
	if v < least {
		return fmt.Errorf("%w option: %s must be at least %v, not %v", ErrInvalid, option, least, v)
	}
	return nil
}

// resolve applies the options, and settles whether the subscription is durable.
func (b *Bus) resolve(name, subject string, opts []Option) (options, error) {
	o := options{
		Spec:   Spec{Name: name, Subject: subject, Concurrency: 1, AckWait: 30 * time.Second},
		buffer: 1 << 16, bufferBytes: 64 << 20,
		retry:   lifecycle.Policy{Initial: time.Second, Max: time.Minute, Limit: 10},
		restart: lifecycle.Policy{Max: 5 * time.Second},
	}
	if err := subjects.Check(subject, true); err != nil {
		return o, invalid("subject", subject, err)
	}
	for _, opt := range opts {
		if err := o.apply(opt); err != nil {
			return o, err
		}
	}
	o.Prefetch = cmp.Or(o.Prefetch, max(512, o.Concurrency))
	o.Stream = b.streams.covering(subject)
	overlapping := b.streams.find(subject, subjects.Overlap)
	switch {
	case o.needsDurable != "" && o.needsVolatile != "":
		return o, fmt.Errorf("%w options: %s is for durable subscriptions, and %s for the others", ErrInvalid, o.needsDurable, o.needsVolatile)
	case o.needsDurable != "" && !b.backend.Durable():
		return o, fmt.Errorf("%s needs a backend that stores messages, such as natsbus: %w", o.needsDurable, errors.ErrUnsupported)
	case o.needsDurable != "" && o.Stream == "":
		return o, fmt.Errorf("%s needs a stream, declared with bus.Stream, that has all of %q: %w", o.needsDurable, subject, errors.ErrUnsupported)
	case o.InOrder && o.Concurrency > 1, o.Prefetch < o.Concurrency:
		return o, fmt.Errorf("%w options: Concurrency(%d) is more than InOrder or Prefetch allows", ErrInvalid, o.Concurrency)
	case o.atMostOnce:
		o.Stream = ""
	case overlapping != "" && (o.Stream == "" || o.needsVolatile != ""):
		why := cmp.Or(o.needsVolatile, "a subject that is only partly in it")
		return o, fmt.Errorf("%w subscription: stream %s cannot deliver at least once with %s; say AtMostOnce if that is meant", ErrInvalid, overlapping, why)
	}
	return o, nil
}
