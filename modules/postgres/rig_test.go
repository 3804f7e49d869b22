package postgres_test

import (
	"fmt"
	"net/url"
	"os"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/jackc/pgx/v5"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/postgres"
	"github.com/keelson/keelson/modules/postgres/postgrestest"
	"github.com/keelson/keelson/probes"
)

// server is shared. The tests that stop it are not parallel, and so run alone.
var server postgrestest.Server

func TestMain(m *testing.M) {
	if os.Getenv("POSTGRES_TEST_PROGRAM") != "" {
		kernel.Main("demo", postgres.Module, postgres.Migrations(files("CREATE TABLE notes (text text); SELECT pg_sleep(0.2);")))
	}
	os.Setenv("OTEL_TRACES_EXPORTER", "none") // tracing.Module then makes spans, and sends none
	defer server.Close()
	m.Run()
}

type program struct {
	*kerneltest.App
	db *postgres.DB
}

func build(t *testing.T, url string, opts ...fx.Option) *program {
	t.Helper()
	p := &program{}
	p.App = kerneltest.New(t, postgres.Module, kernel.Set("postgres.url", url), fx.Options(opts...), fx.Populate(&p.db))
	return p
}

func start(t *testing.T, url string, opts ...fx.Option) *program {
	t.Helper()
	p := build(t, url, opts...)
	must(t, p.Start())
	return p
}

func (p *program) report() probes.Report { return p.Controller.Probes().Report(probes.Readiness) }

// waitProblem waits until the check of the database has the status, for a reason that holds text.
func (p *program) waitProblem(status probes.Status, text string) {
	p.WaitFor(fmt.Sprintf("postgres is %v with %q", status, text), func() bool {
		for _, problem := range p.report().Problems {
			if problem.Name == "postgres" && problem.Status == status && strings.Contains(problem.Reason, text) {
				return true
			}
		}
		return false
	})
}

// files makes a migration of each step.
func files(steps ...string) fstest.MapFS {
	all := fstest.MapFS{}
	for i, step := range steps {
		text := "-- +goose Up\n" + step + "\n"
		if strings.Contains(step, "CONCURRENTLY") {
			text = "-- +goose NO TRANSACTION\n" + text
		}
		all[fmt.Sprintf("migrations/%d_step.sql", i+1)] = &fstest.MapFile{Data: []byte(text)}
	}
	return all
}

// connect returns a connection that does not belong to the program.
func connect(t *testing.T, url string) *pgx.Conn {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), url)
	must(t, err)
	t.Cleanup(func() { conn.Close(t.Context()) })
	return conn
}

func execute(t *testing.T, conn *pgx.Conn, sql string) {
	t.Helper()
	_, err := conn.Exec(t.Context(), sql)
	must(t, err)
}

func number(t *testing.T, row pgx.Row) (n int) {
	t.Helper()
	must(t, row.Scan(&n))
	return n
}

// withUser makes a user that only this test has, and returns its name.
func withUser(t *testing.T, database, password string) (name string) {
	parsed, err := url.Parse(database)
	must(t, err)
	name = "user_" + parsed.Path[1:]
	execute(t, connect(t, database), fmt.Sprintf("CREATE USER %s PASSWORD '%s'", name, password))
	return name
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func failsWith(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got the error %v, want one with %q", err, text)
	}
}
