package overload

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// cpu is one simulated CPU, for which work queues in order.
type cpu chan struct{}

func (c cpu) run(d time.Duration) {
	c <- struct{}{}
	time.Sleep(d)
	<-c
}

// onCPU makes calls wait for a CPU before the limiter sees them, and hold it until they end.
// Their route's own bound is kept out of the way, since it sees no queue in a real program either.
func (s *simulation) onCPU(t *testing.T) cpu {
	useOneCPU(t)
	s.cpu = make(cpu, 1)
	s.scheduler.roundTrip = func() { s.cpu.run(0) }
	s.scheduler.yield = func() {
		<-s.cpu
		s.cpu <- struct{}{}
	}
	t.Cleanup(func() { s.cpu.run(0) }) // the last probe is ahead of this
	return s.cpu
}

// waitForCPU makes each yield and each probe take the duration that is stored in the result.
func (s *simulation) waitForCPU() *atomic.Int64 {
	var wait atomic.Int64
	s.scheduler.yield = func() { time.Sleep(time.Duration(wait.Load())) }
	s.scheduler.roundTrip = s.scheduler.yield
	return &wait
}

// useOneCPU fixes the rates that are given for each CPU.
func useOneCPU(t *testing.T) {
	previous := runtime.GOMAXPROCS(1)
	t.Cleanup(func() { runtime.GOMAXPROCS(previous) })
}

func computes(d time.Duration) handler {
	return func(ctx context.Context) {
		Exempt(ctx)
		time.Sleep(d)
	}
}

func TestAQueueForTheCPUIsShedWithinASecondAndNoLongerThanItLasts(t *testing.T) {
	const capacity = 250
	for name, times := range map[string]float64{"3 times": 3, "10 times": 10} {
		forSeeds(t, name, func(t *testing.T, s *simulation) {
			// A call passes through the queue twice, and shedding aims for a longer one in a flood.
			const slack = 25 * ms
			maxWait, share := DefaultConfig().MaxWait, (times-1)*capacity*lateCost/fullFlood
			maxP99 := 2*(targetWait(maxWait)+time.Duration(share*share*float64(maxWait*3/4))) + slack
			cpu := s.onCPU(t)
			time.AfterFunc(3*second, func() { // other work, such as renewing a lease, gets its turn soon
				began := time.Now()
				cpu.run(0)
				if took := time.Since(began); took > 200*ms {
					t.Errorf("background work waited for %v", took)
				}
			})
			s.offer("r", capacity/2, second, computes(second/capacity))
			s.offer("r", capacity*times, 3*second, computes(second/capacity))
			s.offer("r", capacity/2, 2*second, computes(second/capacity))

			if late := s.between(2*second, 4*second); late.served < 0.95*2*capacity || late.p99 > maxP99 {
				t.Errorf("from a second into the overload: %+v", late)
			}
			if began := s.shed[reasonCPU].since.Load(); time.Duration(began) > 2*second {
				t.Errorf("shedding began at %v", time.Duration(began))
			}
			if refused := s.between(0, 900*ms).refused + s.between(5*second, time.Hour).refused; refused > 0 {
				t.Errorf("%d calls were refused outside the overload", refused)
			}
		})
	}
}

// batches is a dependency that completes up to size calls at once, in each interval.
func batches(size int, interval time.Duration) handler {
	began := time.Now()
	return pool(size, func(context.Context) { time.Sleep(interval - time.Since(began)%interval) })
}

