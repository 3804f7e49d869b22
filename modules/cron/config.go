package cron

import (
	"fmt"
	"time"

	"github.com/keelson/keelson/modules/fleet/lease"
)

// Config is the section "cron".
type Config struct {
	Lease time.Duration `live:"false" help:"longest time for which a replica that has died keeps a run of a job"`
}

// DefaultConfig returns the defaults. The lease is long enough for a run to outlast a cluster's
// election, which takes up to 9 s, even if a heartbeat or two go unanswered in it.
func DefaultConfig() Config { return Config{Lease: 30 * time.Second} }

// Validate reports a setting that cannot work.
func (c Config) Validate() error {
	if c.Lease < lease.MinDuration {
		return fmt.Errorf("cron.lease must be at least %v, and is %v", lease.MinDuration, c.Lease)
	}
	return nil
}
