//go:build unix

package billing_test

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	natsd "github.com/nats-io/nats-server/v2/server"
)

// site runs the real binaries, on a database and a broker that the test can stop.
type site struct {
	t        *testing.T
	dir      string
	peers    *peers
	admin    *pgxpool.Pool
	user     string
	flags    []string // of every program
	broker   *natsd.Server
	natsPort int
}

func newSite(t *testing.T) *site {
	database := server.Database(t)
	s := &site{t: t, dir: t.TempDir(), peers: startPeers(t), natsPort: freeAddress(t).Port}
	build := exec.Command("go", "build", "-buildvcs=false", "-o", s.dir)
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		build.Args = append(build.Args, "-race")
	}
	build.Args = append(build.Args, "./cmd/billing-api", "./cmd/billing-worker")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}

	var err error
	s.admin, err = pgxpool.New(t.Context(), database)
	must(t, err)
	t.Cleanup(s.admin.Close)
	s.user = "billing_" + s.admin.Config().ConnConfig.Database
	s.execute(fmt.Sprintf("CREATE USER %[1]s PASSWORD 'first'; GRANT ALL ON SCHEMA public TO %[1]s", s.user))
	s.writePassword("first")
	s.flags = []string{
		"--postgres.url", database, "--postgres.user", s.user, "--postgres.password-file", filepath.Join(s.dir, "password"),
		"--nats.url", fmt.Sprint("nats://127.0.0.1:", s.natsPort), "--stop.drain-delay=0s",
	}
	t.Cleanup(s.stopBroker)
	return s
}

func freeAddress(t *testing.T) *net.TCPAddr {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer listener.Close()
	address, _ := listener.Addr().(*net.TCPAddr)
	return address
}

func (s *site) execute(sql string) {
	s.t.Helper()
	_, err := s.admin.Exec(s.t.Context(), sql)
	must(s.t, err)
}

func (s *site) count(from string) int {
	s.t.Helper()
	return number(s.t, s.admin.QueryRow(s.t.Context(), "SELECT count(*) FROM "+from))
}

func (s *site) writePassword(password string) {
	path := filepath.Join(s.dir, "password")
	must(s.t, os.WriteFile(path+".new", []byte(password+"\n"), 0o600))
	must(s.t, os.Rename(path+".new", path))
}

func (s *site) startBroker() {
	var err error
	s.broker, err = natsd.NewServer(&natsd.Options{Host: "127.0.0.1", Port: s.natsPort, JetStream: true, StoreDir: s.dir, NoSigs: true, NoLog: true})
	must(s.t, err)
	s.broker.Start()
	equal(s.t, s.broker.ReadyForConnections(time.Minute), true)
}

func (s *site) stopBroker() {
	if s.broker != nil {
		s.broker.Shutdown()
		s.broker.WaitForShutdown()
	}
}

// command runs one of a program's commands, and returns what it prints.
func (s *site) command(program string, args ...string) string {
	s.t.Helper()
	out, err := exec.Command(filepath.Join(s.dir, program), slices.Concat(args, s.flags)...).CombinedOutput()
	if err != nil {
		s.t.Fatalf("%s %v: %v\n%s", program, args, err, out)
	}
	return string(out)
}

func (s *site) waitFor(what string, done func() bool) {
	s.t.Helper()
	for deadline := time.Now().Add(3 * time.Minute); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.t.Fatalf("timed out waiting until %s", what)
		}
	}
}

// process is a replica, which keeps its ports when it is started again.
type process struct {
	site      *site
	program   string
	args      []string
	ops, http string
	log       *os.File
	cmd       *exec.Cmd
	exited    chan struct{}
}

func (s *site) startAPI() *process {
	address := freeAddress(s.t).String()
	p := s.startProcess("billing-api", "--http.listen", address, "--grpc.listen=", "--api.token=secret")
	p.http = "http://" + address
	return p
}

func (s *site) startWorker() *process {
	return s.startProcess("billing-worker", "--ledger.address", s.peers.ledgerAddress(), "--webhook.url", s.peers.webhookURL(),
		"--worker.remind-after=2s", "--worker.poll-interval=1s")
}

func (s *site) startProcess(program string, args ...string) *process {
	log, err := os.CreateTemp(s.dir, program+".log")
	must(s.t, err)
	p := &process{site: s, program: program, ops: freeAddress(s.t).String(), log: log}
	p.args = slices.Concat(args, s.flags, []string{"--ops.listen", p.ops})
	p.start()
	s.t.Cleanup(func() {
		_ = p.cmd.Process.Kill() // it may have been stopped
		<-p.exited
		text, _ := os.ReadFile(log.Name())
		if strings.Contains(string(text), "DATA RACE") || s.t.Failed() {
			s.t.Errorf("the end of the log of a %s:\n%s", program, text[max(0, len(text)-6000):])
		}
		must(s.t, log.Close())
	})
	return p
}

func (p *process) start() {
	cmd, exited := exec.Command(filepath.Join(p.site.dir, p.program), p.args...), make(chan struct{})
	cmd.Stderr = p.log
	must(p.site.t, cmd.Start())
	p.cmd, p.exited = cmd, exited
	go func() {
		defer close(exited)
		_ = cmd.Wait() // end looks at the state
	}()
}

func (p *process) mustBeRunning() {
	p.site.t.Helper()
	select {
	case <-p.exited:
		p.site.t.Fatalf("a %s ended by itself: %v", p.program, p.cmd.ProcessState)
	default:
	}
}

// end sends a signal and waits for the exit, which must be clean unless it was a kill.
func (p *process) end(signal syscall.Signal) {
	p.site.t.Helper()
	p.mustBeRunning()
	must(p.site.t, p.cmd.Process.Signal(signal))
	<-p.exited
	if signal != syscall.SIGKILL {
		equal(p.site.t, p.cmd.ProcessState.ExitCode(), 0)
	}
}

// waitProbe waits until a probe's answer has the status and the text.
func (p *process) waitProbe(path string, want int, text string) {
	p.site.t.Helper()
	p.site.waitFor(fmt.Sprintf("%s of a %s is %d with %s", path, p.program, want, text), func() bool {
		p.mustBeRunning()
		status, _, reply, _ := send("GET", "http://"+p.ops+path, "")
		return status == want && strings.Contains(reply, text)
	})
}

func (p *process) waitReady() { p.waitProbe("/ready", http.StatusOK, "") }

func TestTheBinariesAndTheirCommands(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.command("billing-api", "migrate")
	s.execute("INSERT INTO invoices (id, customer, cents) VALUES ('imported', 'acme', 1)")
	equal(t, strings.Contains(s.command("billing-api", "backfill", "--since=1h"), "invoices announced: 1"), true)

	// There has been no broker so far.
	api := s.startAPI()
	api.waitProbe("/ready", http.StatusOK, `"degraded"`)
	status, _, _, err := send("PUT", api.http+"/v1/invoices/issued", invoiceJSON("acme", 2))
	must(t, err)
	equal(t, status, http.StatusOK)

	s.startBroker()
	worker := s.startWorker()
	worker.waitReady()
	s.waitFor("both are reminded", func() bool { return s.count("reminders") == 2 })
	checkOrder(t, s.peers.webhook.Calls(), 2)
	api.end(syscall.SIGTERM)
	worker.end(syscall.SIGTERM)
}
