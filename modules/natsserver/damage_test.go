package natsserver_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsserver"
	"github.com/keelson/keelson/probes"
)

// The stream S has 100 messages in records of 1,000 bytes, and 32 records in a block.
const (
	recordSize = 1000
	stored     = 100
)

// sample is a store whose files a test damages.
type sample struct {
	t            *testing.T
	dir          string
	serverConfig string // the file, if there is one
}

func (s sample) config() natsserver.Config {
	return natsserver.Config{StoreDir: s.dir, SyncInterval: time.Minute, ServerConfig: s.serverConfig}
}

func (s sample) path(file string) string {
	return filepath.Join(s.dir, "jetstream", "$G", "streams", "S", file)
}

func (s sample) read(file string) []byte {
	s.t.Helper()
	data, err := os.ReadFile(s.path(file))
	must(s.t, err)
	return data
}

func (s sample) edit(file string, change func([]byte) []byte) {
	s.t.Helper()
	must(s.t, os.WriteFile(s.path(file), change(s.read(file)), 0o600))
}

func (s sample) flip(file string, offset int) {
	s.edit(file, func(data []byte) []byte { data[offset] ^= 0x10; return data })
}

func (s sample) cut(file string, size int64) { must(s.t, os.Truncate(s.path(file), size)) }
func (s sample) remove(file string)          { must(s.t, os.RemoveAll(s.path(file))) }

// copy is also what a kill leaves, if the server is running and at rest.
func (s sample) copy(t *testing.T) sample {
	t.Helper()
	c := sample{t, t.TempDir(), s.serverConfig}
	must(t, os.CopyFS(c.dir, os.DirFS(s.dir)))
	return c
}

// fill starts a server, and leaves S with its messages and a consumer that has handled ten.
func fill(t *testing.T, cfg jetstream.StreamConfig) (sample, running, jetstream.Stream) {
	t.Helper()
	return fillUnder(t, "", cfg)
}

func fillUnder(t *testing.T, serverConfig string, cfg jetstream.StreamConfig) (sample, running, jetstream.Stream) {
	t.Helper()
	s, ctx := sample{t, t.TempDir(), serverConfig}, t.Context()
	r := start(t, s.config())
	_, js := natstest.Connect(t, "", nats.InProcessServer(r.Server))
	cfg.Name, cfg.MaxBytes = "S", 120000 // for small blocks
	stream, err := js.CreateStream(ctx, cfg)
	must(t, err)
	for range stored {
		_, err = js.Publish(ctx, "S", bytes.Repeat([]byte("x"), recordSize-31))
		must(t, err)
	}
	_, err = stream.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: "c"})
	must(t, err)
	handle(t, stream, 10)
	if serverConfig != "" { // the state cannot be read here, but a stop writes it
		must(t, r.Restart(ctx, "natsserver"))
		s.remove("msgs/index.db")
	}
	natstest.Eventually(t, "the inventory and the consumer's state are written", func() bool {
		state, _ := os.ReadFile(s.path("obs/c/o.dat"))
		return s.settled() && (serverConfig != "" || bytes.HasPrefix(state, []byte{22, 2, 10, 10}))
	})
	return s, r, stream
}

// settled reports whether the inventory has all of S, and shows it at rest.
func (s sample) settled() bool {
	inventory, _ := os.ReadFile(filepath.Join(s.dir, "keelson.inventory"))
	if len(inventory) < 8 {
		return false
	}
	inventory = inventory[:min(len(inventory), 8+int(binary.LittleEndian.Uint32(inventory)))]
	return bytes.Contains(inventory, []byte(`"Last":100`)) && bytes.Contains(inventory, []byte(`"Settled":true`))
}

func handle(t *testing.T, stream jetstream.Stream, n int) {
	t.Helper()
	consumer, err := stream.Consumer(t.Context(), "c")
	must(t, err)
	for range n {
		m, err := consumer.Next()
		must(t, err)
		must(t, m.DoubleAck(t.Context()))
	}
}

// loss is what the check natsserver/data says, and empty while that passes.
func (r running) loss() string {
	for _, result := range r.Probes().Results() {
		if result.Name == "natsserver/data" && result.Status != probes.OK {
			return fmt.Sprint(result)
		}
	}
	return ""
}

