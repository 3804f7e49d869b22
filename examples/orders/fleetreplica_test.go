package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/cron"
	"github.com/keelson/keelson/modules/fleet"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/ops"
)

const (
	soakKeys   = 48
	soakPeriod = 500 * time.Millisecond
)

// step is one thing that a replica did, as it writes it to standard output. All the
// processes are on one machine, so their times can be compared.
type step struct {
	Kind   stepKind
	Name   string // the singleton, the spread key, the slot, the job, or the message's subject
	Number uint64 // the token, the number of a run in its process, or the message's place in its stream
	PID    int
	At     time.Time
}

type stepKind string

const (
	tenureBegan    stepKind = "tenure began"
	tenureEnded    stepKind = "tenure ended"
	slotDelivered  stepKind = "slot delivered"
	slotRan        stepKind = "slot ran"
	runBegan       stepKind = "run began"
	runEnded       stepKind = "run ended"
	messageBegan   stepKind = "message began"
	messageHandled stepKind = "message handled"
)

func report(kind stepKind, name string, number uint64) {
	_ = json.NewEncoder(os.Stdout).Encode(step{kind, name, number, os.Getpid(), time.Now()}) // the checker misses what is lost
}

// runReplica is a program with a singleton, spread keys, two jobs and an ordered subscription.
func runReplica() {
	kernel.Main("replica", ops.Module, natsclient.Module, natsbus.Module, fleet.Module, cron.Module,
		fleet.Singleton("leader", holder("leader")),
		fleet.KeySet("keys"),
		fleet.Spread("keys", holder),
		kernel.Service("seed", fx.Annotate(seedKeys, fx.ParamTags(`name:"keys"`))),
		cron.Job("tick", "@every "+soakPeriod.String(), runSlot, cron.Missed(cron.RunEach), cron.Overlap(cron.QueueOverlap)),
		cron.Job("long", "@every "+soakPeriod.String(), runLong),
		bus.Use(reportSlots),
		bus.Stream(bus.StreamConfig{Name: "EVENTS", Subjects: []string{"events.*"}}),
		bus.Subscription("events", "events.*", handleEvent, bus.Durable(), bus.AckWait(3*time.Second),
			bus.Retry(-1, 50*time.Millisecond, 200*time.Millisecond), bus.OrderBy(func(m bus.Message) string { return m.Subject })),
	)
}

// holder takes a moment to stop, so that a lease that is released too early shows.
func holder(name string) lifecycle.Service {
	return lifecycle.Worker(func(ctx context.Context) error {
		report(tenureBegan, name, fleet.Token(ctx))
		<-ctx.Done()
		time.Sleep(100 * time.Millisecond)
		report(tenureEnded, name, fleet.Token(ctx))
		return nil
	})
}

// seedKeys adds the keys in the background, since a replica may start during an outage.
func seedKeys(keys *fleet.Keys) lifecycle.Service {
	return lifecycle.Worker(func(ctx context.Context) error {
		for ctx.Err() == nil && len(keys.List()) < soakKeys {
			for i := range soakKeys {
				_ = keys.Add(ctx, fmt.Sprint("key", i)) // the next round tries again
			}
			time.Sleep(100 * time.Millisecond)
		}
		<-ctx.Done()
		return nil
	})
}

func slotName(slot time.Time) string { return slot.UTC().Format(time.RFC3339Nano) }

func runSlot(_ context.Context, slot time.Time) error {
	report(slotRan, slotName(slot), 0)
	return nil
}

var longRuns atomic.Uint64

// runLong outlasts its period and most faults, and like a holder takes a moment to stop.
func runLong(ctx context.Context, _ time.Time) error {
	number := longRuns.Add(1)
	report(runBegan, "long", number)
	defer report(runEnded, "long", number)
	select {
	case <-time.After(rand.N(10 * time.Second)):
		return nil
	case <-ctx.Done():
		time.Sleep(100 * time.Millisecond)
		return ctx.Err()
	}
}

// reportSlots tells a slot that was enqueued twice from one that was only delivered twice.
func reportSlots(next bus.Handler) bus.Handler {
	return bus.HandlerFunc(func(ctx context.Context, m bus.Message) error {
		var claim struct{ Slot time.Time }
		if strings.HasSuffix(m.Subject, ".tick.claims") && json.Unmarshal(m.Data, &claim) == nil && !claim.Slot.IsZero() {
			report(slotDelivered, slotName(claim.Slot), m.Sequence)
		}
		return next.Handle(ctx, m)
	})
}

func handleEvent(_ context.Context, m bus.Message) error {
	report(messageBegan, m.Subject, m.Sequence)
	time.Sleep(rand.N(5 * time.Millisecond))
	if rand.N(20) == 0 {
		return errors.New("a failure that passes")
	}
	report(messageHandled, m.Subject, m.Sequence)
	return nil
}
