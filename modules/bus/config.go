package bus

import (
	"errors"
	"time"
)

// Config is the section "bus".
type Config struct {
	Timeout time.Duration `help:"how long a publish, request or subscribe waits when its context has no deadline"`
}

const defaultTimeout = 10 * time.Second

// Validate reports a setting that cannot work.
func (c Config) Validate() error {
	if c.Timeout <= 0 {
		return errors.New("bus.timeout must be positive")
	}
	return nil
}
