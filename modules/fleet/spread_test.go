package fleet_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/fleet"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/probes"
)

func startWithKeys(t *testing.T, url string, lease time.Duration, opts ...fx.Option) (*kerneltest.App, *fleet.Keys) {
	t.Helper()
	var keys *fleet.Keys
	app := startReplica(t, url, lease, fleet.KeySet("tenants"), fx.Options(opts...), fx.Populate(fx.Annotate(&keys, fx.ParamTags(`name:"tenants"`))))
	return app, keys
}

func (l *ledger) spread(replica string) fx.Option {
	return fleet.Spread("tenants", func(key string) lifecycle.Service { return l.work(key, replica, nil) })
}

func addKeys(t *testing.T, keys *fleet.Keys, n int) {
	t.Helper()
	for i := range n {
		must(t, keys.Add(t.Context(), fmt.Sprint("t", i)))
	}
}

// awaitSpread returns how many of the total keys each replica runs, once that has settled.
func (l *ledger) awaitSpread(total int, apps map[string]*kerneltest.App) (running map[string]int) {
	l.t.Helper()
	var last string
	natstest.Eventually(l.t, "the keys are spread", func() bool {
		time.Sleep(200 * time.Millisecond)
		var starts, sum int
		running, starts = l.state()
		for name, app := range apps {
			if running[name] == 0 || !strings.Contains(row(app, "tenants"), fmt.Sprintf("here: %d keys", running[name])) {
				return false
			}
			sum += running[name]
		}
		before := last
		last = fmt.Sprint(running, starts)
		return sum == total && last == before
	})
	return running
}

func TestTheRowOfAKeySetSaysWhetherItIsFollowed(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	app, _ := startWithKeys(t, broker.URL(), longLease)
	says := func(state string) func() bool {
		return func() bool { return strings.HasPrefix(row(app, "tenants"), state+";") }
	}
	app.WaitFor("the set is followed", says("followed"))
	broker.Stop()
	app.WaitFor("the set is cut off", says("cut off"))
	broker.Start()
	app.WaitFor("the set is followed again", says("followed"))
	must(t, app.Controller.Stop(t.Context()))
	if !says("not followed")() {
		t.Errorf("after the stop the row is %q", row(app, "tenants"))
	}
}

func TestEveryReplicaFollowsAKeySet(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	_, a := startWithKeys(t, broker.URL(), longLease)
	_, b := startWithKeys(t, broker.URL(), longLease)
	var synced atomic.Value
	ctx, cancel := context.WithCancel(t.Context())
	followed := lifecycle.Go(func() error {
		return b.Follow(ctx, func(_ context.Context, keys []string) error {
			slices.Sort(keys)
			synced.Store(strings.Join(keys, "|"))
			return nil
		})
	})

	for _, key := range []string{"acme", "a.b", "*", "> \r\n", "=41", "é%"} {
		must(t, a.Add(t.Context(), key))
		if has, err := b.Has(t.Context(), key); !has || err != nil {
			t.Errorf("after Add(%q), the other replica says %v, %v", key, has, err)
		}
	}
	must(t, a.Remove(t.Context(), "acme"))
	if has, err := b.Has(t.Context(), "acme"); has || err != nil {
		t.Errorf("after Remove, the other replica says %v, %v", has, err)
	}
	for _, key := range []string{"", strings.Repeat("é", 129)} {
		if err := a.Add(t.Context(), key); !errors.Is(err, fleet.ErrInvalidKey) {
			t.Errorf("Add of %d bytes: %v", len(key), err)
		}
	}

	broker.Restart()
	natstest.Eventually(t, "a key can be added again", func() bool { return a.Add(t.Context(), "late") == nil })
	const want = "*|=41|> \r\n|a.b|late|é%"
	natstest.Eventually(t, "the follower has all keys", func() bool { return synced.Load() == want })
	if _, late := startWithKeys(t, broker.URL(), longLease); strings.Join(late.List(), "|") != want {
		t.Errorf("a new replica starts with %q", late.List())
	}
	cancel()
	must(t, <-followed)
}

func TestAKeySetNoticesWhatItsWatchDoesNotShow(t *testing.T) {
	t.Parallel()
	url := natstest.Start(t).URL()
	filter := natstest.NewFilter(t, url)
	_, a := startWithKeys(t, url, longLease)
	_, b := startWithKeys(t, filter.URL, longLease)
	var lost atomic.Bool
	filter.Drop(func(f natstest.Frame) bool {
		return strings.HasPrefix(f.Subject, "$KV.keelson_keys") && !lost.Swap(true)
	})
	addKeys(t, a, 1)
	natstest.Eventually(t, "the lost change arrives", func() bool { return len(b.List()) == 1 })

	_, js := natstest.Connect(t, url)
	stream, err := js.Stream(t.Context(), "KV_keelson_keys")
	must(t, err)
	must(t, stream.Purge(t.Context()))
	natstest.Eventually(t, "the purge arrives", func() bool { return len(b.List()) == 0 })
}

