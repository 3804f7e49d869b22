// Package outbox joins PostgreSQL's transactions to the bus. A message that is published through
// the [Outbox] reaches the bus if and only if its transaction commits, and a handler that works
// through the [Inbox] has one effect for each message, however often that is delivered.
//
// Publish inserts a row. Every replica runs a relay, and they take turns under an advisory lock
// to read the oldest rows, publish them, and delete those that the bus has stored. There is no
// cursor, so a row that commits late is simply read in a later round.
package outbox

import (
	"embed"
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/postgres"
	"github.com/keelson/keelson/probes"
)

//go:embed migrations
var migrations embed.FS

// Module provides the [*Outbox] and the [*Inbox], creates their tables, and runs the services
// "outbox" and "inbox". It needs postgres.Module, and a bus with streams.
var Module = fx.Module("outbox",
	kernel.Once("outbox.Module"),
	kernel.Needs("outbox", "postgres.Module"),
	kernel.Config("outbox", DefaultConfig()),
	postgres.NamedMigrations("keelson_outbox", migrations),
	kernel.Service("outbox", provideOutbox),
	kernel.Service("inbox", provideInbox),
)

// Config is the section "outbox". A reload changes it without a restart.
type Config struct {
	PollInterval   time.Duration `help:"how often to look for messages that no commit in this process announced"`
	DegradedAfter  time.Duration `help:"how long a message may wait before the program is degraded"`
	SetAsideAfter  time.Duration `help:"how long a message whose stream this program does not declare is left for a replica that does"`
	InboxRetention time.Duration `help:"how long the inbox remembers a message that it has handled"`
}

// DefaultConfig returns the defaults.
func DefaultConfig() Config {
	return Config{PollInterval: time.Second, DegradedAfter: time.Minute, SetAsideAfter: 5 * time.Minute, InboxRetention: 7 * 24 * time.Hour}
}

// Validate reports a setting that cannot work.
func (c Config) Validate() error {
	positive := func(key string, d time.Duration) error {
		if d <= 0 {
			return fmt.Errorf("outbox.%s must be positive, and is %v", key, d)
		}
		return nil
	}
	return errors.Join(positive("poll-interval", c.PollInterval), positive("degraded-after", c.DegradedAfter),
		positive("set-aside-after", c.SetAsideAfter), positive("inbox-retention", c.InboxRetention))
}

type params struct {
	fx.In
	DB         *postgres.DB
	Config     *config.Live[Config]
	Logger     kernel.Logger
	Registerer prometheus.Registerer `optional:"true"`
}

func provideOutbox(p params, b *bus.Bus, registry *probes.Registry) (*Outbox, error) {
	o := &Outbox{
		db: p.DB, bus: b, config: p.Config, log: p.Logger.Named("outbox"),
		committed: make(chan struct{}, 1), recheck: make(chan struct{}, 1),
	}
	o.backlog.Store(&backlog{})
	return o, errors.Join(o.addStatus(registry), o.addControls(registry), register(p.Registerer, o.metrics()...))
}

func provideInbox(p params) (*Inbox, error) {
	in := &Inbox{
		db: p.DB, config: p.Config,
		duplicates: prometheus.NewCounter(prometheus.CounterOpts{Name: "keelson_inbox_duplicates_total", Help: "Messages skipped because they had been handled."}),
	}
	return in, register(p.Registerer, in.duplicates)
}

func register(r prometheus.Registerer, collectors ...prometheus.Collector) (err error) {
	for _, c := range collectors {
		if r != nil {
			err = errors.Join(err, r.Register(c))
		}
	}
	return err
}
