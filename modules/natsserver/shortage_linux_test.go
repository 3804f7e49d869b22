package natsserver_test

import (
	"context"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsserver"
)

func publishBriefly(t *testing.T, js jetstream.JetStream, size int) error {
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	_, err := js.Publish(ctx, "S", make([]byte, size))
	return err
}

// It is not parallel, since the limit is the whole process's.
func TestTheStoreHealsAfterDescriptorsRanOut(t *testing.T) {
	r := start(t, natsserver.Config{StoreDir: t.TempDir()})
	storeOne(t, r)
	must(t, r.Restart(t.Context(), "natsserver")) // now no block is open
	_, js := natstest.Connect(t, "", nats.InProcessServer(r.Server))

	var limit syscall.Rlimit
	must(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	restore := func() { must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }
	defer restore()
	must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 3, Max: limit.Max}))
	natstest.Eventually(t, "a restart has failed too", func() bool {
		return publishBriefly(t, js, 1) != nil && r.Status().Services[0].Generation > 3
	})
	restore()

	natstest.Eventually(t, "a message is stored", func() bool { return publishBriefly(t, js, 1) == nil })
	if state := r.state(t); state.FirstSeq != 1 || r.loss() != "" {
		t.Errorf("the stream begins at %d, and the check says %q", state.FirstSeq, r.loss())
	}
}

func TestTheStoreHealsAfterTheDiskWasFull(t *testing.T) {
	t.Parallel()
	disk := t.TempDir()
	if err := syscall.Mount("tmpfs", disk, "tmpfs", 0, "size=16m"); err != nil {
		t.Skip("it needs the right to mount a small disk:", err)
	}
	t.Cleanup(func() { must(t, syscall.Unmount(disk, syscall.MNT_DETACH)) })
	r := start(t, natsserver.Config{StoreDir: filepath.Join(disk, "store")})
	js := storeOne(t, r)

	filler := filepath.Join(disk, "filler")
	if os.WriteFile(filler, make([]byte, 16<<20), 0o600) == nil || publishBriefly(t, js, 100000) == nil {
		t.Fatal("the disk is not full")
	}
	natstest.Eventually(t, "the server has started on the full disk", func() bool {
		s := r.Status().Services[0]
		return s.Generation > 1 && s.State == lifecycle.Up
	})
	must(t, os.Remove(filler))

	natstest.Eventually(t, "a message is stored", func() bool { return publishBriefly(t, js, 100000) == nil })
	if state := r.state(t); state.FirstSeq != 1 || r.loss() != "" {
		t.Errorf("the stream begins at %d, and the check says %q", state.FirstSeq, r.loss())
	}
}
