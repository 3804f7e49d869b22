package bus

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus/internal/subjects"
)

// resolve turns what a caller gave into complete options that are known to work together.
func (b *Bus) resolve(name, subject string, opts []Option) (options, error) {
	o := options{Spec: Spec{Name: name, Subject: subject}, restart: defaultRestart()}
	if err := subjects.Check(subject, true); err != nil {
		return o, invalid("subject", subject, err)
	}
	if err := o.apply(opts...); err != nil {
		return o, err
	}
	var configured SubscriptionConfig
	if o.live != nil {
		o.inCode, configured = new(o), o.live.Current()
	}
	err := b.complete(&o, configured)
	return o, err
}

// complete applies the configuration and the defaults, and decides whether the subscription is durable.
func (b *Bus) complete(o *options, configured SubscriptionConfig) error {
	if err := configured.applyTo(o); err != nil {
		return err
	}
	o.Stream = b.streams.covering(o.Subject)
	o.OrderBy = o.key != nil && o.Stream != "" && !o.atMostOnce && !o.InOrder
	o.setDefaults()
	overlapping := b.streams.find(o.Subject, subjects.Overlap)
	switch {
	case o.needsDurable != "" && o.needsAtMostOnce != "":
		return fmt.Errorf("%w options: %s is for durable subscriptions, and %s for the others", ErrInvalid, o.needsDurable, o.needsAtMostOnce)
	case o.needsDurable != "" && !b.backend.Durable():
		return fmt.Errorf("%s needs a backend that stores messages, such as natsbus: %w", o.needsDurable, errors.ErrUnsupported)
	case o.needsDurable != "" && o.Stream == "":
		return fmt.Errorf("%s needs a stream, declared with bus.Stream, that has all of %q: %w", o.needsDurable, o.Subject, errors.ErrUnsupported)
	case o.InOrder && o.Concurrency > 1, o.Prefetch < o.Concurrency:
		return fmt.Errorf("%w options: Concurrency(%d) is more than InOrder or Prefetch allows", ErrInvalid, o.Concurrency)
	case o.atMostOnce:
		o.Stream = ""
	case overlapping != "" && (o.Stream == "" || o.needsAtMostOnce != ""):
		why := cmp.Or(o.needsAtMostOnce, "a subject that is only partly in it")
		return fmt.Errorf("%w subscription: stream %s cannot deliver at least once with %s; say AtMostOnce if that is meant", ErrInvalid, overlapping, why)
	}
	return nil
}

func defaultRestart() lifecycle.Policy { return lifecycle.Policy{Max: 5 * time.Second} }

func (o *options) setDefaults() {
	o.Concurrency = cmp.Or(o.Concurrency, 1)
	if o.OrderBy {
		o.Prefetch = cmp.Or(o.Prefetch, max(4096, o.Concurrency))
	}
	o.Prefetch = cmp.Or(o.Prefetch, max(512, o.Concurrency))
	o.AckWait = cmp.Or(o.AckWait, 30*time.Second)
	o.buffer = cmp.Or(o.buffer, 1<<16)
	o.bufferBytes = cmp.Or(o.bufferBytes, 64<<20)
	o.retry.Limit = cmp.Or(o.retry.Limit, 10)
	o.retry.Max = cmp.Or(o.retry.Max, max(time.Minute, o.retry.Initial))
	o.retry.Initial = cmp.Or(o.retry.Initial, min(time.Second, o.retry.Max))
}