func (r running) state(t *testing.T) jetstream.StreamState {
	t.Helper()
	_, js := natstest.Connect(t, "", nats.InProcessServer(r.Server))
	stream, err := js.Stream(t.Context(), "S")
	must(t, err)
	return stream.CachedInfo().State
}

func TestDamageIsNamedAndTheRestIsKept(t *testing.T) {
	t.Parallel()
	t.Run("plain", func(t *testing.T) { testDamage(t, "") })
	for _, cipher := range []string{"chacha", "aes"} {
		t.Run(cipher, func(t *testing.T) { testDamage(t, file(t, "jetstream {key: secret, cipher: "+cipher+"}")) })
	}
}

func testDamage(t *testing.T, serverConfig string) {
	t.Parallel()
	original, r, _ := fillUnder(t, serverConfig, jetstream.StreamConfig{Discard: jetstream.DiscardNew})
	killed := original.copy(t)
	must(t, r.Stop(t.Context()))

	type outcome struct {
		damage func(sample)
		says   string
		left   uint64
	}
	cases := map[string]outcome{
		"none":         {func(sample) {}, "", stored},
		"a torn write": {func(s sample) { s.edit("msgs/4.blk", func(b []byte) []byte { return append(b, b[:600]...) }) }, "", stored},
		"zeros of a power cut": {func(s sample) {
			s.edit("msgs/4.blk", func(b []byte) []byte { return append(b, make([]byte, 4096)...) })
		}, "", stored},
		"the index":                {func(s sample) { must(s.t, os.WriteFile(s.path("msgs/index.db"), []byte("x"), 0o600)) }, "", stored},
		"a bit of data":            {func(s sample) { s.flip("msgs/1.blk", 10*recordSize+60) }, "lost message 11:", stored - 1},
		"a bit of a length":        {func(s sample) { s.flip("msgs/2.blk", recordSize+2) }, "lost message 34:", stored - 1},
		"a block's first record":   {func(s sample) { s.flip("msgs/2.blk", 5) }, "lost message 33:", stored - 1},
		"a block's last record":    {func(s sample) { s.flip("msgs/2.blk", 32*recordSize-1) }, "lost message 64:", stored - 1},
		"the last record":          {func(s sample) { s.flip("msgs/4.blk", 3*recordSize+60) }, "lost message 100:", stored - 1},
		"the last record's length": {func(s sample) { s.flip("msgs/4.blk", 3*recordSize+2) }, "lost message 100:", stored - 1},
		"two places":               {func(s sample) { s.flip("msgs/1.blk", 60); s.flip("msgs/3.blk", 60) }, "lost messages 1, 65:", stored - 2},
		"the first block gone":     {func(s sample) { s.remove("msgs/1.blk") }, "lost messages 1 to 32:", stored - 32},
		"a middle block gone":      {func(s sample) { s.remove("msgs/2.blk") }, "lost messages 33 to 64:", stored - 32},
		"the last block gone":      {func(s sample) { s.remove("msgs/4.blk") }, "lost messages 97 to 100:", stored - 4},
		"every block gone":         {func(s sample) { s.remove("msgs") }, "lost messages 1 to 100:", 0},
		"a block emptied":          {func(s sample) { s.cut("msgs/2.blk", 0) }, "lost messages 33 to 64:", stored - 32},
		"a cut between records":    {func(s sample) { s.cut("msgs/2.blk", 30*recordSize) }, "lost messages 63 to 64:", stored - 2},
		"a cut in the last block":  {func(s sample) { s.cut("msgs/4.blk", recordSize+500) }, "lost messages 98 to 100:", stored - 3},
		"a consumer's state cut":   {func(s sample) { s.cut("obs/c/o.dat", 4) }, "state of consumer c", stored},
		"a consumer's settings":    {func(s sample) { s.cut("obs/c/meta.inf", 20) }, "of consumer c", stored},
		"a consumer ahead":         {func(s sample) { s.edit("obs/c/o.dat", func(b []byte) []byte { b[5] = 120; return b }) }, "consumer c", stored},
	}
	if serverConfig != "" {
		cases["a block's key"] = outcome{func(s sample) { s.flip("msgs/2.key", 30) }, "lost messages 33 to 64:", stored - 32}
		cases["the last key gone"] = outcome{func(s sample) { s.remove("msgs/4.key") }, "lost messages 97 to 100:", stored - 4}
		cases["a consumer's key"] = outcome{func(s sample) { s.flip("obs/c/meta.key", 30) }, "key of consumer c", stored}
	}
	for name, c := range cases {
		for how, from := range map[string]sample{"killed": killed, "stopped": original} {
			t.Run(name+", "+how, func(t *testing.T) {
				s := from.copy(t)
				c.damage(s)
				r := start(t, s.config())
				for range 2 { // the second time, after a restart
					loss, state := r.loss(), r.state(t)
					if (loss == "") != (c.says == "") || !strings.Contains(loss, c.says) || strings.Count(loss, "stream S") > 1 {
						t.Errorf("the check says %q, want %q", loss, c.says)
					}
					if state.Msgs != c.left || state.LastSeq != stored || !r.passes(probes.Readiness) {
						t.Errorf("%d messages up to %d, want %d up to %d; checks %v", state.Msgs, state.LastSeq, c.left, stored, r.Probes().Results())
					}
					must(t, r.Restart(t.Context(), "natsserver"))
				}
				_, js := natstest.Connect(t, "", nats.InProcessServer(r.Server))
				_, err := js.Publish(t.Context(), "S", nil)
				must(t, err)
				must(t, r.Stop(t.Context()))
				s.remove("msgs/index.db")
				if state := start(t, s.config()).state(t); state.Msgs != c.left+1 {
					t.Errorf("after one more, %d messages are recovered", state.Msgs)
				}
			})
		}
	}

	for name, c := range map[string]struct {
		damage func(sample)
		says   string
	}{
		"a bit of a consumer's state": {func(s sample) { s.edit("obs/c/o.dat", func(b []byte) []byte { b[5] = 42; return b }) }, "state of consumer c"},
		"a consumer gone":             {func(s sample) { s.remove("obs/c") }, "consumer c is gone"},
		"the stream gone":             {func(s sample) { s.remove("") }, "lost messages 1 to 100: its directory is gone"},
	} {
		t.Run(name, func(t *testing.T) {
			s := original.copy(t)
			c.damage(s)
			if loss := start(t, s.config()).loss(); !strings.Contains(loss, c.says) {
				t.Errorf("the check says %q, want %q", loss, c.says)
			}
		})
	}
}

