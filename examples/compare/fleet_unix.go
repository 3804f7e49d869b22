//go:build unix

package main

import (
	"bufio"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/cron"
	"github.com/keelson/keelson/modules/fleet"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
)

// leaderVariable makes this program the replica that a failover row ends.
const leaderVariable = "COMPARE_LEADER_URL"

func init() {
	url := os.Getenv(leaderVariable)
	if url != "" {
		fx.New(fleetReplica(url), leader(func() { fmt.Println("leading") })).Run()
		os.Exit(0)
	}

	failover := func(after string, signal syscall.Signal) row {
		return row{group: fleetGroup, name: "Failover of a singleton after " + after, against: "client-go", target: 2, slow: true, contenders: []contender{
			{keelson, func(m *meter) { singletonFailover(m, signal) }},
			{"client-go", func(m *meter) { electionFailover(m, signal == syscall.SIGKILL) }},
		}}
	}
	ready := growth("Start a replica with %d spread keys, each", 10_000, func(m *meter, n int) {
		withSpreadKeys(n, func(start func()) { m.time(n, start) })
	})
	memory := growth("Memory of a replica with %d spread keys, each", 10_000, func(m *meter, n int) {
		withSpreadKeys(n, func(start func()) {
			before := inUse()
			start()
			m.cost = (inUse() - before) / float64(n)
		})
	})
	ready.slow, memory.slow, memory.bytes = true, true, true
	add(failover("a kill", syscall.SIGKILL), failover("a clean stop", syscall.SIGTERM), ready, memory, row{
		group: fleetGroup, name: "Lateness of a job on three replicas, the worst of 20 slots", slow: true, contenders: []contender{{keelson, jobLateness}},
	})
}

// startFleetBroker runs a broker on loopback.
func startFleetBroker(opts ...fx.Option) (url string, stop func()) {
	var c *lifecycle.Controller
	store := must(os.MkdirTemp("", "fleet"))
	stopApp := startFleetApp(quiet, natsserver.Module, kernel.Set("nats.listen", "127.0.0.1:0"), kernel.Set("nats.store-dir", store), fx.Populate(&c), fx.Options(opts...))
	return "nats://" + c.Status().Services[0].Address, func() {
		stopApp()
		check(os.RemoveAll(store))
	}
}

func startFleetApp(opts ...fx.Option) (stop func()) {
	app := fx.New(opts...)
	check(app.Start(context.Background()))
	return func() { check(app.Stop(context.Background())) }
}

func fleetReplica(url string) fx.Option {
	return fx.Options(quiet, natsclient.Module, fleet.Module, kernel.Set("nats.url", url), kernel.Set("fleet.name", "compare"))
}

func leader(leading func()) fx.Option {
	return fleet.Singleton("leader", lifecycle.Worker(func(ctx context.Context) error {
		leading()
		<-ctx.Done()
		return nil
	}))
}

// settleRandomly puts the end of a leader at any point between two of its renewals.
func settleRandomly() { time.Sleep(2*time.Second + rand.N(2*time.Second)) }

// singletonFailover times from a signal to the leading process until the standby leads.
func singletonFailover(m *meter, signal syscall.Signal) {
	url, stopBroker := startFleetBroker()
	defer stopBroker()
	first := exec.Command(must(os.Executable()))
	first.Env = append(os.Environ(), leaderVariable+"="+url)
	output := bufio.NewReader(must(first.StdoutPipe()))
	check(first.Start())
	must(output.ReadString('\n'))

	leading := make(chan struct{})
	stop := startFleetApp(fleetReplica(url), leader(func() { close(leading) }))
	defer stop()
	settleRandomly()
	m.time(1, func() {
		check(first.Process.Signal(signal))
		<-leading
	})
	_ = first.Wait() // a kill is an error
}

func jobLateness(m *meter) {
	url, stopBroker := startFleetBroker()
	defer stopBroker()
	lateness := make(chan time.Duration, 1000)
	job := cron.Job("tick", "@every 500ms", func(_ context.Context, slot time.Time) error {
		lateness <- time.Since(slot)
		return nil
	})
	for range 3 {
		stop := startFleetApp(fleetReplica(url), natsbus.Module, cron.Module, job)
		defer stop()
	}
	var all []time.Duration
	for range 20 {
		all = append(all, <-lateness)
	}
	m.cost = float64(slices.Max(all))
}

// withSpreadKeys stores n keys, and gives use a function that starts a replica and returns
// once the child of every key is running.
func withSpreadKeys(n int, use func(start func())) {
	// Storing the keys is not what is measured, so it need not wait for the disk.
	url, stopBroker := startFleetBroker(kernel.Set("nats.sync-interval", "2m"))
	defer stopBroker()
	var keys *fleet.Keys
	stop := startFleetApp(fleetReplica(url), fleet.KeySet("keys"), fx.Populate(fx.Annotate(&keys, fx.ParamTags(`name:"keys"`))))
	var writers sync.WaitGroup
	for names := range slices.Chunk(numbered("key", n), n/50) {
		writers.Go(func() {
			for _, name := range names {
				check(keys.Add(context.Background(), name))
			}
		})
	}
	writers.Wait()
	stop()
	keys = nil // or its memory would count as in use before the start

	child := &idler{}
	child.running.Add(n)
	use(func() {
		stop = startFleetApp(fleetReplica(url), fleet.KeySet("keys"), fleet.Spread("keys", func(string) lifecycle.Service { return child }))
		child.running.Wait()
	})
	stop()
}
