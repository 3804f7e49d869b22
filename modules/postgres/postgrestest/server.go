// Package postgrestest runs a real PostgreSQL server for tests, on a free loopback port, and
// gives each test a fresh database on it. It needs initdb and postgres to be installed.
package postgrestest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
)

// ErrNotInstalled says that the programs of the PostgreSQL server were not found.
var ErrNotInstalled = errors.New("PostgreSQL is not installed: initdb is neither on the PATH nor in /usr/lib/postgresql")

const startLimit = 2 * time.Minute

// Server is a temporary server. The zero value starts when it is first used, so a package can
// keep one in a variable, and close it in TestMain. It is safe for concurrent use.
type Server struct {
	// Durable makes commits wait for the disk, as they do in production.
	Durable bool

	mu       sync.Mutex // guards the rest
	programs string     // the folder of initdb and postgres
	dir      string     // empty until the data has been made
	port     string
	password string
	running  *process
}

// Database returns the URL of a new, empty database, which is dropped when the test ends. If
// PostgreSQL is not installed the test is skipped, or fails if the variable CI is "true".
func (s *Server) Database(t testing.TB) string {
	t.Helper()
	err := s.Start()
	if errors.Is(err, ErrNotInstalled) && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	name := "test_" + strings.ToLower(rand.Text())
	if err == nil {
		err = execute(s.URL("postgres"), "CREATE DATABASE "+name)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = execute(s.URL("postgres"), "DROP DATABASE "+name+" WITH (FORCE)") // the test may have stopped the server
	})
	return s.URL(name)
}

// Option sets postgres.url to a new [Server.Database].
func (s *Server) Option(t testing.TB) fx.Option {
	t.Helper()
	return kernel.Set("postgres.url", s.Database(t))
}

// URL connects to a database as the superuser, once the server has been started. The database
// "postgres" always exists.
func (s *Server) URL(database string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.url(database)
}

func (s *Server) url(database string) string {
	return fmt.Sprintf("postgres://postgres:%s@127.0.0.1:%s/%s?sslmode=disable", s.password, s.port, database)
}

// Start starts the server unless it runs, and returns once it answers. After [Server.Stop] it
// has the same port and data.
func (s *Server) Start() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running != nil {
		return nil
	}
	if s.dir == "" {
		if err := s.create(); err != nil {
			return errors.Join(err, s.remove())
		}
	}
	running, err := startProcess(s.dir, filepath.Join(s.programs, "postgres"), "-D", "data", "-p", s.port,
		"-c", "listen_addresses=127.0.0.1", "-c", "unix_socket_directories=", "-c", "max_connections=300", "-c", fmt.Sprint("fsync=", s.Durable))
	if err != nil {
		return err
	}
	for deadline := time.Now().Add(startLimit); ; time.Sleep(20 * time.Millisecond) {
		err := execute(s.url("postgres"), "SELECT 1")
		if err == nil {
			s.running = running
			return nil
		}
		if running.hasExited() || time.Now().After(deadline) {
			running.stop()
			return fmt.Errorf("postgres did not start: %w\n%s", err, running.output())
		}
	}
}

func (s *Server) create() (err error) {
	s.programs, err = findPrograms()
	if err != nil {
		return err
	}
	s.dir, err = os.MkdirTemp("", "postgrestest")
	if err != nil {
		return err
	}
	s.password = rand.Text()
	// The folder keeps other users from the file.
	if err := os.WriteFile(filepath.Join(s.dir, "password"), []byte(s.password), 0o644); err != nil {
		return err
	}
	initdb, err := startProcess(s.dir, filepath.Join(s.programs, "initdb"), "-D", "data", "-U", "postgres",
		"--pwfile", "password", "--auth", "scram-sha-256", "--encoding", "UTF8", "--locale", "C", "--no-sync")
	if err != nil {
		return err
	}
	if err := initdb.wait(); err != nil {
		return fmt.Errorf("initdb: %w\n%s", err, initdb.output())
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	_, s.port, err = net.SplitHostPort(listener.Addr().String())
	return errors.Join(err, listener.Close())
}

// Stop ends the server's sessions and stops it, for a test of an outage. The data stays.
func (s *Server) Stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running != nil {
		s.running.stop()
		s.running = nil
	}
}

// Close stops the server, and deletes its data.
func (s *Server) Close() error {
	s.Stop()
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.remove()
}

func (s *Server) remove() error {
	dir := s.dir
	s.dir = ""
	return os.RemoveAll(dir)
}

// findPrograms looks on the PATH, and then where Debian and Ubuntu keep each version's server.
func findPrograms() (string, error) {
	if path, err := exec.LookPath("initdb"); err == nil {
		return filepath.Dir(path), nil
	}
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb") // the pattern is valid
	if len(found) == 0 {
		return "", ErrNotInstalled
	}
	return filepath.Dir(found[len(found)-1]), nil
}

func execute(url, sql string) error {
	ctx, cancel := context.WithTimeout(context.Background(), startLimit)
	defer cancel()
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, sql)
	return err
}
