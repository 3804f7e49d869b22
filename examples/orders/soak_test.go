package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/grpc"

	"github.com/keelson/keelson/examples/orders/orderspb"
)

// TestSoakOnACluster runs three replicas on three brokers, under load. It kills, stops and
// pauses both, cuts the connections between them, and fills the brokers' disks.
func TestSoakOnACluster(t *testing.T) {
	seed, length := soakSettings(t)
	brokers, url := newBrokers(t)
	var appFaults, brokerFaults []fault
	for i, p := range brokers {
		brokerFaults = slices.Concat(brokerFaults, signalFaults(p, i), diskFaults(p, i, "store"))
	}
	startAll(brokers)
	var apps []*process
	for i := range 3 {
		network := newNetwork(t, url)
		p := newProcess(t, "orders", "--nats.url", network.url, "--nats.replicas", "3", "--log.level", "debug")
		apps, appFaults = append(apps, p), append(slices.Concat(appFaults, signalFaults(p, i)), network.fault(i))
	}
	startAll(apps)
	soak(t, seed, length, url, apps, brokers, [][][]fault{{appFaults}, {brokerFaults}, {appFaults, brokerFaults}, {appFaults, brokerFaults}})
}

// TestSoakAlone does the same to one process and its embedded server, which has no peer to
// repair it. The store must not report a loss either.
func TestSoakAlone(t *testing.T) {
	seed, length := soakSettings(t)
	listen := freeAddress(t)
	p := newProcess(t, "orders", "--nats.listen", listen, "--log.level", "debug")
	faults := slices.Concat(signalFaults(p, 0), diskFaults(p, 0, "orders-data"))
	startAll([]*process{p})
	soak(t, seed, length, listen, []*process{p}, nil, [][][]fault{{faults}})
}

// soakSettings reads KEELSON_SOAK_SEED and KEELSON_SOAK_TIME.
func soakSettings(t *testing.T) (seed uint64, length time.Duration) {
	if os.Getenv("KEELSON_SOAK") != "1" {
		t.Skip("run by make soak")
	}
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("KEELSON_SOAK_SEED"), "1"), 10, 64)
	must(t, err)
	length, err = time.ParseDuration(cmp.Or(os.Getenv("KEELSON_SOAK_TIME"), "1m"))
	must(t, err)
	return seed, length
}

// soak places orders while it injects faults, and then looks for every acknowledged one.
func soak(t *testing.T, seed uint64, length time.Duration, url string, apps, brokers []*process, rounds [][][]fault) {
	var clients []*client
	for _, p := range apps {
		clients = append(clients, p.client)
	}
	tenants := []string{"acme", "globex", "initech", "umbrella"}
	for _, tenant := range tenants {
		apps[0].want(200, "PUT "+tenant, "")
	}

	l := startLoad(t, "soak", 96, tenants, clients...)
	faults := injectFaults(t, rand.New(rand.NewPCG(seed, 0)), length, rounds)
	l.stop()
	calm := time.Now()
	for _, p := range slices.Concat(brokers, apps) {
		p.awaitReady()
	}
	if len(l.acked) == 0 {
		t.Fatal("no order was acknowledged")
	}

	nc, err := nats.Connect(url, nats.MaxReconnects(-1), nats.RetryOnFailedConnect(true))
	must(t, err)
	defer nc.Close()
	js, err := jetstream.New(nc)
	must(t, err)
	awaitBacklog(t, js)
	recovery := time.Since(calm)
	placements, fulfilments := census(t, js, placedStream.Name), census(t, js, fulfilledStream.Name)
	var lost int
	for _, o := range l.acked {
		// The app may have come up just now, while its client is still waiting to connect again.
		got, err := clients[0].grpc.GetOrder(t.Context(), &orderspb.GetOrderRequest{Tenant: o.Tenant, Id: o.ID}, grpc.WaitForReady(true))
		if got.GetState() != orderspb.Order_FULFILLED || got.GetItem() != o.ID {
			lost++
			if lost <= 10 {
				t.Errorf("%s/%s was acknowledged, and is %v (%v)", o.Tenant, o.ID, got, err)
			}
		}
	}
	for _, p := range slices.Concat(brokers, apps) {
		if bytes.Contains(p.output("stderr"), []byte("the store has lost data")) {
			t.Errorf("%s reported a loss", p.program)
		}
	}
	for i, p := range apps {
		if code := p.end(syscall.SIGTERM); code != 0 {
			t.Errorf("app %d: exit code %d", i, code)
		}
	}
	again, skipped := repeats(apps)
	t.Logf(`seed %d, %v of faults: %v
acknowledged orders          %d
of those, not fulfilled      %d
tries that failed            %d
orders stored                %d (%d repeats)
fulfilments stored           %d (%d repeats)
redeliveries, work skipped   %d
redeliveries, work repeated  %d
from the last fault to no backlog %v`, seed, length, faults, len(l.acked), lost, l.failed.Load(),
		placements.NumSubjects, placements.Msgs-placements.NumSubjects,
		fulfilments.NumSubjects, fulfilments.Msgs-fulfilments.NumSubjects, skipped, again, recovery.Round(100*time.Millisecond))
	if fulfilments.NumSubjects != placements.NumSubjects {
		t.Errorf("%d orders are stored, and %d fulfilled", placements.NumSubjects, fulfilments.NumSubjects)
	}
}

// awaitBacklog waits for every stored order to be fulfilled, for as long as that advances.
func awaitBacklog(t *testing.T, js jetstream.JetStream) {
	var done uint64
	for moved := time.Now(); time.Since(moved) < time.Minute; time.Sleep(100 * time.Millisecond) {
		now := census(t, js, fulfilledStream.Name).NumSubjects
		if now >= census(t, js, placedStream.Name).NumSubjects {
			return
		}
		if now > done {
			done, moved = now, time.Now()
		}
	}
}

func census(t *testing.T, js jetstream.JetStream, name string) (state jetstream.StreamState) {
	eventually(t, name+" has a leader", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		stream, err := js.Stream(ctx, name)
		if err != nil || stream.CachedInfo().Config.Replicas > 1 && stream.CachedInfo().Cluster.Leader == "" {
			return false
		}
		state = stream.CachedInfo().State
		return true
	})
	return state
}

// repeats counts, from the apps' logs, the times that an order's work began again, and
// those that a redelivery found it done.
func repeats(apps []*process) (again, skipped int) {
	begun := map[string]bool{}
	for _, p := range apps {
		for line := range bytes.Lines(p.output("stderr")) {
			var record struct{ Msg, ID string }
			_ = json.Unmarshal(line, &record) // a kill can cut a line short
			switch record.Msg {
			case "already fulfilled":
				skipped++
			case "fulfilling":
				if begun[record.ID] {
					again++
				}
				begun[record.ID] = true
			}
		}
	}
	return again, skipped
}
