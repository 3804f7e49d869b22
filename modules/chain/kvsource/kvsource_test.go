package kvsource_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/chain/internal/freezetest"
	"github.com/keelson/keelson/modules/chain/kvsource"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/probes"
)

type event = chain.Event[kvsource.Entry]

// rig is a broker and a chain that hands each event to the test, and waits for it.
type rig struct {
	*testing.T
	broker     *natstest.Server
	js         jetstream.JetStream
	controller *lifecycle.Controller
	events     chan event
	warnings   *observer.ObservedLogs
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	r := &rig{T: t, broker: natstest.Start(t), events: make(chan event)}
	_, r.js = natstest.Connect(t, r.broker.URL())
	return r
}

func (r *rig) watch(config kvsource.Config, options ...fx.Option) {
	report := chain.Plugin[kvsource.Entry]{Name: "report", Handle: func(e event, link *chain.Link[kvsource.Entry]) {
		if e.Payload.Key == "doubt" && e.Warm {
			link.Raise(chain.Cold)
		}
		select {
		case r.events <- e:
		case <-r.Context().Done():
		}
		link.Next(e)
	}}
	source := func(c *natsclient.Client) (*kvsource.Source, error) { return kvsource.New(c, config) }
	core, warnings := observer.New(zap.WarnLevel)
	r.warnings = warnings
	app := fxtest.New(r, kernel.Module, fx.NopLogger, fx.Supply(zap.New(core)), fx.Populate(&r.controller),
		natsclient.Module, kernel.Default("nats.url", r.broker.URL()), fx.Options(options...), chain.Module[kvsource.Entry](source, report))
	r.Cleanup(app.RequireStart().RequireStop)
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) bucket(config jetstream.KeyValueConfig) jetstream.KeyValue {
	r.Helper()
	config.Bucket = "b"
	kv, err := r.js.CreateOrUpdateKeyValue(r.Context(), config)
	r.must(err)
	return kv
}

func (r *rig) put(kv jetstream.KeyValue, pairs string) {
	r.Helper()
	for pair := range strings.FieldsSeq(pairs) {
		key, value, _ := strings.Cut(pair, "=")
		_, err := kv.PutString(r.Context(), key, value)
		r.must(err)
	}
}

func (r *rig) next() event {
	r.Helper()
	select {
	case e := <-r.events:
		return e
	case <-time.After(time.Minute):
		r.Fatal("no event came")
		return event{}
	}
}

// expect takes commands, key=value and -key.
func (r *rig) expect(words string) {
	r.Helper()
	for want := range strings.FieldsSeq(words) {
		e := r.next()
		got := string(e.Command)
		if e.Payload.Deleted {
			got = "-" + e.Payload.Key
		} else if got == "" {
			got = fmt.Sprintf("%s=%s", e.Payload.Key, e.Payload.Value)
		}
		if got != want {
			r.Fatalf("got %s (%v), want %s of %q", got, e.Cause, want, words)
		}
	}
}

func TestASweepOfTheLatestEntriesIsFollowedByTheChanges(t *testing.T) {
	r := newRig(t)
	kv := r.bucket(jetstream.KeyValueConfig{History: 5})
	r.put(kv, "in.a=1 in.b.c=1 out=1 in.a=2")
	r.watch(kvsource.Config{Bucket: "b", Keys: "in.>"})
	r.expect("connected in.b.c=1 in.a=2 swept")
	r.put(kv, "out=2 in.empty=")
	r.must(kv.Delete(t.Context(), "in.a"))
	r.must(kv.Purge(t.Context(), "in.b.c"))
	r.expect("in.empty= -in.a -in.b.c")
}

func TestALostBrokerOrClientDisconnectsAndTheNextConnectionSweeps(t *testing.T) {
	r := newRig(t)
	r.put(r.bucket(jetstream.KeyValueConfig{}), "a=1")
	r.watch(kvsource.Config{Bucket: "b"})
	r.expect("connected a=1 swept")
	r.broker.Stop()
	r.expect("disconnected")
	r.broker.Start()
	r.expect("connected a=1 swept")
	restarted := lifecycle.Go(func() error { return r.controller.Restart(context.Background(), "nats") })
	r.expect("disconnected connected a=1 swept")
	r.must(<-restarted)
}

func TestADeletedBucketIsNoticedAndMadeAgain(t *testing.T) {
	r := newRig(t)
	r.watch(kvsource.Config{Bucket: "b", Create: true})
	r.expect("connected swept")
	kv, err := r.js.KeyValue(t.Context(), "b")
	r.must(err)
	r.put(kv, "a=1 a=2")
	for string(r.next().Payload.Value) != "2" {
		t.Log("the first value came before it was overwritten")
	}
	r.must(r.js.DeleteKeyValue(t.Context(), "b"))
	r.expect("disconnected connected swept")
	r.put(kv, "b=1") // at a revision that the old bucket had passed
	r.expect("b=1")
}

func TestAMissingBucketIsWaitedForByName(t *testing.T) {
	r := newRig(t)
	r.watch(kvsource.Config{Bucket: "b"})
	natstest.Eventually(t, "readiness names the bucket", func() bool {
		return strings.Contains(fmt.Sprint(r.controller.Probes().Report(probes.Readiness)), "bucket b: nats: bucket not found")
	})
	r.bucket(jetstream.KeyValueConfig{})
	r.expect("connected swept")
}

