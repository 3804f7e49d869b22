package fleet_test

import (
	"context"
	"errors"
	"fmt"
	"os"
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
	"github.com/keelson/keelson/modules/fleet/lease"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
	"github.com/keelson/keelson/probes"
)

func (l *ledger) poller(replica string, opts ...lifecycle.Option) fx.Option {
	return fleet.Singleton("poller", l.work("poller", replica, nil), opts...)
}

// The replicas of these tests all have one host name and one process id.
func TestAStandbyIsReadyAndTakesOverAfterACleanStop(t *testing.T) {
	t.Parallel()
	url, l := natstest.Start(t).URL(), newLedger(t)
	a := startReplica(t, url, longLease, l.poller("a"))
	first := l.await("poller", "a")
	neverPasses := probes.Check{Run: func(context.Context) error { return errors.New("checked on a standby") }}
	b := startReplica(t, url, longLease, l.poller("b", lifecycle.Checks(neverPasses)))
	b.WaitReady()
	awaitRow(a, "poller", "leading; this replica")
	awaitRow(b, "poller", fmt.Sprintf(", pid %d; token %d", os.Getpid(), first))
	awaitRow(b, "poller", "standby")

	a.Stop()
	if second := l.await("poller", "b"); second <= first {
		t.Errorf("the token went from %d to %d", first, second)
	}
}

func TestAHolderThatStopsSlowlyKeepsItsLease(t *testing.T) {
	t.Parallel()
	url, l := natstest.Start(t).URL(), newLedger(t)
	filter, stopping, finish := natstest.NewFilter(t, url), make(chan struct{}), make(chan struct{})
	a := startReplica(t, filter.URL, shortLease, fleet.Singleton("poller", l.work("poller", "a", func(context.Context) {
		close(stopping)
		<-finish
	})))
	l.await("poller", "a")
	startReplica(t, url, shortLease, l.poller("b"))

	a.Controller.RequestStop(errors.New("a rollout"))
	<-stopping
	awaitHeartbeats(t, filter, 10, nil)
	l.await("poller", "a")
	close(finish)
	l.await("poller", "b")
}

func TestUnansweredHeartbeatsEndTheTenureAndNotTheProgram(t *testing.T) {
	t.Parallel()
	url, l := natstest.Start(t).URL(), newLedger(t)
	filter, causes := natstest.NewFilter(t, url), make(chan error, 2)
	a := startReplica(t, filter.URL, shortLease, fleet.Singleton("poller", l.work("poller", "a", func(ctx context.Context) { causes <- context.Cause(ctx) })))
	l.await("poller", "a")
	b := startReplica(t, url, shortLease, l.poller("b"))

	filter.Drop(isHeartbeat)
	l.await("poller", "b")
	if cause := <-causes; !errors.Is(cause, lease.ErrLost) {
		t.Errorf("the tenure ended with %v", cause)
	}
	a.WaitFor("it is degraded", func() bool { return a.Controller.Probes().Report(probes.Readiness).Status == probes.Degraded })

	filter.Drop(nil)
	awaitRow(a, "shop", "joined")
	b.Stop()
	l.await("poller", "a")
}

func TestAHeartbeatWhoseAnswerIsLostStillCounts(t *testing.T) {
	t.Parallel()
	url, l := natstest.Start(t).URL(), newLedger(t)
	filter := natstest.NewFilter(t, url)
	startReplica(t, filter.URL, 2*shortLease, l.poller("a"))
	l.await("poller", "a")

	var lost atomic.Bool
	awaitHeartbeats(t, filter, 9, func(f natstest.Frame) bool {
		return !f.ToServer && strings.HasPrefix(f.Payload, `{"stream":"KV_keelson_leases"`) && !lost.Swap(true)
	})
	if _, starts := l.state(); starts != 1 || !lost.Load() {
		t.Errorf("it started %d times; an answer was lost: %v", starts, lost.Load())
	}
	l.await("poller", "a")
}

func TestAHolderThatKeepsFailingLetsAnotherReplicaTry(t *testing.T) {
	t.Parallel()
	url, l := natstest.Start(t).URL(), newLedger(t)
	crash := make(chan struct{})
	a := startReplica(t, url, longLease, fleet.Singleton("poller", lifecycle.Worker(func(ctx context.Context) error {
		defer l.begin(ctx, "poller", "a")()
		<-crash
		panic("bad build")
	})))
	l.await("poller", "a")
	startReplica(t, url, longLease, l.poller("b"))
	close(crash)
	l.await("poller", "b")
	a.WaitReady()
}

func TestLosingTheLeaseSpendsNoRestart(t *testing.T) {
	t.Parallel()
	url, l := natstest.Start(t).URL(), newLedger(t)
	a := startReplica(t, url, longLease, l.poller("a", lifecycle.Restart(lifecycle.Policy{Initial: time.Hour, Max: time.Hour, Limit: 1})))
	_, js := natstest.Connect(t, url)
	leases, err := js.KeyValue(t.Context(), "keelson_leases")
	must(t, err)
	for i := range 100 {
		natstest.Eventually(t, "it leads again", func() bool { running, starts := l.state(); return starts == i+1 && running["a"] == 1 })
		must(t, leases.Delete(t.Context(), "fleet=2Fshop.lease.singleton=2Fpoller"))
		if report := a.Controller.Probes().Report(probes.Readiness); !report.Passes() {
			t.Fatalf("it is unready: %v", report)
		}
	}
}

