package membus

import (
	"errors"

	"github.com/keelson/keelson/kernel/config"
)

// Config is the section "membus".
type Config struct {
	MaxMessageSize config.Size `help:"the most that a message's data and headers may take"`
}

// defaultMaxMessageSize is NATS's, so that a program can move there.
const defaultMaxMessageSize = 1 << 20

// Validate reports a setting that cannot work.
func (c Config) Validate() error {
	if c.MaxMessageSize <= 0 {
		return errors.New("membus.max-message-size must be positive")
	}
	return nil
}
