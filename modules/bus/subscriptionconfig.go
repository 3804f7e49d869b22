package bus

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/keelson/keelson/kernel/config"
)

// SubscriptionConfig is the options of a subscription that an operator may want to tune. Put
// it in a section of the program's configuration, and give that to [Configured]. A field that is
// zero leaves the option as the code has it.
type SubscriptionConfig struct {
	Concurrency    int           `help:"how many handlers may run at once"`
	HandlerTimeout time.Duration `help:"how long one call of the handler may take"`

	Attempts     int           `help:"failures after which a durable message becomes a dead letter; negative for never"`
	RetryWait    time.Duration `help:"wait before the first retry of a durable message; later waits double"`
	MaxRetryWait time.Duration `help:"longest wait between two tries of a durable message"`
	AckWait      time.Duration `help:"how long a durable message stays with a process that has died"`
	Prefetch     int           `help:"most durable messages that one process holds"`

	BufferMessages int         `help:"most at-most-once messages that wait for the handler"`
	BufferSize     config.Size `help:"most bytes of at-most-once messages that wait for the handler"`
}

// Validate reports a setting that no subscription could use.
func (c SubscriptionConfig) Validate() error { return c.applyTo(new(options)) }

// Configured takes options from the configuration, over those given in code. When a reload
// changes them, the subscription restarts. Use config.Derive for a part of a section, and
// config.Fixed for a plain value.
func Configured(live *config.Live[SubscriptionConfig]) Option {
	return func(o *options) error {
		if live == nil {
			return fmt.Errorf("%w option: Configured was given nil", ErrInvalid)
		}
		o.live = live
		return nil
	}
}

// applyTo applies the fields that are set.
func (c SubscriptionConfig) applyTo(o *options) error {
	var opts []Option
	add := func(isSet bool, opt Option) {
		if isSet {
			opts = append(opts, opt)
		}
	}
	add(c.Concurrency != 0, Concurrency(c.Concurrency))
	add(c.HandlerTimeout != 0, HandlerTimeout(c.HandlerTimeout))
	add(c.AckWait != 0, AckWait(c.AckWait))
	add(c.Prefetch != 0, Prefetch(c.Prefetch))
	// A wait that is set moves the other one out of its way, unless that is set too.
	first := cmp.Or(c.RetryWait, min(o.retry.Initial, cmp.Or(c.MaxRetryWait, o.retry.Initial)))
	most := c.MaxRetryWait
	if most == 0 && o.retry.Max != 0 {
		most = max(o.retry.Max, first)
	}
	add(c.Attempts != 0 || c.RetryWait != 0 || c.MaxRetryWait != 0, Retry(cmp.Or(c.Attempts, o.retry.Limit), first, most))
	add(c.BufferMessages != 0 || c.BufferSize != 0, Buffer(cmp.Or(c.BufferMessages, o.buffer), cmp.Or(int64(c.BufferSize), o.bufferBytes)))
	return o.apply(opts...)
}

// configured returns the options for a new generation, which a reload of them will restart.
func (s *subscription) configured(ctx context.Context) (*options, error) {
	if s.live == nil {
		return &s.options, nil
	}
	o := *s.inCode
	if err := s.bus.complete(&o, s.live.Get(ctx)); err != nil {
		return nil, err
	}
	return &o, nil
}