func TestABoundedRouteIsKeptBusyWhileTheCPUIsCongested(t *testing.T) {
	forSeeds(t, "its dependency works in batches", func(t *testing.T, s *simulation) {
		const capacity = 2000
		wait := s.waitForCPU()
		work := batches(capacity/10, 100*ms)
		s.offer("r", capacity/2, second, work)
		s.offer("r", 3*capacity, second, work)
		wait.Store(int64(300 * ms))
		s.offer("r", 3*capacity, 4*second, work)
		if s.shed[reasonCPU].total.Load() > 0 {
			t.Error("calls were refused for a wait below max-wait")
		}
		wait.Store(int64(second))
		s.offer("r", 3*capacity, 2*second, work)
		if got := s.between(4*second, 6*second); got.served < 0.9*2*capacity || got.p99 > 500*ms {
			t.Errorf("%+v", got)
		}
		if s.shed[reasonCPU].total.Load() == 0 {
			t.Error("a long queue for the CPU was not seen")
		}
		time.Sleep(second) // for the last probe
	})
}

func TestLoadThatCanAllBeServedOnACongestedCPUOutlastsABound(t *testing.T) {
	forSeeds(t, "after an overload", func(t *testing.T, s *simulation) {
		step := s.waitForCPU()
		step.Store(int64(ms))
		store := batches(20, 10*ms)
		work := func(ctx context.Context) {
			for range 5 {
				s.scheduler.yield()
			}
			store(ctx)
		}
		s.offer("r", 1000, second, work)
		s.offer("r", 4000, second, work)
		step.Store(int64(40 * ms))
		s.offer("r", 1500, 3*second, work)
		if got := s.between(3*second, time.Hour); got.refused > 0 || s.all().refused == 0 {
			t.Errorf("%+v", got)
		}
		time.Sleep(second) // for the last probe
	})
}

func TestAFreezeOf200msShedsNothing(t *testing.T) {
	forSeeds(t, "at 80% of capacity", func(t *testing.T, s *simulation) {
		cpu := s.onCPU(t)
		time.AfterFunc(second, func() { cpu.run(200 * ms) })
		s.offer("r", 800, 3*second, computes(ms))
		s.expectNoRefusal(t)
	})
}

func TestABurstOfCheapCallsIsServedWhole(t *testing.T) {
	forSeeds(t, "600 ms of work at once", func(t *testing.T, s *simulation) {
		s.onCPU(t)
		s.offer("r", 20_000, 100*ms, computes(ms*3/10))
		s.expectNoRefusal(t)
	})
}

func TestTheRealProbeReturns(t *testing.T) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		for range 100 {
			passThroughPoller()
		}
	}()
	select {
	case <-done:
	case <-time.After(time.Minute):
		t.Fatal("it is still waiting for the poller")
	}
}

func TestGoroutinesThatAreReadyToRunAreCounted(t *testing.T) {
	useOneCPU(t)
	var stop atomic.Bool
	var spinning sync.WaitGroup
	for range 20 {
		spinning.Go(func() {
			for !stop.Load() {
				runtime.Gosched()
			}
		})
	}
	runnable := runnableGoroutines()
	stop.Store(true)
	spinning.Wait()
	if runnable < 20 {
		t.Errorf("%d were counted", runnable)
	}
}

func TestOnlyACallThatNobodyWaitsForIsDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter(t, DefaultConfig(), Options{})
		admit := func(ctx context.Context) error {
			var c Call
			defer c.End()
			return c.Admit(ctx, l.Route("r"))
		}
		expired, cancel := context.WithTimeout(t.Context(), 0)
		defer cancel()
		cancelled, cancel := context.WithCancel(t.Context())
		cancel()
		if err := admit(expired); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("past its deadline: %v", err)
		}
		if err := admit(cancelled); err != nil {
			t.Errorf("a client that has closed only its own side: %v", err)
		}
		l.scheduler.congestedUntil.Store(int64(time.Hour))
		l.scheduler.shedding.until = time.Hour
		l.scheduler.yield = func() { time.Sleep(200 * ms) }
		if err := admit(cancelled); !errors.Is(err, context.Canceled) {
			t.Errorf("cancelled in the queue: %v", err)
		}
		if dropped, left := l.shed[reasonDeadline].total.Load(), l.callsInFlight(); dropped != 2 || left != 0 {
			t.Errorf("%d were counted as dropped, and %d are in flight", dropped, left)
		}
	})
}
