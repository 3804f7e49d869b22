package postgres_test

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"
	"testing/fstest"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/postgres"
	"github.com/keelson/keelson/modules/postgres/internal/bouncertest"
	"github.com/keelson/keelson/probes"
)

func TestThreeReplicasMigrateAtOnce(t *testing.T) {
	t.Parallel()
	for _, route := range []string{"directly", "through PgBouncer"} {
		t.Run(route, func(t *testing.T) {
			t.Parallel()
			url := server.Database(t)
			if route != "directly" {
				url = bouncertest.Start(t, url)
			}
			steps := files("CREATE TABLE n (n int); SELECT pg_sleep(0.5);", "INSERT INTO n VALUES (1);", "CREATE INDEX CONCURRENTLY by_n ON n (n);", "INSERT INTO n VALUES (10);")
			sums := make(chan int, 3)
			user := kernel.Service("user", func(db *postgres.DB) lifecycle.Service {
				return lifecycle.Hooks(func(ctx context.Context) error {
					var sum int
					err := db.QueryRow(ctx, "SELECT sum(n) FROM n").Scan(&sum)
					sums <- sum
					return err
				}, nil)
			})
			var starts []<-chan error
			for range 3 {
				starts = append(starts, lifecycle.Go(build(t, url, postgres.Migrations(steps), user).Start))
			}
			for _, started := range starts {
				must(t, <-started)
				equal(t, <-sums, 11)
			}
		})
	}
}

func TestALongMigrationFailsNoStart(t *testing.T) {
	t.Parallel()
	url := server.Database(t)
	old := []string{"CREATE TABLE n (n int);"}
	start(t, url, postgres.Migrations(files(old...)))
	blocker := connect(t, url)
	execute(t, blocker, "BEGIN; LOCK TABLE n")

	steps := postgres.Migrations(files(append(old, "INSERT INTO n VALUES (1);")...))
	replicas := []*program{build(t, url, steps, kernel.Set("start.timeout", "6s")), build(t, url, steps, kernel.Set("start.timeout", "6s"))}
	for _, started := range []<-chan error{lifecycle.Go(replicas[0].Start), lifecycle.Go(replicas[1].Start)} {
		must(t, <-started)
	}
	for _, p := range replicas {
		p.waitProblem(probes.Down, "the migrations have not finished")
	}
	start(t, url, postgres.Migrations(files(old...))).WaitReady() // the old version does not wait

	execute(t, blocker, "COMMIT")
	for _, p := range replicas {
		equal(t, number(t, p.db.QueryRow(t.Context(), "SELECT count(*) FROM n")), 1)
		p.WaitReady()
	}
}

func TestAnOldBinaryStartsOnANewerSchema(t *testing.T) {
	t.Parallel()
	url := server.Database(t)
	start(t, url, postgres.Migrations(files("CREATE TABLE n (n int);", "ALTER TABLE n ADD m int;")))
	p := start(t, url, postgres.Migrations(files("CREATE TABLE n (n int);")))
	equal(t, number(t, p.db.QueryRow(t.Context(), "SELECT count(m) FROM n")), 0)
}

func TestAFailedMigrationFailsTheStartByName(t *testing.T) {
	t.Parallel()
	err := build(t, server.Database(t), postgres.Migrations(files("SELECT 1;", "SELECT * FROM missing;"))).Start()
	failsWith(t, err, `2_step.sql: ERROR: relation "missing" does not exist`)
}

func TestNamedMigrationsComeFirstAndHaveTheirOwnVersions(t *testing.T) {
	t.Parallel()
	p := start(t, server.Database(t), postgres.Migrations(files("INSERT INTO n VALUES (1);")), postgres.NamedMigrations("zoo", files("CREATE TABLE n (n int);")))
	equal(t, number(t, p.db.QueryRow(t.Context(), "SELECT count(*) FROM n, zoo_version WHERE version_id = 1")), 1)
}

func TestBadWiringIsRefusedWithoutADatabase(t *testing.T) {
	url, steps := kernel.Set("postgres.url", "postgres://127.0.0.1/unused"), postgres.Migrations(files("SELECT 1;"))
	for want, opts := range map[string]fx.Option{
		"set --postgres.url":    postgres.Module,
		"needs postgres.Module": steps,
		"listed twice":          fx.Options(postgres.Module, url, steps, postgres.Migrations(files("SELECT 2;"))),
		"no migrations found":   fx.Options(postgres.Module, url, postgres.Migrations(fstest.MapFS{})),
		"a name is":             fx.Options(postgres.Module, url, postgres.NamedMigrations("a b", files("SELECT 1;"))),
	} {
		failsWith(t, fx.New(fx.NopLogger, kernel.Module, opts).Err(), want)
	}
}

func TestTheMigrateCommandAppliesWhatTheStartLeaves(t *testing.T) {
	t.Parallel()
	url := server.Database(t)
	p := start(t, url, kernel.Set("postgres.migrate", false), postgres.Migrations(files("CREATE TABLE notes (text text);")))
	failsWith(t, p.db.QueryRow(t.Context(), "SELECT count(*) FROM notes").Scan(new(int)), "does not exist")
	for _, wantApplied := range []bool{true, false} {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "migrate", "--postgres.migrate=false")
		cmd.Env = append(os.Environ(), "POSTGRES_TEST_PROGRAM=1", "DEMO_POSTGRES_URL="+url)
		out, err := cmd.CombinedOutput()
		if err != nil || strings.Contains(string(out), "1_step.sql") != wantApplied {
			t.Fatalf("%v\n%s", err, out)
		}
	}
	equal(t, number(t, p.db.QueryRow(t.Context(), "SELECT count(*) FROM notes")), 0)
}
