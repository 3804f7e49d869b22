package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"strconv"
	"sync"
	"time"

	"github.com/cilium/hive"
	"github.com/cilium/hive/cell"
	"github.com/cilium/hive/job"
	"github.com/grafana/dskit/services"
	"github.com/thejerf/suture/v4"

	"github.com/keelson/keelson/lifecycle"
)

// nursery is a running supervisor of any make.
type nursery struct {
	attach func(name string, c *idler) (detach func())
	stop   func()
}

// idler is a child that says when it runs, and waits to be stopped.
type idler struct{ running sync.WaitGroup }

func (c *idler) Serve(ctx context.Context) error {
	c.running.Done()
	<-ctx.Done()
	return nil
}

func (c *idler) Run(ctx context.Context, ready func()) error {
	ready()
	return c.Serve(ctx)
}

type nurseryMaker struct {
	name string
	open func() nursery
}

var (
	keelsonNursery = nurseryMaker{keelson, func() nursery {
		ctx, s := context.Background(), lifecycle.NewSupervisor()
		c := lifecycle.NewController(lifecycle.WithLogger(quietInfoLogger()))
		check(c.Register("children", s))
		check(c.Start(ctx))
		return nursery{
			attach: func(name string, child *idler) func() {
				check(s.Attach(name, child))
				return func() { check(s.Detach(ctx, name)) }
			},
			stop: func() { check(c.Stop(ctx)) },
		}
	}}
	sutureNursery = nurseryMaker{"suture", func() nursery {
		ctx, cancel := context.WithCancel(context.Background())
		s := suture.New("children", suture.Spec{EventHook: func(suture.Event) {}, Timeout: time.Minute})
		done := s.ServeBackground(ctx)
		return nursery{
			attach: func(_ string, child *idler) func() {
				token := s.Add(child)
				return func() { check(s.RemoveAndWait(token, 0)) }
			},
			stop: func() {
				cancel()
				if err := <-done; !errors.Is(err, context.Canceled) {
					check(err)
				}
			},
		}
	}}
	// The floor is a goroutine and a context each, with no names, restarts or reports.
	floorNursery = nurseryMaker{"floor", func() nursery {
		var mu sync.Mutex
		var all sync.WaitGroup
		var cancels []context.CancelFunc
		return nursery{
			attach: func(_ string, child *idler) func() {
				ctx, cancel := context.WithCancel(context.Background())
				done := make(chan struct{})
				all.Go(func() { check(child.Serve(ctx)); close(done) })
				mu.Lock()
				defer mu.Unlock()
				cancels = append(cancels, cancel)
				return func() { cancel(); <-done }
			},
			stop: func() {
				for _, cancel := range cancels {
					cancel()
				}
				all.Wait()
			},
		}
	}}
	// Neither hive nor dskit can detach and forget a child, so they only hold idle ones.
	hiveNursery = nurseryMaker{"hive", func() nursery {
		var group job.Group
		h := hive.New(job.Cell, cell.SimpleHealthCell, cell.Invoke(func(r job.Registry, health cell.Health) { group = r.NewGroup(health) }))
		log := slog.New(slog.DiscardHandler)
		check(h.Start(log, context.Background()))
		return nursery{
			attach: func(name string, child *idler) func() {
				group.Add(job.OneShot("child-"+name, func(ctx context.Context, _ cell.Health) error { return child.Serve(ctx) }))
				return nil
			},
			stop: func() { check(h.Stop(log, context.Background())) },
		}
	}}
	dskitNursery = nurseryMaker{"dskit", func() nursery {
		var all []services.Service
		return nursery{
			attach: func(_ string, child *idler) func() {
				s := services.NewBasicService(nil, child.Serve, nil)
				check(s.StartAsync(context.Background()))
				all = append(all, s)
				return nil
			},
			stop: func() {
				for _, s := range all {
					s.StopAsync()
				}
				for _, s := range all {
					check(s.AwaitTerminated(context.Background()))
				}
			},
		}
	}}
)

func init() {
	three := []nurseryMaker{keelsonNursery, sutureNursery, floorNursery}
	for _, callers := range []int{1, 8} {
		add(row{
			group: 1, name: fmt.Sprintf("Attach and detach a child beside 10,000; callers: %d", callers), against: "suture", target: 2.5,
			contenders: eachNursery(three, func(m *meter, n nursery) {
				const ops = 100_000
				names, child := numbered("extra", ops*2), &idler{}
				fill(n, numbered("", 10_000))
				child.running.Add(len(names))
				m.loop(callers, ops, func(i int) { n.attach(names[i], child)() })
				n.stop()
			}),
		})
	}
	add(row{
		group: 1, name: "Stop 100,000 children", against: "suture", target: 2.5,
		contenders: eachNursery(append(three, dskitNursery), func(m *meter, n nursery) {
			fill(n, numbered("", 100_000))
			m.time(1, n.stop)
		}),
	}, row{
		group: 1, name: "Attach 100,000 children", against: "suture", target: 1,
		contenders: eachNursery(append(three, dskitNursery), func(m *meter, n nursery) {
			names := numbered("", 100_000)
			m.time(1, func() { fill(n, names) })
			n.stop()
		}),
	}, row{
		group: 1, name: "Memory of an idle child, stack included", against: "suture", target: 0.8, bytes: true,
		contenders: eachNursery(append(three, dskitNursery, hiveNursery), func(m *meter, n nursery) {
			names := numbered("", 10_000)
			before := inUse()
			fill(n, names)
			m.cost = (inUse() - before) / float64(len(names))
			// They are left running: the next sample would reuse dead goroutines for free.
			kept = append(kept, n)
		}),
	})
}

var kept []nursery

func eachNursery(makers []nurseryMaker, run func(*meter, nursery)) []contender {
	var all []contender
	for _, maker := range makers {
		all = append(all, contender{maker.name, func(m *meter) { run(m, maker.open()) }})
	}
	return all
}

// fill attaches a child for each name, and returns once all are running.
func fill(n nursery, names []string) {
	child := &idler{}
	child.running.Add(len(names))
	for _, name := range names {
		n.attach(name, child)
	}
	child.running.Wait()
}

func numbered(prefix string, n int) []string {
	names := make([]string, n)
	for i := range names {
		names[i] = prefix + strconv.Itoa(i)
	}
	return names
}

func inUse() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc + stats.StackInuse)
}
