package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// TestSoakOfTheFleet runs three replicas on three brokers. It kills, stops and pauses both, and
// cuts the links between them. It then checks everything that the replicas say they did.
func TestSoakOfTheFleet(t *testing.T) {
	seed, length := soakSettings(t)
	brokers, url := startBrokers(t)
	var brokerFaults, replicaFaults []fault
	for i, p := range brokers {
		brokerFaults = append(brokerFaults, signalFaults(p, i)...)
	}
	h := &history{}
	var replicas []*process
	for i := range 3 {
		network := newNetwork(t, url)
		// Most faults outlast these leases.
		p := newProcess(t, "replica", "--nats.url", network.url, "--nats.replicas", "3", "--fleet.lease", "3s", "--cron.lease", "3s")
		replicas = append(replicas, p)
		for _, f := range append(signalFaults(p, i), network.fault(i), network.outage(i)) {
			replicaFaults = append(replicaFaults, h.recording(p, f))
		}
	}
	startAll(replicas)

	stopPublishing := publishEvents(t, url)
	rounds := [][][]fault{{replicaFaults}, {replicaFaults}, {brokerFaults}, {replicaFaults, brokerFaults}}
	faults := injectFaults(t, rand.New(rand.NewPCG(seed, 0)), length, rounds)
	calm := time.Now()
	published := stopPublishing()
	for _, p := range slices.Concat(brokers, replicas) {
		p.awaitReady()
	}
	for h.read(replicas); h.unfinished(published, calm) != nil; h.read(replicas) {
		if time.Since(calm) > 2*time.Minute {
			t.Fatalf("two minutes after the last fault: %v", h.unfinished(published, calm))
		}
		time.Sleep(250 * time.Millisecond)
	}
	recovery := time.Since(calm)
	for i, p := range replicas {
		code := p.end(syscall.SIGTERM)
		if code != 0 {
			t.Errorf("replica %d: exit code %d", i, code)
		}
	}

	h.read(replicas)
	for _, problem := range h.check() {
		t.Error(problem)
	}
	t.Logf("seed %d, %v of faults: %v\ntenures %d, runs of slots %d, long runs %d, messages %d, calls of their handler %d; all caught up %v after the last fault",
		seed, length, faults, len(h.of(tenureBegan)), len(h.of(slotRan)), len(h.of(runBegan)), len(published), len(h.of(messageBegan)), recovery.Round(100*time.Millisecond))
}

// outage keeps the connections cut for the whole time.
func (n *network) outage(number int) fault {
	return fault{"link down", number, func() func() {
		n.cut()
		return n.restore
	}}
}

// recording notes when a fault kills or pauses a process, which cannot report that itself.
func (h *history) recording(p *process, f fault) fault {
	begin := f.begin
	f.begin = func() func() {
		away := absence{pid: p.cmd.Process.Pid, from: time.Now()}
		end := begin()
		return func() {
			switch f.kind {
			case "replica SIGSTOP":
				away.until = time.Now()
				h.pauses = append(h.pauses, away)
			case "replica SIGKILL":
				h.kills = append(h.kills, away)
			}
			end()
		}
	}
	return f
}

func (h *history) read(replicas []*process) {
	h.steps = nil
	for _, p := range replicas {
		for line := range bytes.Lines(p.output("stdout")) {
			var s step
			if err := json.Unmarshal(line, &s); err == nil { // the last line may be unfinished
				h.steps = append(h.steps, s)
			}
		}
	}
	slices.SortStableFunc(h.steps, func(a, b step) int { return a.At.Compare(b.At) })
}

// publishEvents publishes on eight subjects until stop, which returns the places of the
// messages that the stream acknowledged.
func publishEvents(t *testing.T, url string) (stop func() []uint64) {
	conn, err := nats.Connect(url, nats.MaxReconnects(-1))
	must(t, err)
	t.Cleanup(conn.Close)
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(time.Second))
	must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	var published []uint64
	var publisher sync.WaitGroup
	publisher.Go(func() {
		for ctx.Err() == nil {
			ack, err := js.Publish(ctx, fmt.Sprint("events.", rand.N(8)), nil)
			if err == nil {
				published = append(published, ack.Sequence)
			}
			time.Sleep(10 * time.Millisecond)
		}
	})
	return func() []uint64 {
		cancel()
		publisher.Wait()
		return published
	}
}