func TestAPluginThatTurnsTheChainColdGetsAnotherSweep(t *testing.T) {
	r := newRig(t)
	kv := r.bucket(jetstream.KeyValueConfig{})
	r.put(kv, "a=1")
	r.watch(kvsource.Config{Bucket: "b"})
	r.expect("connected a=1 swept")
	r.put(kv, "doubt=1")
	r.expect("doubt=1 cold cold a=1 doubt=1 swept")
	stream, err := r.js.Stream(t.Context(), "KV_b")
	r.must(err)
	if n := stream.CachedInfo().State.Consumers; n != 1 {
		t.Errorf("the bucket has %d consumers", n)
	}
}

func TestASweepIsWholeThoughKeysAreOverwrittenDuringIt(t *testing.T) {
	const keys = 600
	r := newRig(t)
	kv := r.bucket(jetstream.KeyValueConfig{})
	for i := range keys {
		r.put(kv, fmt.Sprintf("k%d=old", i))
	}
	r.watch(kvsource.Config{Bucket: "b"})
	r.expect("connected k0=old")
	r.put(kv, "k0=new k1=new k599=new")
	seen := map[string]bool{"k0": true}
	for e := r.next(); e.Command == ""; e = r.next() {
		seen[e.Payload.Key] = true
	}
	if len(seen) != keys {
		t.Errorf("the sweep ended with %d of %d keys", len(seen), keys)
	}
}

func TestASlowChainMakesTheClientDropNothing(t *testing.T) {
	const keys = 3000
	r := newRig(t)
	r.bucket(jetstream.KeyValueConfig{Storage: jetstream.MemoryStorage})
	for i := range keys {
		_, err := r.js.PublishAsync(fmt.Sprint("$KV.b.", i), nil)
		r.must(err)
	}
	<-r.js.PublishAsyncComplete()
	r.watch(kvsource.Config{Bucket: "b"})
	r.expect("connected")
	for i := range keys {
		r.expect(fmt.Sprint(i, "="))
		if i%64 == 0 {
			time.Sleep(10 * time.Millisecond) // lets the broker fill whatever it was asked to
		}
	}
	r.expect("swept")
	if r.warnings.Len() > 0 {
		t.Errorf("logged %v", r.warnings.All()[0])
	}
}

func TestLargeValuesAreSweptOnOneConnection(t *testing.T) {
	r := newRig(t)
	kv, value := r.bucket(jetstream.KeyValueConfig{Storage: jetstream.MemoryStorage}), make([]byte, 1_000_000)
	for i := range 80 {
		_, err := kv.Put(t.Context(), fmt.Sprint(i), value)
		r.must(err)
	}
	r.watch(kvsource.Config{Bucket: "b"})
	r.expect("connected")
	for i := range 80 {
		if e := r.next(); len(e.Payload.Value) != len(value) {
			t.Fatalf("entry %d is %v %v %v", i, e.Command, e.Payload, e.Cause)
		}
	}
	r.expect("swept")
}

func TestAnEntryThatExpiresWithAMarkerIsDeleted(t *testing.T) {
	r := newRig(t)
	kv := r.bucket(jetstream.KeyValueConfig{LimitMarkerTTL: time.Minute})
	r.watch(kvsource.Config{Bucket: "b"})
	r.expect("connected swept")
	_, err := kv.Create(t.Context(), "a", []byte("1"), jetstream.KeyTTL(2*time.Second))
	r.must(err)
	r.expect("a=1 -a")
}

func TestAChainOnABucketIsRestartable(t *testing.T) {
	source := func(c *natsclient.Client) (*kvsource.Source, error) {
		return kvsource.New(c, kvsource.Config{Bucket: "b", Create: true})
	}
	app := kerneltest.Start(t, natsclient.Module, kernel.Set("nats.url", natstest.Start(t).URL()), chain.Module[kvsource.Entry](source))
	app.Restartable("chain", kerneltest.Exercise(func(context.Context) error {
		app.WaitReady()
		return nil
	}))
}

func TestBadNamesAreRefusedAtOnce(t *testing.T) {
	for _, config := range []kvsource.Config{{}, {Bucket: "a.b"}, {Bucket: "b", Keys: "a b"}, {Bucket: "b", Keys: ">.a"}, {Bucket: "b", Keys: "a..b"}} {
		if _, err := kvsource.New(nil, config); err == nil {
			t.Errorf("%+v was accepted", config)
		}
	}
}

func TestAQuietBrokerFailsLivenessAndAFrozenOneDoesNot(t *testing.T) {
	r := newRig(t)
	kv, proxy := r.bucket(jetstream.KeyValueConfig{}), freezetest.New(t, r.broker.URL())
	r.watch(kvsource.Config{Bucket: "b"}, kernel.Set("chain.silence", "1s"), kernel.Set("nats.url", proxy.URL))
	r.expect("connected swept")
	proxy.CheckLiveness(r.controller.Probes(), func() {
		r.put(kv, "a=1")
		r.expect("a=1")
	})
}