func TestAWrongBitInTheStateOfAConsumerAtRestShowsAfterAKill(t *testing.T) {
	t.Parallel()
	original, _, _ := fill(t, jetstream.StreamConfig{})
	for i := range 1000 { // consumers that come before it, and that a kill left half made
		must(t, os.Mkdir(original.path(fmt.Sprint("obs/b", i)), 0o700))
	}
	must(t, os.Chtimes(original.path("obs/c"), time.Now(), time.Now()))
	var saved time.Time
	natstest.Eventually(t, "the state has a checksum", func() bool {
		dir, err := os.Stat(original.path("obs/c"))
		must(t, err)
		saved = dir.ModTime()
		states, _ := os.ReadFile(filepath.Join(original.dir, "keelson.consumers"))
		return bytes.Contains(states, fmt.Appendf(nil, `/c":{"DirTime":%d`, saved.UnixNano()))
	})
	for bit, says := range map[byte]string{0: "", 32: "state of consumer c"} {
		s := original.copy(t)
		s.edit("obs/c/o.dat", func(b []byte) []byte { b[5] ^= bit; return b })
		must(t, os.Chtimes(s.path("obs/c"), saved, saved))
		if loss := start(t, s.config()).loss(); (loss == "") != (says == "") || !strings.Contains(loss, says) {
			t.Errorf("the check says %q, want %q", loss, says)
		}
	}
}

func TestAWrongBitInAStateThatHasNoChecksumYetSkipsNothing(t *testing.T) {
	t.Parallel()
	original, _, _ := fill(t, jetstream.StreamConfig{})
	s := original.copy(t)
	s.edit("obs/c/o.dat", func(b []byte) []byte { b[5] ^= 32; return b })
	_, js := natstest.Connect(t, "", nats.InProcessServer(start(t, s.config()).Server))
	consumer, err := js.Consumer(t.Context(), "S", "c")
	must(t, err)
	if waiting := consumer.CachedInfo().NumPending; waiting != stored-10 {
		t.Errorf("%d messages wait", waiting)
	}
}

