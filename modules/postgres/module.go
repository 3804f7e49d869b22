// Package postgres keeps a program's pool of connections to PostgreSQL, on pgx, and runs its
// migrations, which are goose files.
//
// Constructors are given the [*DB] before it connects. A lost database makes the program
// unready, and never unlive.
package postgres

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/spans"
)

// Module provides the [*DB] and runs it as the service "postgres". Under kernel.Main it also
// adds the command "migrate".
var Module = fx.Module("postgres",
	kernel.Once("postgres.Module"),
	kernel.Config("postgres", DefaultConfig()),
	kernel.Service("postgres", provide),
	kernel.OrdersNothing[migrationSet](),
	kernel.OrdersNothing[[]migrationSet](),
	kernel.ProgramCommand("migrate", "apply the database's pending migrations, however long they take", nil, migrateCommand),
)

type params struct {
	fx.In
	Config     *config.Live[Config]
	Store      *config.Store
	Reloader   *kernel.Reloader
	Logger     kernel.Logger
	Migrations []migrationSet        `group:"postgres.migrations"`
	Program    kernel.Name           `optional:"true"`
	Tracer     spans.Tracer          `optional:"true"`
	Registerer prometheus.Registerer `optional:"true"`
}

func provide(p params) (*DB, error) {
	db, err := newDB(p)
	if err == nil && p.Registerer != nil {
		err = p.Registerer.Register(newCollector(db))
	}
	return db, err
}

func newDB(p params) (*DB, error) {
	if p.Config.Current().URL == "" {
		return nil, errNoURL
	}
	startLimit, err := time.ParseDuration(p.Store.Text("start.timeout"))
	if err != nil {
		return nil, err
	}
	migrations, err := sortMigrations(p.Migrations)
	if err != nil {
		return nil, err
	}
	return &DB{
		config: p.Config, reloader: p.Reloader, program: string(p.Program), startLimit: startLimit, migrations: migrations,
		log: p.Logger.Named("postgres"), tracer: p.Tracer, recheck: make(chan struct{}, 1),
	}, nil
}

// migrateCommand does not run the service, so that postgres.migrate does not apply to it, and
// start.timeout limits only its wait for the database.
func migrateCommand(ctx context.Context, p params) error {
	db, err := newDB(p)
	if err != nil {
		return err
	}
	waiting, cancel := context.WithTimeout(ctx, db.startLimit)
	defer cancel()
	settings, err := db.awaitServer(waiting, p.Config.Current())
	if err != nil {
		return err
	}
	return db.migrate(ctx, settings.ConnConfig)
}
