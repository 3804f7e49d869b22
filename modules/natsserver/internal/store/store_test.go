package store_test

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsserver/internal/store"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// serve runs a server that keeps no inventory, and gives it to use.
func serve(t testing.TB, dir string, use func(jetstream.JetStream, jetstream.Stream)) {
	s := natstest.Start(t, func(o *server.Options) { o.StoreDir = dir })
	defer s.Stop()
	nc, js := natstest.Connect(t, s.URL())
	defer nc.Close()
	stream, err := js.CreateOrUpdateStream(t.Context(), jetstream.StreamConfig{Name: "S"})
	must(t, err)
	use(js, stream)
}

// written returns a store of so many messages of 512 KiB, with an exact inventory.
func written(t testing.TB, messages int) string {
	dir := t.TempDir()
	serve(t, dir, func(js jetstream.JetStream, _ jetstream.Stream) {
		for range messages {
			_, err := js.Publish(t.Context(), "S", make([]byte, 512<<10))
			must(t, err)
		}
	})
	inspect(t, dir, true)
	return dir
}

// inspect returns the store's losses.
func inspect(t testing.TB, dir string, tested bool) string {
	s, err := store.Open(dir, tested, store.Encryption{})
	must(t, err)
	s.Close()
	losses, err := store.Losses(dir)
	must(t, err)
	var texts []string
	for _, loss := range losses {
		texts = append(texts, loss.Text)
	}
	return strings.Join(texts, "\n")
}

// decay changes a byte in a block's second message as a disk would, leaving the file's time.
func decay(t testing.TB, dir, block string) (path string, damaged []byte) {
	path = filepath.Join(dir, "jetstream", "$G", "streams", "S", "msgs", block)
	info, err := os.Stat(path)
	must(t, err)
	damaged, err = os.ReadFile(path)
	must(t, err)
	damaged[600<<10] ^= 1
	must(t, os.WriteFile(path, damaged, 0o600))
	must(t, os.Chtimes(path, info.ModTime(), info.ModTime()))
	return path, damaged
}

func TestALargeStoreIsReadAfterItsStart(t *testing.T) {
	t.Parallel()
	dir := written(t, 150) // ten blocks of fifteen
	decay(t, dir, "10.blk")
	s, err := store.Open(dir, true, store.Encryption{})
	must(t, err)
	if losses, _ := store.Losses(dir); len(losses) > 0 {
		t.Errorf("Open read everything: %v", losses)
	}
	if err := s.Watch(t.Context(), func(_, _ string) bool { return false }); err == nil || !strings.Contains(err.Error(), "10.blk is damaged") {
		t.Errorf("Watch returned %v", err)
	}
	s.Close()
	if got := inspect(t, dir, true); !strings.Contains(got, "lost message 137:") {
		t.Errorf("the losses are %q", got)
	}
}

func TestWithAnUntestedServerALossIsReportedAndNoFileIsChanged(t *testing.T) {
	t.Parallel()
	dir := written(t, 3)
	path, damaged := decay(t, dir, "1.blk")
	for range 2 {
		if got := inspect(t, dir, false); got != "stream S has lost message 2: msgs/1.blk is damaged" {
			t.Errorf("the losses are %q", got)
		}
	}
	if now, _ := os.ReadFile(path); !bytes.Equal(now, damaged) {
		t.Error("the block was changed")
	}
}

func TestWhatAServerWithoutAnInventoryRemovedIsNoLoss(t *testing.T) {
	t.Parallel()
	dir := written(t, 3)
	serve(t, dir, func(_ jetstream.JetStream, stream jetstream.Stream) { must(t, stream.Purge(t.Context())) })
	if got := inspect(t, dir, true); got != "" {
		t.Error(got)
	}
}

// BenchmarkOpen is what the inspection adds to the start of a store of 512 MiB.
func BenchmarkOpen(b *testing.B) {
	dir := written(b, 1024)
	b.Run("stopped", func(b *testing.B) {
		for b.Loop() {
			inspect(b, dir, true)
		}
	})
	b.Run("killed", func(b *testing.B) {
		must(b, os.RemoveAll(filepath.Join(dir, "jetstream", "$G", "streams", "S", "msgs", "index.db")))
		for b.Loop() {
			inspect(b, dir, true)
		}
	})
}