func TestAFileOfABucketOrAWorkQueueIsMissedJustAfterAKill(t *testing.T) {
	t.Parallel()
	for name, cfg := range map[string]jetstream.StreamConfig{
		"a bucket":     {Discard: jetstream.DiscardNew, MaxMsgsPerSubject: stored, AllowRollup: true},
		"a work queue": {Discard: jetstream.DiscardNew, Retention: jetstream.WorkQueuePolicy},
	} {
		original, _, _ := fill(t, cfg)
		s := original.copy(t)
		s.remove("msgs/1.blk")
		if loss := start(t, s.config()).loss(); !strings.Contains(loss, " to 32:") {
			t.Errorf("for %s, the check says %q", name, loss)
		}
	}
}

func TestADirectoryThatHeldEveryStreamIsMissed(t *testing.T) {
	t.Parallel()
	for _, dir := range []string{"jetstream", "jetstream/$G"} {
		s, r, _ := fill(t, jetstream.StreamConfig{})
		must(t, r.Stop(t.Context()))
		must(t, os.RemoveAll(filepath.Join(s.dir, dir)))
		if loss := start(t, s.config()).loss(); !strings.Contains(loss, "stream S has lost messages 1 to 100") {
			t.Errorf("without %s, the check says %q", dir, loss)
		}
	}
}

func TestALossKeepsACopyUntilItIsAccepted(t *testing.T) {
	t.Parallel()
	original, _, _ := fill(t, jetstream.StreamConfig{})
	for _, byKey := range []bool{false, true} {
		s := original.copy(t)
		s.flip("msgs/1.blk", 60)
		damaged, err := os.ReadFile(s.path("msgs/1.blk"))
		must(t, err)
		r := start(t, s.config())
		dirs, _ := filepath.Glob(filepath.Join(s.dir, "lost", "*"))
		if len(dirs) != 1 || !strings.Contains(r.loss(), dirs[0]) {
			t.Fatalf("the losses are %v, and the check says %q", dirs, r.loss())
		}
		if kept, _ := os.ReadFile(filepath.Join(dirs[0], "msgs", "1.blk")); !bytes.Equal(kept, damaged) {
			t.Error("the copy is not the damaged block")
		}
		if byKey {
			must(t, r.Stop(t.Context()))
			cfg := s.config()
			cfg.AcceptLoss = []string{filepath.Base(dirs[0])}
			r = start(t, cfg)
		} else {
			must(t, os.RemoveAll(dirs[0]))
		}
		natstest.Eventually(t, "the loss is accepted", func() bool { return r.loss() == "" })
		must(t, r.Stop(t.Context()))
		if loss := start(t, s.config()).loss(); loss != "" {
			t.Errorf("it came back: %s", loss)
		}
	}
}

