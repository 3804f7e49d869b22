package postgres

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/pressly/goose/v3"
	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
)

// Migrations adds the program's goose files, which are at the top of files or in its only
// folder. They are applied once, however many replicas start, before any call of the [DB] goes
// ahead. Their versions are kept in goose's usual table.
func Migrations(files fs.FS) fx.Option {
	return addMigrations("postgres.Migrations", migrationSet{files: files})
}

var setName = regexp.MustCompile(`^[a-z][a-z0-9_]{0,39}$`)

// NamedMigrations is [Migrations] for a module with tables of its own, whose versions are kept
// apart in the table "<name>_version". Named sets are applied first, in the order of their names.
func NamedMigrations(name string, files fs.FS) fx.Option {
	label := fmt.Sprintf("postgres.NamedMigrations(%q)", name)
	if !setName.MatchString(name) {
		return fx.Error(fmt.Errorf("%s: a name is up to 40 lower-case letters, digits and underscores, and begins with a letter", label))
	}
	return addMigrations(label, migrationSet{name, files})
}

func addMigrations(label string, set migrationSet) fx.Option {
	if set.files == nil {
		return fx.Error(fmt.Errorf("%s: the files are nil", label))
	}
	return fx.Options(
		kernel.Needs(label, "postgres.Module"),
		fx.Provide(fx.Annotated{Group: "postgres.migrations", Target: func() migrationSet { return set }}),
	)
}

// migrationSet is a sequence of migrations with its own table of versions.
type migrationSet struct {
	name  string // empty for the program's
	files fs.FS
}

func (s migrationSet) String() string { return "the migrations of " + cmp.Or(s.name, "the program") }

func (s migrationSet) provider(db *sql.DB) (*goose.Provider, error) {
	files := s.files
	for { // an embed.FS keeps the folders that lead to its files
		entries, err := fs.ReadDir(files, ".")
		if err != nil {
			return nil, fmt.Errorf("%v: %w", s, err)
		}
		if len(entries) != 1 || !entries[0].IsDir() {
			break
		}
		files, err = fs.Sub(files, entries[0].Name())
		if err != nil {
			return nil, fmt.Errorf("%v: %w", s, err)
		}
	}
	var options []goose.ProviderOption
	if s.name != "" { // migrations that are written in Go and registered with goose are the program's
		options = append(options, goose.WithTableName(s.name+"_version"), goose.WithDisableGlobalRegistry(true))
	}
	provider, err := goose.NewProvider(goose.DialectPostgres, db, files, options...)
	if err != nil {
		return nil, fmt.Errorf("%v: %w", s, err)
	}
	return provider, nil
}

// sortMigrations checks the sets without a database, and puts them in the order of their use.
func sortMigrations(sets []migrationSet) ([]migrationSet, error) {
	unused := stdlib.OpenDB(pgx.ConnConfig{}) // goose wants one, and does not connect yet
	defer unused.Close()
	const afterEveryName = "~"
	slices.SortFunc(sets, func(a, b migrationSet) int {
		return cmp.Compare(cmp.Or(a.name, afterEveryName), cmp.Or(b.name, afterEveryName))
	})
	for i, set := range sets {
		if i > 0 && sets[i-1].name == set.name {
			return nil, fmt.Errorf("%v are listed twice (give each set its own name with postgres.NamedMigrations)", set)
		}
		if _, err := set.provider(unused); err != nil {
			return nil, err
		}
	}
	return sets, nil
}

// migrate applies what is pending. With nothing pending it takes no lock, so a replica of the
// old version can start while one of the new version migrates.
func (db *DB) migrate(ctx context.Context, settings *pgx.ConnConfig) error {
	conns := stdlib.OpenDB(*settings)
	defer conns.Close()
	for _, set := range db.migrations {
		provider, err := set.provider(conns)
		if err != nil {
			return err
		}
		pending, err := provider.HasPending(ctx)
		if err == nil && pending {
			err = db.withMigrationLock(ctx, settings, func(ctx context.Context) error { return db.apply(ctx, provider) })
		}
		if err != nil {
			return fmt.Errorf("%v: %w", set, err)
		}
	}
	return nil
}

func (db *DB) apply(ctx context.Context, provider *goose.Provider) error {
	for {
		result, err := provider.UpByOne(ctx)
		if errors.Is(err, goose.ErrNoNextVersion) {
			return nil
		}
		if partial, ok := errors.AsType[*goose.PartialError](err); ok {
			return fmt.Errorf("%s: %w", partial.Failed.Source.Path, partial.Err)
		}
		if err != nil {
			return err
		}
		db.log.Info("applied a migration", zap.String("file", result.Source.Path), zap.Duration("took", result.Duration))
	}
}

// takeMigrationLock begins a transaction that the server will not time out, and tries the lock
// that goose's own session locker uses.
const takeMigrationLock = `BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT set_config(name, '0', true) FROM pg_settings WHERE name IN ('idle_in_transaction_session_timeout', 'transaction_timeout');
SELECT 1 WHERE pg_try_advisory_xact_lock(4097083626)`

// withMigrationLock calls f while no other replica migrates, and ends its context if the lock is lost.
//
// The lock belongs to a transaction on a connection of its own, since one that belongs to a
// session does not work through a pooler. It is polled for, since a statement that waits for it
// holds a snapshot, which the holder's CREATE INDEX CONCURRENTLY would wait for in turn.
func (db *DB) withMigrationLock(ctx context.Context, settings *pgx.ConnConfig, f func(context.Context) error) error {
	conn, err := pgx.ConnectConfig(ctx, settings)
	if err != nil {
		return err
	}
	defer conn.Close(ctx) // this releases the lock
	for attempt := 1; ; attempt++ {
		found, err := conn.Exec(ctx, takeMigrationLock)
		if err != nil {
			return err
		}
		if found.RowsAffected() == 1 {
			break
		}
		if _, err := conn.Exec(ctx, "ROLLBACK"); err != nil {
			return err
		}
		if attempt == 1 {
			db.log.Info("waiting for another replica's migrations")
		}
		sleep(ctx, 200*time.Millisecond)
	}

	locked, unlock := context.WithCancelCause(ctx)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer unlock(nil)
	watching.Go(func() {
		// No notification ever comes, so this returns when the connection is lost.
		_, err := conn.WaitForNotification(locked)
		unlock(fmt.Errorf("the lock was lost: %w", err))
	})
	err = f(locked)
	if err != nil && locked.Err() != nil {
		return context.Cause(locked)
	}
	return err
}
