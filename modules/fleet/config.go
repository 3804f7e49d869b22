package fleet

import (
	"fmt"
	"time"

	"github.com/keelson/keelson/modules/fleet/lease"
)

// Config is the section "fleet". A reload changes the lease without the loss of any work.
type Config struct {
	Name  string        `live:"false" help:"replicas with the same name share their singletons, key sets and jobs; by default, the program's name"`
	Lease time.Duration `help:"longest time for which a replica that has died keeps its work"`
}

// DefaultConfig returns the defaults.
func DefaultConfig() Config { return Config{Lease: lease.DefaultDuration} }

// Validate reports a setting that cannot work.
func (c Config) Validate() error {
	if c.Lease < lease.MinDuration {
		return fmt.Errorf("fleet.lease must be at least %v, and is %v", lease.MinDuration, c.Lease)
	}
	return nil
}
