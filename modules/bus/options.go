package bus

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus/internal/subjects"
)

// Option adjusts a subscription. One that cannot apply is an error. A number or a duration
// of zero means the default.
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
	// builtIn is for the bus's own subscriptions. They see reserved headers, and get no middleware and no spans.
	builtIn bool

	live   *config.Live[SubscriptionConfig] // set by Configured
	inCode *options                         // if live is set, the options without it

	// Each holds the name of an option that was given and that needs this, for error messages.
	needsDurable, needsAtMostOnce, needsSupervisor, needsHandler string
}

// Durable insists on delivery at least once, which is the default for a subject that
// a declared stream covers. The subscription's name keeps its position in the stream,
// and all processes that use the name share the messages.
func Durable() Option { return durableOption("Durable", nil) }

// AtMostOnce gets only what is published while the subscription is open, even if the
// subject is in a stream. It is the default for a subject that is not.
func AtMostOnce() Option {
	return atMostOnceOption("AtMostOnce", func(o *options) error {
		o.atMostOnce = true
		return nil
	})
}

// Group shares at-most-once messages among the subscriptions that name the group, in
// any process, so that each goes to one of them.
func Group(name string) Option {
	return atMostOnceOption("Group", func(o *options) error {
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
	return atMostOnceOption("Buffer", func(o *options) error {
		o.buffer, o.bufferBytes = messages, bytes
		return zeroOrAtLeast("Buffer", min(int64(messages), bytes), 1)
	})
}

// Concurrency lets n handlers run at once, in no order unless [OrderBy] gives one.
// The default is one.
func Concurrency(n int) Option {
	return func(o *options) error {
		o.Concurrency, o.needsHandler = n, "Concurrency"
		return zeroOrAtLeast("Concurrency", n, 1)
	}
}

// HandlerTimeout ends the context of each call of the handler after d. The error that the
// handler then returns is an ordinary failure. By default there is no limit.
func HandlerTimeout(d time.Duration) Option {
	return func(o *options) error {
		o.handlerTimeout, o.needsHandler = d, "HandlerTimeout"
		return zeroOrAtLeast("HandlerTimeout", d, time.Nanosecond)
	}
}

// OrderBy has the messages with the same key handled one at a time, in order, while other
// keys go on. For a durable subscription that holds across retries and processes: a message waits
// until the one before it is handled or is a dead letter, and one process at a time gets the
// subscription's messages. To use several, make a [Set].
func OrderBy(key func(Message) string) Option {
	return func(o *options) error {
		o.key, o.needsHandler = key, "OrderBy"
		return nil
	}
}

// InOrder holds back each durable message until the one before is handled or is a dead
// letter, across retries and processes, at the cost of a round trip for each.
func InOrder() Option {
	return durableOption("InOrder", func(o *options) error {
		o.InOrder = true
		return nil
	})
}

// Retry makes a durable message a dead letter once its handler has failed attempts times,
// or never if that is negative. The waits between double from first to most. The default
// is 10, a second and a minute.
func Retry(attempts int, first, most time.Duration) Option {
	return durableOption("Retry", func(o *options) error {
		o.retry = lifecycle.Policy{Initial: first, Max: most, Limit: attempts}
		if first < 0 || most != 0 && most < first {
			return fmt.Errorf("%w option: the waits of Retry must grow from first to most, not from %v to %v", ErrInvalid, first, most)
		}
		return nil
	})
}

// AckWait is how long a durable message stays with a process that has died before
// another gets it. A live one keeps it for as long as it works, but a handler that is still
// running d after it began, or after its [HandlerTimeout], makes the subscription degraded.
// The default is 30 s.
func AckWait(d time.Duration) Option {
	return durableOption("AckWait", func(o *options) error {
		o.AckWait = d
		return zeroOrAtLeast("AckWait", d, 100*time.Millisecond)
	})
}

// Prefetch bounds the durable messages that this process holds at once. Within that,
// it fetches only what its handlers will soon reach. The default is 512, or 4,096 with [OrderBy],
// which fetches more than 1,024 only while blocked keys leave a handler idle.
func Prefetch(n int) Option {
	return durableOption("Prefetch", func(o *options) error {
		o.Prefetch = n
		return zeroOrAtLeast("Prefetch", n, 1)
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
	return supervisedOption("OnFailure", func(o *options) { o.onFailure = f })
}

// Restart is the rule for reopening a subscription that is lost or cannot open. The
// default is lifecycle's, with waits of at most 5 s.
func Restart(policy lifecycle.Policy) Option {
	return supervisedOption("Restart", func(o *options) { o.restart = policy })
}

// StopTimeout abandons handlers that are still running d after a stop begins.
func StopTimeout(d time.Duration) Option {
	return supervisedOption("StopTimeout", func(o *options) { o.stopTimeout = d })
}

func durableOption(name string, apply Option) Option {
	return func(o *options) error {
		o.needsDurable = name
		return o.apply(apply)
	}
}

func atMostOnceOption(name string, apply Option) Option {
	return func(o *options) error {
		o.needsAtMostOnce = name
		return o.apply(apply)
	}
}

func supervisedOption(name string, apply func(*options)) Option {
	return func(o *options) error {
		o.needsSupervisor = name
		apply(o)
		return nil
	}
}

func (o *options) apply(opts ...Option) error {
	for _, opt := range opts {
		if opt == nil {
			continue
		}
		if err := opt(o); err != nil {
			return err
		}
	}
	return nil
}

func zeroOrAtLeast[T cmp.Ordered](option string, v, least T) error {
	var zero T
	if v != zero && v < least {
		return fmt.Errorf("%w option: %s must be at least %v, not %v", ErrInvalid, option, least, v)
	}
	return nil
}