// A kill can come after the server has removed messages and before the inventory says so.
func TestWhatTheServerRemovedJustBeforeAKillIsNoLoss(t *testing.T) {
	t.Parallel()
	publishMore := func(t *testing.T, r running, _ jetstream.Stream) {
		_, js := natstest.Connect(t, "", nats.InProcessServer(r.Server))
		for range 2 * stored {
			_, err := js.Publish(t.Context(), "S", make([]byte, recordSize))
			must(t, err)
		}
	}
	for name, c := range map[string]struct {
		stream jetstream.StreamConfig
		remove func(*testing.T, running, jetstream.Stream)
	}{
		"a limit":             {jetstream.StreamConfig{}, publishMore},
		"a limit per subject": {jetstream.StreamConfig{MaxMsgsPerSubject: stored}, publishMore},
		"compression":         {jetstream.StreamConfig{Compression: jetstream.S2Compression}, publishMore},
		"acknowledgements":    {jetstream.StreamConfig{Retention: jetstream.WorkQueuePolicy}, func(t *testing.T, _ running, s jetstream.Stream) { handle(t, s, stored-10) }},
		"a purge":             {jetstream.StreamConfig{}, func(t *testing.T, _ running, s jetstream.Stream) { must(t, s.Purge(t.Context())) }},
		"a purge of whole blocks": {jetstream.StreamConfig{Discard: jetstream.DiscardNew}, func(t *testing.T, _ running, s jetstream.Stream) {
			must(t, s.Purge(t.Context(), jetstream.WithPurgeSequence(65)))
		}},
		"a purge of a subject": {jetstream.StreamConfig{Discard: jetstream.DiscardNew}, func(t *testing.T, _ running, s jetstream.Stream) {
			must(t, s.Purge(t.Context(), jetstream.WithPurgeSubject("S"), jetstream.WithPurgeKeep(36)))
		}},
		"deletes": {jetstream.StreamConfig{}, func(t *testing.T, _ running, s jetstream.Stream) {
			for sequence := uint64(33); sequence <= 70; sequence++ {
				must(t, s.DeleteMsg(t.Context(), sequence))
			}
			must(t, s.SecureDeleteMsg(t.Context(), 71))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s, r, stream := fill(t, c.stream)
			inventory := filepath.Join(s.dir, "keelson.inventory")
			earlier, err := os.ReadFile(inventory)
			must(t, err)
			c.remove(t, r, stream)
			must(t, r.Stop(t.Context()))
			stopped := s.copy(t)
			must(t, os.WriteFile(inventory, earlier, 0o600))
			for _, store := range []sample{stopped, s.copy(t)} {
				if loss := start(t, store.config()).loss(); loss != "" {
					t.Error(loss)
				}
			}
		})
	}
}

func TestDamageThatAppearsWhileTheServerRunsIsRepaired(t *testing.T) {
	t.Parallel()
	for name, offset := range map[string]int{"data": 10*recordSize + 60, "length": 10*recordSize + 2} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, r, _ := fill(t, jetstream.StreamConfig{})
			must(t, r.Restart(t.Context(), "natsserver")) // empties the server's cache
			s.flip("msgs/2.blk", offset)
			_, js := natstest.Connect(t, "", nats.InProcessServer(r.Server))
			consumer, err := js.Consumer(t.Context(), "S", "c")
			must(t, err)
			_, err = consumer.Fetch(stored)
			must(t, err)
			natstest.Eventually(t, "the loss is named", func() bool { return strings.Contains(r.loss(), " 43") })
			copies, _ := filepath.Glob(filepath.Join(s.dir, "lost", "*", "msgs", "2.blk"))
			if !slices.ContainsFunc(copies, func(path string) bool { info, err := os.Stat(path); return err == nil && info.Size() == 32*recordSize }) {
				t.Errorf("none of %v is the whole block", copies)
			}
		})
	}
}

func TestAnUpdateOfSettingsThatAKillInterruptedIsFinished(t *testing.T) {
	t.Parallel()
	s, r, stream := fill(t, jetstream.StreamConfig{})
	earlier, err := os.ReadFile(s.path("meta.sum"))
	must(t, err)
	_, js := natstest.Connect(t, "", nats.InProcessServer(r.Server))
	cfg := stream.CachedInfo().Config
	cfg.Description = "changed"
	_, err = js.UpdateStream(t.Context(), cfg)
	must(t, err)
	must(t, r.Stop(t.Context()))
	must(t, os.Rename(s.path("meta.sum"), s.path("meta.sum.tmp")))
	must(t, os.WriteFile(s.path("meta.sum"), earlier, 0o600))
	r = start(t, s.config())
	if r.loss() != "" || r.state(t).Msgs != stored {
		t.Errorf("%d messages, and the check says %q", r.state(t).Msgs, r.loss())
	}
}

func TestAStoreStaysWholeAsItsEncryptionChanges(t *testing.T) {
	t.Parallel()
	s, r, stream := fill(t, jetstream.StreamConfig{Compression: jetstream.S2Compression})
	must(t, stream.DeleteConsumer(t.Context(), "c"))
	must(t, r.Stop(t.Context()))
	for _, settings := range []string{"key: one", "key: one, cipher: aes", "key: two, prev_key: one", "key: two"} {
		s.serverConfig = file(t, "jetstream {"+settings+"}")
		r := start(t, s.config())
		if r.loss() != "" || r.state(t).Msgs != stored {
			t.Fatalf("with %s, %d messages, and the check says %q", settings, r.state(t).Msgs, r.loss())
		}
		must(t, r.Stop(t.Context()))
	}
}

