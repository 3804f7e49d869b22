package main

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

func TestReadinessFollowsTheBrokerAndLivenessDoesNot(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	p := launch(t, "--nats.url="+b.url)
	live := func() { p.expect(p.Ops+"/health", 200, "") }
	p.expect(p.Ops+"/ready", 503, "the stream is not connected")
	p.expect(p.Ops+"/ready", 503, "the chain is cold")
	p.expect(p.HTTP+"/entries/kept", 503, "not been read")
	live()

	kv := b.start()
	put(t, kv, "kept", "first")
	put(t, kv, "deleted", "second")
	put(t, kv, "without/trace", "third")
	b.expose()
	p.await(p.Ops+"/ready", 200, "", live)
	p.expect(p.HTTP+"/entries/without/trace", 200, "third")
	p.expect(p.HTTP+"/entries/unknown", 404, "")
	for i := range 50 {
		put(t, kv, "kept", fmt.Sprint("burst ", i))
	}
	p.await(p.HTTP+"/entries/kept", 200, "burst 49", live)

	b.stop()
	p.await(p.Ops+"/ready", 503, "the stream is not connected", live)
	p.expect(p.HTTP+"/entries/deleted", 200, "second")

	kv = b.start()
	must(t, kv.Delete(t.Context(), "without/trace"))
	must(t, kv.PurgeDeletes(t.Context(), jetstream.DeleteMarkersOlderThan(-1)))
	must(t, kv.Delete(t.Context(), "deleted"))
	b.expose()
	p.await(p.Ops+"/ready", 200, "", live, func() { p.expect(p.HTTP+"/entries/kept", 200, "burst 49") })
	p.expect(p.HTTP+"/entries/deleted", 404, "")
	p.expect(p.HTTP+"/entries/without/trace", 404, "")

	must(t, kv.Delete(t.Context(), "kept"))
	p.await(p.HTTP+"/entries/kept", 404, "", live)
}

func TestSilenceFailsHealthUntilTheNextEventOrAnOutage(t *testing.T) {
	t.Parallel()
	b := newBroker(t)
	kv := b.start()
	b.expose()
	p := launch(t, "--nats.url="+b.url, "--chain.silence=1s")
	p.await(p.Ops+"/health", 503, "silent for more than 1s")
	p.await(p.Ops+"/ready", 200, "")
	p.await(p.Ops+"/health", 200, "", func() { put(t, kv, "key", "value") })

	p.await(p.Ops+"/health", 503, "chain/silence")
	b.stop()
	p.await(p.Ops+"/ready", 503, "the chain is cold")
	for range 15 { // for longer than the limit
		p.expect(p.Ops+"/health", 200, "")
		time.Sleep(100 * time.Millisecond)
	}
}

func TestItRunsOnItsOwnServerWithProfilingOff(t *testing.T) {
	t.Parallel()
	p := launch(t)
	p.await(p.Ops+"/ready", 200, "")
	p.expect(p.HTTP+"/entries/unknown", 404, "no such entry")
	p.expect(p.Ops+"/debug/pprof/", 404, "")
	_, err := os.Stat(filepath.Join(p.dir, "directory-data"))
	must(t, err)
}

func TestAStoreOfTheFirstReleaseOpensWhole(t *testing.T) {
	t.Parallel()
	p := launch(t, "--nats.store-dir="+keptStore(t))
	p.await(p.Ops+"/ready", 200, `{"status":"ok"}`)
	p.expect(p.HTTP+"/entries/greeting", 200, "hello")
	p.expect(p.HTTP+"/entries/changed", 200, "second")
	p.expect(p.HTTP+"/entries/deleted", 404, "")
}

func TestGoToolPprofReadsAProfileLongerThanTheWriteTimeout(t *testing.T) {
	t.Parallel()
	p := launch(t, "--ops.pprof", "--ops.write-timeout=1s")
	p.expect(p.HTTP+"/debug/pprof/", 404, "")
	pprof := exec.CommandContext(t.Context(), "go", "tool", "pprof", "-top", "http://"+p.Ops+"/debug/pprof/profile?seconds=3")
	pprof.Env = append(os.Environ(), "PPROF_TMPDIR="+t.TempDir())
	if out, err := pprof.CombinedOutput(); err != nil || !strings.Contains(string(out), "Type: cpu") {
		t.Errorf("go tool pprof gave %v and\n%s", err, out)
	}
}

func TestTailPrintsTheDirectoryAndLinksNoServer(t *testing.T) {
	t.Parallel()
	deps, err := exec.Command("go", "list", "-deps", "./tail").Output()
	must(t, err)
	for _, server := range []string{"nats-server", "modules/httpserver", "modules/ops", "net/http/pprof"} {
		if strings.Contains(string(deps), server) {
			t.Errorf("tail links %s", server)
		}
	}
	binary := filepath.Join(t.TempDir(), "tail")
	if out, err := exec.Command("go", "build", "-o", binary, "./tail").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}

	b := newBroker(t)
	kv := b.start()
	put(t, kv, "greeting", "hello\n")
	b.expose()
	tail := exec.CommandContext(t.Context(), binary, "--nats.url="+b.url)
	stdout, err := tail.StdoutPipe()
	must(t, err)
	must(t, tail.Start())
	defer time.AfterFunc(patience, func() { _ = tail.Process.Kill() }).Stop()
	lines := bufio.NewScanner(stdout)
	expect := func(want ...string) {
		t.Helper()
		for _, line := range want {
			lines.Scan()
			if lines.Text() != line {
				t.Fatalf("it printed %q, want %q", lines.Text(), line)
			}
		}
	}
	expect("# connected", `put "greeting" "hello\n"`, "# swept", "# index/ready")
	must(t, kv.Delete(t.Context(), "greeting"))
	expect(`delete "greeting"`)
	must(t, tail.Process.Signal(syscall.SIGTERM))
	expect("# disconnected")
	must(t, tail.Wait())
}