func TestTokensGrowThroughADeletedBucket(t *testing.T) {
	t.Parallel()
	url, l := natstest.Start(t).URL(), newLedger(t)
	startReplica(t, url, shortLease, l.poller("a"))
	first := l.await("poller", "a")
	startReplica(t, url, shortLease, l.poller("b"))
	_, js := natstest.Connect(t, url)
	must(t, js.DeleteKeyValue(t.Context(), "keelson_leases"))
	natstest.Eventually(t, "there is a second tenure", func() bool { _, starts := l.state(); return starts > 1 })
	l.mu.Lock()
	defer l.mu.Unlock()
	if second := l.tokens["poller"]; second <= first {
		t.Errorf("the token went from %d to %d", first, second)
	}
}

// The holder hears nothing of the deletion, and the new replica has never seen the holder.
func TestAReplicaThatStartsAsTheBucketIsDeletedWaitsOutTheOldLeases(t *testing.T) {
	t.Parallel()
	url, l := natstest.Start(t).URL(), newLedger(t)
	filter := natstest.NewFilter(t, url)
	startReplica(t, filter.URL, 2*shortLease, l.poller("a"))
	l.await("poller", "a")
	filter.Drop(func(natstest.Frame) bool { return true })
	defer filter.Drop(nil)
	_, js := natstest.Connect(t, url)
	must(t, js.DeleteKeyValue(t.Context(), "keelson_leases"))
	startReplica(t, url, 2*shortLease, l.poller("b"))
	l.await("poller", "b")
}

// A wait for old leases would outlast the test's patience.
func TestAFirstStartWaitsForNoLease(t *testing.T) {
	t.Parallel()
	for _, maxStreams := range []int{-1, 1} {
		broker, l := natstest.Start(t), newLedger(t)
		limits := server.JetStreamAccountLimits{MaxMemory: -1, MaxStore: -1, MaxStreams: maxStreams, MaxConsumers: -1}
		must(t, broker.NATS.GlobalAccount().UpdateJetStreamLimits(map[string]server.JetStreamAccountLimits{"": limits}))
		startReplica(t, broker.URL(), time.Hour, l.poller("a"))
		l.await("poller", "a")
	}
}

func TestAMisledStandbyTakesOverAndNeverSteals(t *testing.T) {
	t.Parallel()
	for name, mislead := range map[string]func(*natstest.Filter){
		"its watch is silent": func(link *natstest.Filter) {
			link.Drop(func(f natstest.Frame) bool { return !f.ToServer && strings.HasPrefix(f.Subject, "$KV.") })
		},
		"the broker's clock is decades behind": func(link *natstest.Filter) {
			link.Rewrite(func(f natstest.Frame) string {
				return strings.ReplaceAll(f.Payload, fmt.Sprintf(`":"%d-`, time.Now().UTC().Year()), `":"2001-`)
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url, l := natstest.Start(t).URL(), newLedger(t)
			holderLink, standbyLink := natstest.NewFilter(t, url), natstest.NewFilter(t, url)
			startReplica(t, holderLink.URL, shortLease, l.poller("a"))
			l.await("poller", "a")
			startReplica(t, standbyLink.URL, shortLease, l.poller("b"))

			mislead(standbyLink)
			awaitHeartbeats(t, holderLink, 15, nil)
			l.await("poller", "a")
			holderLink.Drop(isHeartbeat)
			l.await("poller", "b")
		})
	}
}

func TestAnOutageOfTheBrokerOnlyInterruptsTheSingleton(t *testing.T) {
	t.Parallel()
	server, l := natstest.Start(t), newLedger(t)
	a := startReplica(t, server.URL(), shortLease, l.poller("a"))
	l.await("poller", "a")
	server.Stop()
	l.await("poller", "")
	awaitRow(a, "poller", "no leader")
	server.Start()
	l.await("poller", "a")
	a.WaitReady()
}

func TestTheStatusSaysWhenTheFleetIsOneProcess(t *testing.T) {
	t.Parallel()
	l := newLedger(t)
	a := kerneltest.Start(t, natsserver.Module, natsclient.Module, fleet.Module, kernel.Set("fleet.name", "shop"), l.poller("a"))
	l.await("poller", "a")
	awaitRow(a, "shop", "the fleet is this process")
}

func TestFleetsOfOtherNamesDoNotCompete(t *testing.T) {
	t.Parallel()
	url, l := natstest.Start(t).URL(), newLedger(t)
	startReplica(t, url, longLease, l.poller("a"))
	startReplica(t, url, longLease, kernel.Set("fleet.name", "shop.eu *"), fleet.Singleton("poller", l.work("other", "b", nil)))
	l.await("poller", "a")
	l.await("other", "b")
}