func TestTheCopyOfAnEncryptedBlockHasItsKeyAndTheRepairGetsAnother(t *testing.T) {
	t.Parallel()
	original, _, _ := fillUnder(t, file(t, "jetstream {key: secret}"), jetstream.StreamConfig{})
	s := original.copy(t)
	s.flip("msgs/1.blk", 60)
	damaged := map[string][]byte{"msgs/1.blk": s.read("msgs/1.blk"), "msgs/1.key": s.read("msgs/1.key")}
	must(t, start(t, s.config()).Stop(t.Context()))
	dirs, _ := filepath.Glob(filepath.Join(s.dir, "lost", "*"))
	for name, was := range damaged {
		kept, _ := os.ReadFile(filepath.Join(dirs[0], name))
		if now := s.read(name); !bytes.Equal(kept, was) || bytes.Equal(now, was) || bytes.Contains(now, []byte("xxxxxxxx")) {
			t.Errorf("%s was not copied as it was, or not encrypted anew", name)
		}
	}

	// A crash came between the block and its key.
	must(t, os.Rename(s.path("msgs/1.key"), s.path("msgs/1.key.next")))
	must(t, os.WriteFile(s.path("msgs/1.key"), damaged["msgs/1.key"], 0o600))
	if r := start(t, s.config()); r.state(t).Msgs != stored-1 || strings.Count(r.loss(), "stream S") != 1 {
		t.Errorf("%d messages, and the check says %q", r.state(t).Msgs, r.loss())
	}
}

func TestAKillBetweenTheCreationOfABlockAndOfItsKeyIsNoLoss(t *testing.T) {
	t.Parallel()
	running, _, _ := fillUnder(t, file(t, "jetstream {key: secret}"), jetstream.StreamConfig{})
	s := running.copy(t)
	must(t, os.WriteFile(s.path("msgs/5.blk"), nil, 0o600))
	if r := start(t, s.config()); r.loss() != "" || r.state(t).Msgs != stored {
		t.Errorf("%d messages, and the check says %q", r.state(t).Msgs, r.loss())
	}
}

func TestAnEmptyStreamStaysAsItsEncryptionChanges(t *testing.T) {
	t.Parallel()
	s := sample{t: t, dir: t.TempDir()}
	for i, settings := range []string{"", "key: one", "key: one, cipher: aes", "key: two, prev_key: one", "key: two"} {
		s.serverConfig = file(t, "jetstream {"+settings+"}")
		r := start(t, s.config())
		if i == 0 {
			_, js := natstest.Connect(t, "", nats.InProcessServer(r.Server))
			_, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "S"})
			must(t, err)
		}
		if r.state(t); r.loss() != "" {
			t.Fatalf("with %s, the check says %q", settings, r.loss())
		}
		must(t, r.Stop(t.Context()))
	}
}

func TestAKillAfterABlockWasCompressedAndBeforeTheNextHadARecordIsNoLoss(t *testing.T) {
	t.Parallel()
	for _, serverConfig := range []string{"", file(t, "jetstream {key: secret}")} {
		s, r, _ := fillUnder(t, serverConfig, jetstream.StreamConfig{Compression: jetstream.S2Compression})
		natstest.Eventually(t, "the last full block is compressed", func() bool { return len(s.read("msgs/3.blk")) < 10*recordSize })
		must(t, r.Stop(t.Context()))
		s.cut("msgs/4.blk", 0)
		s.remove("msgs/index.db")
		must(t, os.Remove(filepath.Join(s.dir, "keelson.inventory")))

		r = start(t, s.config())
		_, js := natstest.Connect(t, "", nats.InProcessServer(r.Server))
		_, err := js.Publish(t.Context(), "S", nil)
		must(t, err)
		must(t, r.Stop(t.Context()))
		s.remove("msgs/index.db")
		if r = start(t, s.config()); r.loss() != "" || r.state(t).Msgs != 3*32+1 {
			t.Errorf("%d messages, and the check says %q", r.state(t).Msgs, r.loss())
		}
	}
}
