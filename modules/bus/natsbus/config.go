package natsbus

// Config is the section "natsbus".
type Config struct {
	GroupCommit bool `help:"store durable publishes that queue behind a sync together, where that is known to give the same results"`
}

// DefaultConfig returns the defaults.
func DefaultConfig() Config { return Config{GroupCommit: true} }
