package fleet_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/fleet"
	"github.com/keelson/keelson/modules/internal/natstest"
)

// leaseInTheBucket returns the duration that the broker has for the only replica.
func leaseInTheBucket(t *testing.T, url string) func() string {
	_, js := natstest.Connect(t, url)
	stream, err := js.Stream(t.Context(), "KV_keelson_leases")
	must(t, err)
	return func() string {
		msg, err := stream.GetLastMsgForSubject(t.Context(), "$KV.keelson_leases.*.replica.*")
		must(t, err)
		var heartbeat struct{ Duration time.Duration }
		must(t, json.Unmarshal(msg.Data, &heartbeat))
		return heartbeat.Duration.String()
	}
}

func TestAReloadChangesTheLeaseAndInterruptsNothing(t *testing.T) {
	t.Parallel()
	url, l := natstest.Start(t).URL(), newLedger(t)
	filter := natstest.NewFilter(t, url)
	a := startReplica(t, filter.URL, time.Hour, fleet.Singleton("poller", l.work("poller", "a", nil)))
	l.await("poller", "a")
	stored := leaseInTheBucket(t, url)
	for _, lease := range []time.Duration{longLease, 2 * time.Hour} {
		a.Set("fleet.lease", lease)
		a.WaitFor("the broker has the new lease", func() bool { return stored() == lease.String() })
	}
	_, starts := l.state()
	if starts != 1 {
		t.Errorf("the singleton has started %d times", starts)
	}

	// The others may time it by a shorter lease of which it never gets a confirmation.
	filter.Drop(func(f natstest.Frame) bool { return !f.ToServer })
	a.Set("fleet.lease", shortLease)
	l.await("poller", "")
	filter.Drop(nil)
}

func TestASlowChildKeepsItsKeyForAsLongAsTheLeaseHolds(t *testing.T) {
	t.Parallel()
	url, l := natstest.Start(t).URL(), newLedger(t)
	filter := natstest.NewFilter(t, url)
	finish := make(chan struct{})
	a, keys := startWithKeys(t, filter.URL, 2*shortLease, fleet.Spread("tenants", func(key string) lifecycle.Service {
		return l.work(key, "a", func(context.Context) {
			if key == "slow" {
				<-finish
			}
		})
	}))
	must(t, errors.Join(keys.Add(t.Context(), "slow"), keys.Add(t.Context(), "quick")))
	l.await("slow", "a")
	l.await("quick", "a")
	a.Controller.RequestStop(nil)
	startWithKeys(t, url, longLease, l.spread("b"))

	l.await("quick", "b") // it does not wait for the other shard
	awaitHeartbeats(t, filter, 5, nil)
	close(finish)
	l.await("slow", "b")
	must(t, a.Controller.Wait().Err())
}

func TestAChildThatIgnoresTheLossOfItsLeaseIsAbandonedWithinTheLease(t *testing.T) {
	t.Parallel()
	filter := natstest.NewFilter(t, natstest.Start(t).URL())
	deadlines, finish := make(chan time.Duration, 1), make(chan struct{})
	a, keys := startWithKeys(t, filter.URL, shortLease, fleet.Spread("tenants", func(string) lifecycle.Service {
		return lifecycle.Worker(func(ctx context.Context) error {
			<-ctx.Done()
			began := time.Now()
			<-lifecycle.StopContext(ctx).Done()
			select {
			case deadlines <- time.Since(began):
			default:
			}
			<-finish
			return nil
		})
	}))
	defer a.Stop() // which accepts the abandonment
	must(t, keys.Add(t.Context(), "stuck"))
	a.WaitState("tenants/stuck", lifecycle.Up)
	filter.Drop(isHeartbeat)
	had := <-deadlines
	if had > lifecycle.DefaultStopLimit/2 {
		t.Errorf("it was given %v to stop", had)
	}
	a.WaitFor("it is named", func() bool { return strings.Contains(fmt.Sprint(a.Controller.Probes().Results()), "stuck: abandoned") })
	must(t, keys.Remove(t.Context(), "stuck"))
	close(finish)
	filter.Drop(nil)
}

func TestHooksCanBeASingletonTask(t *testing.T) {
	t.Parallel()
	migrate := lifecycle.Hooks(func(context.Context) error { return nil }, nil)
	a := kerneltest.Start(t, replicaOptions(natstest.Start(t).URL(), longLease), fleet.Singleton("migrate", migrate, lifecycle.Task()))
	a.WaitState("migrate", lifecycle.Done)
}

func TestAStartWaitsWhileTheClusterCannotMakeAWatch(t *testing.T) {
	t.Parallel()
	filter := natstest.NewFilter(t, natstest.Start(t).URL())
	var refusals atomic.Int32
	filter.Rewrite(func(f natstest.Frame) string {
		if f.ToServer || !strings.Contains(f.Payload, "consumer_create_response") || refusals.Add(1) > 12 {
			return f.Payload
		}
		return fmt.Sprintf("%-*s", len(f.Payload), `{"error":{"code":503,"err_code":10008,"description":"temporarily unavailable"}}`)
	})
	startReplica(t, filter.URL, longLease)
	if refusals.Load() <= 12 {
		t.Errorf("only %d watches were refused", refusals.Load())
	}
}
