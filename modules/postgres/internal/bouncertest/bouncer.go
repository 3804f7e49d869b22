// Package bouncertest runs a real PgBouncer for tests.
package bouncertest

import (
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"
)

const settings = `[databases]
* = host=%s port=%s
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %s
unix_socket_dir =
auth_type = scram-sha-256
auth_file = %s
pool_mode = transaction
server_round_robin = 1
server_login_retry = 1
`

// Start runs a PgBouncer that pools by transaction, until the test ends, and returns the URL
// that reaches the same database through it.
func Start(t *testing.T, database string) string {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	program, err := exec.LookPath("pgbouncer")
	if err != nil {
		program, err = exec.LookPath("/usr/sbin/pgbouncer")
	}
	if err != nil && os.Getenv("CI") != "true" {
		t.Skip("pgbouncer is not installed")
	}
	must(err)
	target, err := url.Parse(database)
	must(err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	own := *target
	own.Host = listener.Addr().String()
	must(listener.Close())

	dir := t.TempDir()
	users, config := filepath.Join(dir, "users"), filepath.Join(dir, "pgbouncer.ini")
	password, _ := target.User.Password()
	must(os.WriteFile(users, fmt.Appendf(nil, "%q %q\n", target.User.Username(), password), 0o600))
	must(os.WriteFile(config, fmt.Appendf(nil, settings, target.Hostname(), target.Port(), own.Port(), users), 0o600))
	cmd := exec.Command(program, config)
	if os.Geteuid() == 0 { // it reads the files first, and refuses to go on as root
		cmd.Args = append(cmd.Args, "--user", "nobody")
	}
	must(cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait() // it reports the kill
	})
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		conn, err := net.Dial("tcp", own.Host)
		if err == nil {
			must(conn.Close())
			return own.String()
		}
		if time.Now().After(deadline) {
			t.Fatalf("pgbouncer does not listen: %v", err)
		}
	}
}
