package overload

import (
	"errors"
	"fmt"
	"time"

	"github.com/keelson/keelson/kernel/config"
)

// Config is the part "overload" of a server's section. Start from [DefaultConfig]: in the
// zero value every protection is off. A change takes effect without a restart.
type Config struct {
	MaxWait           time.Duration `help:"begin to refuse calls when they queue for this long; 0 never does"`
	MaxCalls          int           `help:"limit on the calls in flight on one route or method, not counting streams; 0 is none"`
	RequestMemory     config.Size   `help:"bytes of large requests held at once, raised to 4 times max-request-size; 0 is no limit"`
	DescriptorReserve int           `help:"percentage of the descriptor limit that connections leave free; 0 lets them take all, and lifts their bound by the memory limit"`
	DefaultDeadline   time.Duration `help:"deadline for a call that brings none, unless it is a stream; 0 is none"`
}

// DefaultConfig returns the defaults, which turn on everything but the default deadline.
func DefaultConfig() Config {
	return Config{MaxWait: 400 * time.Millisecond, MaxCalls: 10_000, RequestMemory: 32 << 20, DescriptorReserve: 25}
}

const (
	// minMaxWait keeps the ordinary pauses of a garbage collector from counting as overload.
	minMaxWait           = 10 * time.Millisecond
	maxDescriptorReserve = 90
)

// ValidateIn reports all that is wrong, with the keys' names in the given section.
func (c Config) ValidateIn(section string) error {
	var errs []error
	require := func(holds bool, key, rule string, value any) {
		if !holds {
			errs = append(errs, fmt.Errorf("%s.overload.%s must %s, and is %v", section, key, rule, value))
		}
	}
	require(c.MaxWait == 0 || c.MaxWait >= minMaxWait, "max-wait", fmt.Sprint("be 0 or at least ", minMaxWait), c.MaxWait)
	require(c.MaxCalls >= 0, "max-calls", "not be negative", c.MaxCalls)
	require(c.RequestMemory >= 0, "request-memory", "not be negative", c.RequestMemory)
	require(c.DescriptorReserve >= 0 && c.DescriptorReserve <= maxDescriptorReserve,
		"descriptor-reserve", fmt.Sprint("be a percentage from 0 to ", maxDescriptorReserve), c.DescriptorReserve)
	require(c.DefaultDeadline >= 0, "default-deadline", "not be negative", c.DefaultDeadline)
	return errors.Join(errs...)
}

// targetWait is the wait that shedding aims for once it has begun. It is far below
// max-wait, so that a short burst is served whole, and yet calls are fast in a long overload.
func targetWait(maxWait time.Duration) time.Duration { return maxWait / 8 }

// calmPeriod is how long shedding outlasts the last call that it had to refuse.
const calmPeriod = 750 * time.Millisecond
