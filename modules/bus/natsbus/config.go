package natsbus

// Config is the section "natsbus".
type Config struct {
	GroupCommit bool `help:"store durable publishes that queue behind a sync as one atomic batch, where that is known to give the same results"`
	// A client cannot see where an outside broker passes its messages, so only an operator can say this.
	BatchOnOutsideBroker bool `help:"also send batches to the broker at nats.url; set it only if no stream in another account or behind a leaf node takes the same subjects"`
}

// DefaultConfig returns the defaults.
func DefaultConfig() Config { return Config{GroupCommit: true} }
