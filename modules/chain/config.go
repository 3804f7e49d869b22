package chain

import (
	"cmp"
	"fmt"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

// Config is a chain's section of the configuration. A zero field means its default.
type Config struct {
	Silence time.Duration `help:"fail liveness after this long with a connected stream and no event; 0 never does"`
	Retry   Retry

	section string
}

// Retry is the restart rule for the source. A stream that opens resets it.
type Retry struct {
	Initial time.Duration `help:"wait before opening a lost stream again; it doubles with each attempt that fails"`
	Max     time.Duration `help:"longest wait between two attempts"`
	Limit   int           `help:"attempts in a row after which the chain fails; 0 means no limit"`
}

const (
	defaultInitial = 100 * time.Millisecond
	defaultMax     = 5 * time.Second
)

// Validate reports the first key that is out of range.
func (c Config) Validate() error {
	section, policy := cmp.Or(c.section, "chain"), c.policy()
	switch {
	case c.Silence < 0:
		return fmt.Errorf("%s.silence must not be negative, and is %v", section, c.Silence)
	case c.Retry.Initial < 0:
		return fmt.Errorf("%s.retry.initial must not be negative, and is %v", section, c.Retry.Initial)
	case policy.Max < policy.Initial:
		return fmt.Errorf("%s.retry.max (%v) must be at least %[1]s.retry.initial (%[3]v)", section, policy.Max, policy.Initial)
	case c.Retry.Limit < 0:
		return fmt.Errorf("%s.retry.limit must not be negative, and is %d (0 means no limit)", section, c.Retry.Limit)
	}
	return nil
}

func (c Config) policy() lifecycle.Policy {
	initial := cmp.Or(c.Retry.Initial, defaultInitial)
	return lifecycle.Policy{Initial: initial, Max: cmp.Or(c.Retry.Max, max(initial, defaultMax)), Limit: cmp.Or(c.Retry.Limit, -1), Stable: -1}
}
