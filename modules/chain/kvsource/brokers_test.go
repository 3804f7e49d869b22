package kvsource_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/chain/kvsource"
	"github.com/keelson/keelson/modules/internal/natstest"
)

var asApp = fx.Options(kernel.Set("nats.user", "app"), kernel.Set("nats.password", "p"))

// newRigWith has a broker whose users are admin, for the test, and app.
func newRigWith(t *testing.T, server, account, permissions string) *rig {
	t.Parallel()
	text := fmt.Sprintf("%s\naccounts {A {jetstream {%s}, users: [{user: admin, password: p}, {user: app, password: p, permissions: {%s}}]}}", server, account, permissions)
	r := &rig{T: t, broker: natstest.Start(t, natstest.Config(t, text)), events: make(chan event)}
	_, r.js = natstest.Connect(t, r.broker.URL(), nats.UserInfo("admin", "p"))
	return r
}

func (r *rig) awaitWarning(text string) {
	r.Helper()
	natstest.Eventually(r, "a warning says "+text, func() bool {
		select {
		case e := <-r.events:
			if e.Command == "swept" && strings.Contains(text, "could not read") {
				r.Fatal("the sweep ended")
			}
		default:
		}
		return strings.Contains(fmt.Sprint(r.warnings.All()), text)
	})
}

func TestKeysThatLeaveWithoutAMarkerAreDeleted(t *testing.T) {
	for _, keys := range []string{"", "*"} {
		t.Run("purge of "+keys, func(t *testing.T) {
			r := newRig(t)
			kv := r.bucket(jetstream.KeyValueConfig{})
			r.put(kv, "a=1 b=2 c=3")
			r.watch(kvsource.Config{Bucket: "b", Keys: keys})
			r.expect("connected a=1 b=2 c=3 swept")
			stream, err := r.js.Stream(t.Context(), "KV_b")
			r.must(err)
			r.must(stream.Purge(t.Context(), jetstream.WithPurgeSubject("$KV.b.b")))
			r.expect("-b")
			r.put(kv, "a=4")
			r.expect("a=4")
			r.must(stream.Purge(t.Context()))
			r.expect("-a -c")
		})
	}
	t.Run("TTL", func(t *testing.T) {
		r := newRig(t)
		kv := r.bucket(jetstream.KeyValueConfig{})
		r.put(kv, "a=1")
		r.watch(kvsource.Config{Bucket: "b"})
		r.expect("connected a=1 swept")
		r.bucket(jetstream.KeyValueConfig{TTL: 100 * time.Millisecond})
		r.expect("-a")
	})
}

func TestASweepDoesNotEndWithoutAKeyThatTheBrokerCannotRead(t *testing.T) {
	r := newRig(t)
	kv := r.bucket(jetstream.KeyValueConfig{History: 2})
	r.put(kv, "a=1 b=damaged c=3 a=4")
	block := filepath.Join(r.broker.NATS.StoreDir(), "$G", "streams", "KV_b", "msgs", "1.blk")
	r.broker.Stop()
	data, err := os.ReadFile(block)
	r.must(err)
	r.must(os.WriteFile(block, []byte(strings.Replace(string(data), "damaged", "DAMAGED", 1)), 0o600))
	r.broker.Start()
	r.watch(kvsource.Config{Bucket: "b"})
	r.awaitWarning("has the key b, and could not read it")
}

func TestItWorksUnderABrokersLimitsWithTheLeastPermissions(t *testing.T) {
	r := newRigWith(t, "jetstream {limits {max_ack_pending: 5, max_request_batch: 3}}", "max_file: 10MB, max_bytes_required: true", `
		subscribe: ["_INBOX_app.>"]
		publish: ["$JS.API.INFO", "$JS.API.STREAM.CREATE.KV_b", "$JS.API.STREAM.INFO.KV_b",
			"$JS.API.CONSUMER.CREATE.KV_b.>", "$JS.API.CONSUMER.INFO.KV_b.*", "$JS.API.CONSUMER.MSG.NEXT.KV_b.*", "$JS.API.CONSUMER.DELETE.KV_b.*"]`)
	r.watch(kvsource.Config{Bucket: "b", Create: true}, asApp, kernel.Set("nats.inbox-prefix", "_INBOX_app"))
	r.expect("connected swept")
	kv, err := r.js.KeyValue(t.Context(), "b")
	r.must(err)
	const pairs = "a=1 b=2 c=3 d=4 e=5 f=6 g=7 h=8"
	r.put(kv, pairs)
	r.expect(pairs)
}

func TestItWatchesAMirrorThroughALeafNode(t *testing.T) {
	t.Parallel()
	hub, leaf := natstest.StartHubAndLeaf(t)
	r := &rig{T: t, broker: leaf, events: make(chan event)}
	_, r.js = natstest.Connect(t, hub.URL())
	kv := r.bucket(jetstream.KeyValueConfig{})
	_, err := r.js.CreateKeyValue(t.Context(), jetstream.KeyValueConfig{Bucket: "copy", Mirror: &jetstream.StreamSource{Name: "b"}})
	r.must(err)
	r.watch(kvsource.Config{Bucket: "copy"}, kernel.Set("nats.domain", "hub"))
	r.expect("connected swept")
	r.put(kv, "a=1")
	r.expect("a=1")
}

func TestWhatTheBrokerRefusesIsNamed(t *testing.T) {
	for says, c := range map[string]struct{ server, permissions string }{
		"publish to $JS.API.STREAM.INFO.KV_b":       {"", `publish: {deny: ["$JS.API.STREAM.INFO.>"]}`},
		"publish to $JS.API.CONSUMER.MSG.NEXT.KV_b": {"", `publish: {deny: ["$JS.API.CONSUMER.MSG.NEXT.>"]}`},
		"--nats.inbox-prefix":                       {"", `subscribe: ["other"]`},
		"max_subscriptions":                         {"max_subscriptions: 1", ""},
	} {
		t.Run(says, func(t *testing.T) {
			r := newRigWith(t, c.server, "", c.permissions)
			r.bucket(jetstream.KeyValueConfig{})
			r.watch(kvsource.Config{Bucket: "b"}, asApp)
			r.awaitWarning(says)
		})
	}
}
