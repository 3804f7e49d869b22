package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// newSettingsWait is how long a database that a reload names may take to be reached. Calls wait
// meanwhile, so a mistyped address must be given up quickly.
const newSettingsWait = 3 * time.Second

var connectBackoff = lifecycle.Policy{Initial: 50 * time.Millisecond, Max: time.Second}

// pools are the connections of one generation.
type pools struct {
	config Config
	main   *pgxpool.Pool
	// check has one connection, so that a busy program does not take its own queue for an outage.
	check *pgxpool.Pool
}

// LifecycleOptions makes the DB a [lifecycle.Configured], ready while the database answers.
func (db *DB) LifecycleOptions() []lifecycle.Option {
	answers := probes.Check{Interval: 2 * time.Second, Wake: db.recheck, Run: db.check}
	return []lifecycle.Option{lifecycle.Provides(&db.handle), lifecycle.Checks(answers)}
}

// Run is the service "postgres". It is up once the database has answered and the migrations are
// applied, and stays up through an outage. It is restarted when its section changes.
func (db *DB) Run(ctx context.Context, ready func()) error {
	ready = sync.OnceFunc(ready)
	cfg := db.config.Get(ctx)
	// Settings that have worked are not tried again, so that a return to them cannot fail.
	if db.settings == nil || cfg != db.worked {
		settings, err := db.prepare(ctx, cfg, ready)
		if err != nil {
			return err
		}
		db.worked, db.settings = cfg, settings
	}
	opened, err := db.open(ctx)
	if err != nil {
		return err
	}
	_, release := lifecycle.Keep(ctx)
	db.current.Store(opened)
	db.handle.Publish(ctx, opened.main)
	notify(db.recheck)
	ready()

	<-ctx.Done()
	db.current.Store(nil)
	// Transactions that are under way finish on the old pool, and the next generation does not
	// wait for them. The program's stop does, until release.
	go func() {
		defer release()
		_ = db.handle.Withdraw(context.WithoutCancel(ctx)) // it fails only when its context ends
		checkClosed := make(chan struct{})
		go func() {
			defer close(checkClosed)
			opened.check.Close()
		}()
		opened.main.Close()
		select {
		case <-checkClosed:
		case <-time.After(time.Second): // pgx spends 15 s on cancelling a check that has no answer
		}
	}()
	return nil
}

// prepare waits for the database, and applies the migrations.
func (db *DB) prepare(ctx context.Context, cfg Config, ready func()) (*pgxpool.Config, error) {
	reloading := db.settings != nil
	startEnds := time.Now().Add(db.startLimit)
	waiting := ctx
	if reloading {
		var cancel context.CancelFunc
		waiting, cancel = context.WithTimeout(ctx, newSettingsWait)
		defer cancel()
	}
	for {
		settings, err := db.awaitServer(waiting, cfg)
		if reloading && credentialsRefused(err) {
			// A reload that is undone may return to a password that has since been replaced.
			// That must not use up the restarts, and so end the program.
			return nil, unavailable(err)
		}
		if err != nil || !cfg.Migrate {
			return settings, err
		}
		// A long migration, here or on another replica, must not fail the start. So the service
		// comes up without it, and its check fails and its callers wait until that is over.
		stopTimer := func() bool { return false }
		if !reloading {
			stopTimer = time.AfterFunc(time.Until(startEnds)/2, ready).Stop
		}
		err = db.migrate(ctx, settings.ConnConfig)
		stopTimer()
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		if !outOfReach(err) {
			return settings, err
		}
		db.log.Warn("the database was lost during the migrations", zap.Error(err))
		sleep(waiting, connectBackoff.Max)
	}
}

// awaitServer returns the settings for a pool once they have given a connection. A refusal,
// such as of the password, ends the wait.
func (db *DB) awaitServer(ctx context.Context, cfg Config) (*pgxpool.Config, error) {
	settings, err := cfg.parse()
	if err != nil {
		return nil, err
	}
	parameters := settings.ConnConfig.RuntimeParams
	if name := cmp.Or(parameters["application_name"], db.program); name != "" {
		parameters["application_name"] = name
	}
	var outage error
	for attempt := 1; ctx.Err() == nil; attempt++ {
		pooled, err := tryConnection(ctx, settings.ConnConfig)
		switch {
		case err == nil:
			if pooled && !cfg.sets("default_query_exec_mode") {
				// A pooler may give each transaction another session, which lacks the named statements.
				settings.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
			}
			return settings, nil
		case ctx.Err() != nil:
			outage = cmp.Or(outage, err)
		case !outOfReach(err):
			return nil, err
		default:
			if outage == nil {
				db.log.Warn("waiting for the database", zap.Error(err))
			}
			outage = err
			sleep(ctx, connectBackoff.Delay(attempt))
		}
	}
	// A start that ran out of time is told why. A stop is no failure.
	if errors.Is(context.Cause(ctx), context.DeadlineExceeded) {
		return nil, unavailable(cmp.Or(outage, ctx.Err()))
	}
	return nil, ctx.Err()
}

// tryConnection opens and closes a connection, and reports whether it went through a pooler
// such as PgBouncer, which gives its clients process ids of its own making.
func tryConnection(ctx context.Context, settings *pgx.ConnConfig) (pooled bool, err error) {
	conn, err := pgx.ConnectConfig(ctx, settings)
	if err != nil {
		return false, err
	}
	defer conn.Close(ctx)
	var process uint32
	err = conn.QueryRow(ctx, "SELECT pg_backend_pid()", pgx.QueryExecModeExec).Scan(&process)
	return process != conn.PgConn().PID(), err
}

// open makes the pools, which connect only when they are used.
func (db *DB) open(ctx context.Context) (*pools, error) {
	db.loginRefused.Store(false)
	forCheck := db.settings.Copy()
	forCheck.MaxConns, forCheck.MinConns, forCheck.MinIdleConns = 1, 0, 0
	check, err := pgxpool.NewWithConfig(ctx, forCheck)
	if err != nil {
		return nil, err
	}
	forMain := db.settings.Copy()
	forMain.ConnConfig.Tracer = &observer{db, db.settings.ConnConfig}
	forMain.ConnConfig.BuildContextWatcherHandler = newInterrupter
	main, err := pgxpool.NewWithConfig(ctx, forMain)
	if err != nil {
		check.Close()
		return nil, err
	}
	return &pools{config: db.worked, main: main, check: check}, nil
}

func (db *DB) check(ctx context.Context) error {
	opened := db.current.Load()
	if opened == nil {
		return errors.New("the migrations have not finished")
	}
	if err := opened.check.Ping(ctx); err != nil {
		if outOfReach(err) {
			opened.main.Reset() // each of its connections would otherwise fail one more call
		}
		return err
	}

	// Open connections outlive a change of the password, so only a new one can tell of it.
	reloadRefused := len(db.reloader.Status().RefusedChanges) > 0
	if !reloadRefused && !db.loginRefused.Load() {
		return nil
	}
	settings := opened.check.Config().ConnConfig
	opened.config.rereadFiles(settings)
	_, err := tryConnection(ctx, settings)
	db.loginRefused.Store(credentialsRefused(err))
	if !credentialsRefused(err) {
		return nil
	}
	if reloadRefused { // the new password came before the database took it
		db.reloader.Request()
	}
	return fmt.Errorf("%w: only the open connections work: %w", probes.ErrDegraded, err)
}
