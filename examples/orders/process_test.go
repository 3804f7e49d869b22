package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/natsserver"
	"github.com/keelson/keelson/modules/ops"
)

// TestMain is also the programs that the tests run: orders itself, a replica for the
// fleet's soak, and outside brokers.
func TestMain(m *testing.M) {
	switch os.Getenv("KEELSON_TEST_PROGRAM") {
	case "orders":
		main()
	case "replica":
		runReplica()
	case "broker":
		kernel.Main("broker", ops.Module, natsserver.Module)
	}
	os.Exit(m.Run())
}

// process is a program that can be ended and started again, in a directory of its own.
type process struct {
	*client
	program, dir string
	args         []string
	cmd          *exec.Cmd
	exited       chan struct{}
}

func newProcess(t *testing.T, program string, args ...string) *process {
	p := &process{client: newClient(t), program: program, dir: t.TempDir()}
	p.args = append([]string{"--ops.listen", p.opsAddr}, args...)
	if program == "orders" {
		p.args = append(p.args, "--http.listen", p.httpAddr, "--grpc.listen", p.grpcAddr, "--stop.drain-delay", "200ms")
	}
	t.Cleanup(func() {
		p.end(syscall.SIGKILL)
		if t.Failed() {
			log := regexp.MustCompile(`(?m)^\{"level":"debug".*\n`).ReplaceAll(p.output("stderr"), nil)
			t.Logf("%s %v ends its log with:\n%s", program, p.args, log[max(0, len(log)-4000):])
		}
	})
	return p
}

func (p *process) start() {
	p.t.Helper()
	self, err := os.Executable()
	must(p.t, err)
	cmd, exited := exec.Command(self, p.args...), make(chan struct{})
	cmd.Dir, cmd.Env = p.dir, append(os.Environ(), "KEELSON_TEST_PROGRAM="+p.program, "GORACE=atexit_sleep_ms=0 halt_on_error=1")
	cmd.Stdout, cmd.Stderr = p.appendTo("stdout"), p.appendTo("stderr")
	must(p.t, cmd.Start())
	p.cmd, p.exited = cmd, exited
	go func() {
		_ = cmd.Wait() // ProcessState tells
		close(exited)
	}()
}

func (p *process) appendTo(name string) *os.File {
	f, err := os.OpenFile(filepath.Join(p.dir, name), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	must(p.t, err)
	p.t.Cleanup(func() { f.Close() })
	return f
}

func (p *process) output(name string) []byte {
	text, _ := os.ReadFile(filepath.Join(p.dir, name))
	return text
}

func (p *process) awaitReady() {
	p.t.Helper()
	eventually(p.t, p.program+" is ready", func() bool {
		select {
		case <-p.exited:
			p.t.Fatalf("%s ended by itself: %v", p.program, p.cmd.ProcessState)
		default:
		}
		return p.passes("/ready")
	})
}

// end sends a signal, and returns the exit code.
func (p *process) end(signal os.Signal) int {
	if p.cmd == nil {
		return 0
	}
	_ = p.cmd.Process.Signal(signal) // it may have exited
	<-p.exited
	return p.cmd.ProcessState.ExitCode()
}

func TestEveryAcknowledgedOrderOutlivesSIGTERMAndKill(t *testing.T) {
	t.Parallel()
	p := newProcess(t, "orders")
	p.start()
	p.awaitReady()
	tenants := []string{"acme", "globex"}
	for _, tenant := range tenants {
		p.want(200, "PUT "+tenant, "")
	}
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		next := p.watch("acme")
		l := startLoad(t, signal.String(), 48, tenants, p.client)
		eventually(t, "the load is under way", func() bool { return l.count() > 200 })
		if code := p.end(signal); signal == syscall.SIGTERM && code != 0 {
			t.Fatalf("SIGTERM: exit code %d", code)
		}
		l.stop()
		for more := true; more; {
			_, more = next()
		}

		p.start()
		p.awaitReady()
		for _, o := range l.acked {
			if got := p.awaitFulfilled(o.Tenant, o.ID); got.Item != o.ID {
				t.Errorf("got %v", got)
			}
		}
	}
	if code := p.end(syscall.SIGINT); code != 0 {
		t.Errorf("SIGINT: exit code %d", code)
	}
}

func TestTheHintsWorkAsPrinted(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("curl"); err != nil && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	p := newProcess(t, "orders")
	p.args = append(p.args, "--http.listen", "127.0.0.1:0")
	p.start()
	p.awaitReady()
	var said []byte
	for line := range strings.Lines(string(p.output("stdout"))) {
		if strings.Contains(line, "curl") && !strings.Contains(line, "/watch") {
			var err error
			said, err = exec.CommandContext(t.Context(), "sh", "-c", line).Output()
			must(t, err)
		}
	}
	if !bytes.Contains(said, []byte(`"anvil"`)) {
		t.Errorf("the last hint gave %q; the hints are:\n%s", said, p.output("stdout"))
	}
	if _, err := os.Stat(filepath.Join(p.dir, "orders-data", "jetstream")); err != nil {
		t.Error(err)
	}
}

func startAll(processes []*process) {
	for _, p := range processes {
		p.start()
	}
	for _, p := range processes {
		p.awaitReady()
	}
}

// startBrokers runs three natsserver processes as a cluster, which sync as they do by default.
func startBrokers(t *testing.T) (brokers []*process, url string) {
	brokers, url = newBrokers(t)
	startAll(brokers)
	return brokers, url
}

// newBrokers are a cluster that tells clients of no address but those that they were given.
func newBrokers(t *testing.T) (brokers []*process, url string) {
	routes := []string{freeAddress(t), freeAddress(t), freeAddress(t)}
	var urls []string
	for i, route := range routes {
		listen, file := freeAddress(t), filepath.Join(t.TempDir(), "nats.conf")
		cluster := fmt.Sprintf(`cluster {name: test, no_advertise: true, listen: %q, routes: ["nats://%s"]}`, route, strings.Join(routes, `", "nats://`))
		must(t, os.WriteFile(file, []byte(cluster), 0o600))
		p := newProcess(t, "broker", "--nats.listen", listen, "--nats.store-dir", "store", "--nats.server-name", fmt.Sprint("n", i), "--nats.server-config", file)
		brokers, urls = append(brokers, p), append(urls, "nats://"+listen)
	}
	return brokers, strings.Join(urls, ",")
}
