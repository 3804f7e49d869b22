package natsbus_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/probes"
)

func TestPreparedMessagesAreBatchedUnlessASecondStreamTakesThem(t *testing.T) {
	t.Parallel()
	as := func(user, url string) string { return strings.Replace(url, "://", "://"+user+":secret@", 1) }
	withLeaf := func(t *testing.T) (hub, leaf string) {
		address := natstest.Address(natstest.Port(t))
		h := natstest.Start(t, natstest.Config(t, fmt.Sprintf("jetstream {domain: hub}, leafnodes {listen: %q}", address)))
		l := natstest.Start(t, natstest.Config(t, fmt.Sprintf(`jetstream {domain: leaf}, leafnodes {remotes: [{url: "nats://%s"}]}`, address)))
		natstest.Eventually(t, "the leaf node is connected", func() bool { return h.NATS.NumLeafNodes() == 1 && l.NATS.NumLeafNodes() == 1 })
		return h.URL(), l.URL()
	}
	for name, c := range map[string]struct {
		brokers  func(*testing.T) (own, second string) // second, if any, gets a stream for the last message's subject
		replicas int
		batched  bool
	}{
		"one server": {batched: true, brokers: func(t *testing.T) (string, string) { return natstest.Start(t).URL(), "" }},
		"a cluster": {batched: true, replicas: 3, brokers: func(t *testing.T) (string, string) {
			return natstest.StartCluster(t, 3).URL(), ""
		}},
		"a leaf node with no stream": {batched: true, brokers: func(t *testing.T) (string, string) {
			hub, _ := withLeaf(t)
			return hub, ""
		}},
		"a stream behind a leaf node": {brokers: withLeaf},
		"a stream in another account": {brokers: func(t *testing.T) (string, string) {
			url := natstest.Start(t, natstest.Config(t, `accounts {
				A {jetstream: enabled, users: [{user: a, password: secret}], exports: [{stream: "events.last"}]}
				B {jetstream: enabled, users: [{user: b, password: secret}], imports: [{stream: {account: A, subject: "events.last"}}]}
			}`)).URL()
			return as("a", url), as("b", url)
		}},
		"no permission to ask": {brokers: func(t *testing.T) (string, string) {
			config := `authorization {users: [{user: a, password: secret, permissions: {publish: {deny: "$KEELSON.>"}, subscribe: {deny: "$KEELSON.>"}}}]}`
			return as("a", natstest.Start(t, natstest.Config(t, config)).URL()), ""
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const count = 40
			ctx := t.Context()
			own, second := c.brokers(t)
			nc, js := natstest.Connect(t, own)
			var other jetstream.Stream
			if second != "" {
				_, js := natstest.Connect(t, second)
				var err error
				other, err = js.CreateStream(ctx, jetstream.StreamConfig{Name: "EVENTS", Subjects: []string{"events.last"}})
				must(t, err)
				natstest.Eventually(t, "the second stream gets messages", func() bool {
					must(t, nc.PublishMsg(&nats.Msg{Subject: "events.last"}))
					_, err := other.GetLastMsgForSubject(ctx, "events.last")
					return err == nil
				})
			}
			var b *bus.Bus
			app := kerneltest.Start(t, natsclient.Module, natsbus.Module, kernel.Set("nats.url", own), kernel.Set("nats.replicas", max(c.replicas, 1)),
				bus.Stream(bus.StreamConfig{Name: "EVENTS", Subjects: []string{"events.>"}}), fx.Populate(&b))
			plain, err := nc.SubscribeSync("events.>")
			must(t, err)
			must(t, nc.Flush())

			messages := make([]bus.Message, count)
			for i := range messages {
				messages[i] = bus.Message{Subject: fmt.Sprint("events.", i), ID: fmt.Sprint(i), Data: []byte("data")}
			}
			messages[count-1].Subject = "events.last"
			_, err = b.PublishPrepared(ctx, messages)
			must(t, err)

			stream, err := js.Stream(ctx, "EVENTS")
			must(t, err)
			last, err := stream.GetMsg(ctx, count)
			must(t, err)
			if batched := last.Header.Get("Nats-Batch-Id") != ""; last.Subject != "events.last" || batched != c.batched {
				t.Errorf("message %d has the subject %s and the headers %v", count, last.Subject, last.Header)
			}
			if first, err := plain.NextMsgWithContext(ctx); err != nil || string(first.Data) != "data" {
				t.Errorf("a plain subscriber got %v, %v", first, err)
			}
			if other != nil {
				natstest.Eventually(t, "the second stream has its message", func() bool {
					m, err := other.GetLastMsgForSubject(ctx, "events.last")
					return err == nil && string(m.Data) == "data"
				})
			}
			if report := app.Controller.Probes().Report(probes.Readiness); report.Status != probes.OK {
				t.Errorf("readiness: %v", report)
			}
		})
	}
}
