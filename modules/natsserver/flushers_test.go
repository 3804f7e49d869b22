package natsserver

import (
	"bytes"
	"context"
	"fmt"
	"runtime/pprof"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/natstest"
)

// This fails when a release of NATS moves what endFlushers reads. It is not parallel,
// since it looks at every goroutine.
func TestEndingTheFlushersLosesNoAcknowledgement(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	flushing := func() bool {
		var stacks bytes.Buffer
		must(pprof.Lookup("goroutine").WriteTo(&stacks, 1))
		return bytes.Contains(stacks.Bytes(), []byte("(*consumerFileStore).flushLoop"))
	}
	ctx, c := t.Context(), lifecycle.NewController(lifecycle.WithLogger(nil))
	s, err := New(Config{StoreDir: t.TempDir()}, nil)
	must(err)
	must(c.Register("natsserver", s))
	must(c.Start(ctx))
	defer func() { must(c.Stop(context.Background())) }()
	nc, js := natstest.Connect(t, "", nats.InProcessServer(s))
	stream, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "S", Subjects: []string{"s"}})
	must(err)
	_, err = js.Publish(ctx, "s", nil)
	must(err)
	var fetched []jetstream.Msg
	for i := range 20 {
		consumer, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: fmt.Sprint(i)})
		must(err)
		m, err := consumer.Next()
		must(err)
		fetched = append(fetched, m)
	}

	natstest.Eventually(t, "the flushers to run", flushing)
	must(s.Use(ctx, func(ns *server.Server) error { endFlushers(ns); return nil }))
	natstest.Eventually(t, "the flushers to end", func() bool { return !flushing() })
	for _, m := range fetched {
		must(m.DoubleAck(ctx))
	}
	nc.Close()
	must(c.Restart(ctx, "natsserver"))

	_, js = natstest.Connect(t, "", nats.InProcessServer(s))
	for i := range fetched {
		consumer, err := js.Consumer(ctx, "S", fmt.Sprint(i))
		must(err)
		if consumer.CachedInfo().AckFloor.Stream != 1 {
			t.Errorf("consumer %d forgot its acknowledgement", i)
		}
	}
}

// Before a version is added to the list, read what docs/architecture.md says is used of it.
func TestThePinnedServerIsATestedVersion(t *testing.T) {
	if !versionIsTested() {
		t.Errorf("nats-server %s is not one of %v", server.VERSION, testedVersions)
	}
}
