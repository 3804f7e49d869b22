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

	"github.com/keelson/keelson/examples/orders/orderspb"
)

// TestSoak runs three replicas on a cluster of three brokers, under load, while it kills,
// stops and pauses them. KEELSON_SOAK_SEED and KEELSON_SOAK_TIME vary it.
func TestSoak(t *testing.T) {
	if os.Getenv("KEELSON_SOAK") != "1" {
		t.Skip("run by make soak")
	}
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("KEELSON_SOAK_SEED"), "1"), 10, 64)
	must(t, err)
	length, err := time.ParseDuration(cmp.Or(os.Getenv("KEELSON_SOAK_TIME"), "1m"))
	must(t, err)

	brokers, url := startBrokers(t)
	var apps []*process
	var clients []*client
	for range 3 {
		p := newProcess(t, "orders", "--nats.url", url, "--nats.replicas", "3", "--log.level", "debug")
		p.start()
		apps, clients = append(apps, p), append(clients, p.client)
	}
	for _, p := range apps {
		p.awaitReady()
	}
	tenants := []string{"acme", "globex", "initech", "umbrella"}
	for _, tenant := range tenants {
		apps[0].want(200, "PUT "+tenant, "")
	}

	l := startLoad(t, "soak", 96, tenants, clients...)
	faults := injectFaults(t, rand.New(rand.NewPCG(seed, 0)), length, apps, brokers)
	l.stop()
	calm := time.Now()
	for _, p := range slices.Concat(brokers, apps) {
		p.awaitReady()
	}
	if len(l.acked) == 0 {
		t.Fatal("no order was acknowledged")
	}

	nc, err := nats.Connect(url)
	must(t, err)
	defer nc.Close()
	js, err := jetstream.New(nc)
	must(t, err)
	awaitBacklog(t, js)
	recovery := time.Since(calm)
	placements, fulfilments := census(t, js, placedStream.Name), census(t, js, fulfilledStream.Name)
	var lost int
	for _, o := range l.acked {
		got, err := clients[0].grpc.GetOrder(t.Context(), &orderspb.GetOrderRequest{Tenant: o.Tenant, Id: o.ID})
		if got.GetState() != orderspb.Order_FULFILLED || got.GetItem() != o.ID {
			if lost++; lost <= 10 {
				t.Errorf("%s/%s was acknowledged, and is %v (%v)", o.Tenant, o.ID, got, err)
			}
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

var signalNames = map[syscall.Signal]string{syscall.SIGKILL: "SIGKILL", syscall.SIGTERM: "SIGTERM", syscall.SIGSTOP: "SIGSTOP"}

// injectFaults harms an app, a broker or one of each, for 1 to 7 s, and then allows 1 to 3 s
// of peace, over and over. The seed alone decides the sequence.
func injectFaults(t *testing.T, random *rand.Rand, length time.Duration, apps, brokers []*process) map[string]int {
	counts := map[string]int{}
	seconds := func(least, most float64) time.Duration {
		return time.Duration((least + random.Float64()*(most-least)) * float64(time.Second))
	}
	for planned := time.Duration(0); planned < length; {
		peace, harm := seconds(1, 3), seconds(1, 7)
		planned += peace + harm
		time.Sleep(peace)
		var cures []func()
		for _, group := range [][][]*process{{apps}, {brokers}, {apps, brokers}, {apps, brokers}}[random.IntN(4)] {
			i, signal := random.IntN(len(group)), []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM, syscall.SIGSTOP}[random.IntN(3)]
			p := group[i]
			select {
			case <-p.exited:
				t.Fatalf("%s %d ended by itself: %v", p.program, i, p.cmd.ProcessState)
			default:
			}
			t.Logf("%s %d: %s for %v", p.program, i, signalNames[signal], harm.Round(time.Millisecond))
			counts[p.program+" "+signalNames[signal]]++
			must(t, p.cmd.Process.Signal(signal))
			cures = append(cures, func() {
				if signal == syscall.SIGSTOP {
					must(t, p.cmd.Process.Signal(syscall.SIGCONT))
					return
				}
				// A stop with no broker in reach may rightly fail, which is exit code 3.
				if <-p.exited; signal == syscall.SIGTERM {
					if code := p.cmd.ProcessState.ExitCode(); code != 0 && code != 3 {
						t.Errorf("%s %d: SIGTERM gave %v", p.program, i, p.cmd.ProcessState)
					} else if code == 3 {
						counts["SIGTERM with exit code 3"]++
					}
				}
				p.start()
			})
		}
		time.Sleep(harm)
		for _, cure := range slices.Backward(cures) {
			cure()
		}
	}
	return counts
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
		if err != nil || stream.CachedInfo().Cluster.Leader == "" {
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
