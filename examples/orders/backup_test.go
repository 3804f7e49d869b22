package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/probes"
)

// runTool runs a command of docs/natsserver.md.
func runTool(t *testing.T, name string, args ...string) {
	t.Helper()
	if _, err := exec.LookPath(name); err != nil && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Env = []string{"HOME=" + t.TempDir(), "PATH=" + os.Getenv("PATH"), "NATS_TIMEOUT=1m"}
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s %v: %v\n%s", name, args, err, out)
	}
}

func TestACopyOfAStoppedStoreIsRestoredWhole(t *testing.T) {
	t.Parallel()
	store, restored, archive := t.TempDir(), t.TempDir(), filepath.Join(t.TempDir(), "store.tar")
	r := start(t, kernel.Set("nats.store-dir", store))
	r.want(200, "PUT acme", "")
	r.place("acme", "1", "anvil")
	r.awaitFulfilled("acme", "1")
	r.app.RequireStop()

	runTool(t, "tar", "-cf", archive, "-C", store, ".")
	runTool(t, "tar", "-xf", archive, "-C", restored)
	r = start(t, kernel.Set("nats.store-dir", restored))
	r.awaitFulfilled("acme", "1")
	if report := r.controller.Probes().Report(probes.Readiness); report.Status != probes.OK {
		t.Error(report)
	}
}

func TestABackupUnderLoadHasEveryOrderAcknowledgedBeforeIt(t *testing.T) {
	t.Parallel()
	listen, backup, restored := freeAddress(t), filepath.Join(t.TempDir(), "backup"), t.TempDir()
	r := start(t, kernel.Set("nats.listen", listen))
	r.want(200, "PUT acme", "")
	l := startLoad(t, "b", 4, []string{"acme"}, r.client)
	eventually(t, "there are orders", func() bool { return l.count() > 20 })
	before := l.count()
	runTool(t, "nats", "-s", listen, "backup", "account", "--force", "--no-consumers", backup)
	l.stop()
	r.app.RequireStop()

	// A server with no program, which would create the streams itself.
	broker := newProcess(t, "broker", "--nats.listen", listen, "--nats.store-dir", restored, "--stop.drain-delay", "0s")
	startAll([]*process{broker})
	runTool(t, "nats", "-s", listen, "backup", "restore", "account", backup)
	broker.end(syscall.SIGTERM)

	r = start(t, kernel.Set("nats.store-dir", restored))
	for _, o := range l.acked[:before] {
		r.awaitFulfilled(o.Tenant, o.ID)
	}
	eventually(t, "every order in the backup is fulfilled", func() bool {
		_, orders := r.stream(placedStream.Name)
		_, fulfilments := r.stream(fulfilledStream.Name)
		return fulfilments.State.NumSubjects == orders.State.NumSubjects
	})
	if report := r.controller.Probes().Report(probes.Readiness); report.Status != probes.OK {
		t.Error(report)
	}
}