func TestAJoiningReplicaTakesOnlyItsShareOfTheKeys(t *testing.T) {
	t.Parallel()
	const total = 1000
	url, l, apps := natstest.Start(t).URL(), newLedger(t), map[string]*kerneltest.App{}
	var keys *fleet.Keys
	for _, name := range []string{"a", "b", "c"} {
		apps[name], keys = startWithKeys(t, url, longLease, l.spread(name))
	}
	startWithKeys(t, url, longLease) // an older version, which spreads nothing
	addKeys(t, keys, total)
	l.awaitSpread(total, apps)
	_, before := l.state()

	apps["d"], _ = startWithKeys(t, url, longLease, l.spread("d"))
	running := l.awaitSpread(total, apps)
	if _, after := l.state(); after-before != running["d"] || running["d"] < total/10 || running["d"] > total*4/10 {
		t.Errorf("%d keys moved, and the replicas run %v", after-before, running)
	}

	apps["a"].Stop()
	delete(apps, "a")
	must(t, keys.Remove(t.Context(), "t7"))
	l.awaitSpread(total-1, apps)
	l.await("t7", "")
}

func TestTheKeysOfAReplicaThatIsCutOffMoveAndComeBack(t *testing.T) {
	t.Parallel()
	url, l := natstest.Start(t).URL(), newLedger(t)
	filter := natstest.NewFilter(t, url)
	a, keys := startWithKeys(t, filter.URL, 2*shortLease, l.spread("a"))
	b, _ := startWithKeys(t, url, longLease, l.spread("b"))
	addKeys(t, keys, 100)
	l.awaitSpread(100, map[string]*kerneltest.App{"a": a, "b": b})
	filter.Drop(isHeartbeat)
	l.awaitSpread(100, map[string]*kerneltest.App{"b": b})
	filter.Drop(nil)
	l.awaitSpread(100, map[string]*kerneltest.App{"a": a, "b": b})
}

func TestATroubledChildOnlyDegrades(t *testing.T) {
	t.Parallel()
	release := make(chan struct{})
	a, keys := startWithKeys(t, natstest.Start(t).URL(), longLease, fleet.Spread("tenants", func(key string) lifecycle.Service {
		if key == "broken" {
			panic("no schema")
		}
		return lifecycle.Worker(func(context.Context) error { <-release; return nil })
	}, lifecycle.NoRestart(), lifecycle.StopTimeout(100*time.Millisecond)))
	defer a.Stop()
	defer close(release)
	must(t, errors.Join(keys.Add(t.Context(), "broken"), keys.Add(t.Context(), "slow")))
	a.WaitState("tenants/slow", lifecycle.Up)
	must(t, keys.Remove(t.Context(), "slow"))
	a.WaitFor("both degrade", func() bool {
		report := a.Controller.Probes().Report(probes.Readiness)
		text := fmt.Sprint(report.Problems)
		return report.Status == probes.Degraded && strings.Contains(text, "no schema") && strings.Contains(text, "slow")
	})
}

func TestNothingIsWrittenButHeartbeatsWhileNothingChanges(t *testing.T) {
	t.Parallel()
	filter, l := natstest.NewFilter(t, natstest.Start(t).URL()), newLedger(t)
	a, keys := startWithKeys(t, filter.URL, 2*shortLease, l.spread("a"))
	addKeys(t, keys, 1000)
	l.awaitSpread(1000, map[string]*kerneltest.App{"a": a})
	awaitRow(a, "tenants", "256 of 256 shards")
	var writes, messages atomic.Int32
	awaitHeartbeats(t, filter, 4, func(f natstest.Frame) bool {
		messages.Add(1)
		if f.ToServer && strings.HasPrefix(f.Subject, "$KV.") && !isHeartbeat(f) {
			writes.Add(1)
		}
		return false
	})
	if writes.Load() != 0 || messages.Load() > 100 {
		t.Errorf("four heartbeats came with %d other writes, and %d messages in all", writes.Load(), messages.Load())
	}
}

func TestAFleetWorksOnACluster(t *testing.T) {
	t.Parallel()
	cluster, l := natstest.StartCluster(t, 3), newLedger(t)
	replicated := kernel.Set("nats.replicas", 3)
	a, keys := startWithKeys(t, cluster.URL(), 7*time.Second, replicated, l.spread("a"))
	b, _ := startWithKeys(t, cluster.URL(), 7*time.Second, replicated, l.spread("b"))
	addKeys(t, keys, 50)
	cluster[0].Stop()
	natstest.Eventually(t, "a key can be added again", func() bool { return keys.Add(t.Context(), "late") == nil })
	l.awaitSpread(51, map[string]*kerneltest.App{"a": a, "b": b})
}

func TestARefusalByTheBrokerFailsTheStartByName(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t, func(o *server.Options) {
		o.NoAuthUser = "app"
		o.Users = []*server.User{{Username: "app", Permissions: &server.Permissions{Publish: &server.SubjectPermission{Deny: []string{"$JS.API.STREAM.CREATE.>"}}}}}
	})
	app := kerneltest.New(t, replicaOptions(broker.URL(), longLease))
	if err := app.Start(); err == nil || !strings.Contains(err.Error(), "no permission to publish to $JS.API.STREAM.CREATE.") {
		t.Errorf("the start gave %v", err)
	}
}
