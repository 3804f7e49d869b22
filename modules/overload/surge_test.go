package overload

import (
	"context"
	"runtime/debug"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// peakOfCallsWithManySteps offers ten times the capacity, after healthy load for so long.
func peakOfCallsWithManySteps(t *testing.T, healthy time.Duration) (peak int) {
	synctest.Test(t, func(t *testing.T) {
		s := simulate(t, 0)
		s.onCPU(t)
		var running int // the simulated CPU guards it, and peak
		steps := func(context.Context) {
			running++
			peak = max(peak, running)
			for range 20 {
				time.Sleep(ms / 20)
				s.scheduler.yield()
			}
			running--
		}
		s.offer("r", 500, healthy, steps)
		s.offer("r", 10_000, 600*ms, steps)
		s.running.Wait()
	})
	return peak
}

func TestCallsThatNeedTheCPUManyTimesAreBoundedBeforeAnyCompletes(t *testing.T) {
	if peak := peakOfCallsWithManySteps(t, second); peak > 2*minStall {
		t.Errorf("%d calls ran at once", peak)
	}
}

func TestDearCallsThatCrowdTheCPUAreBoundedLongBeforeAThousandDo(t *testing.T) {
	forSeeds(t, "new calls get their turn first", func(t *testing.T, s *simulation) {
		useOneCPU(t)
		s.timeout = 2 * second
		var running atomic.Int64
		s.scheduler.runnable = running.Load
		s.scheduler.roundTrip = func() { time.Sleep(time.Duration(running.Load()) * ms / 4) }
		cpu := make(cpu, 1)
		steps := func(context.Context) {
			running.Add(1)
			defer running.Add(-1)
			for range 20 {
				cpu.run(ms / 4)
			}
		}
		s.offer("r", 100, second, steps)
		s.offer("r", 600, 3*second, steps)
		if got := s.between(second, time.Hour); got.firstRefusal > 2*second || got.served < 0.9*3*200 {
			t.Errorf("%+v", got)
		}
		time.Sleep(second) // for the last probe
	})
}

func TestSlowCallsOnABusyCPUDoNotCrowdIt(t *testing.T) {
	forSeeds(t, "on a route that was quick", func(t *testing.T, s *simulation) {
		useOneCPU(t)
		s.scheduler.runnable = func() int64 { return 10 }
		wait := s.waitForCPU()
		s.offer("r", 100, second, sleeps(10*ms))
		wait.Store(int64(100 * ms))
		s.offer("r", 100, 3*second, sleeps(2*second))
		s.expectNoRefusal(t)
	})
}

func TestARouteThatBeginsInAnOverloadIsBoundedBeforeItFillsTheMemory(t *testing.T) {
	const fit = 2000
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(fit * memoryPerCall))
	if peak := peakOfCallsWithManySteps(t, 0); peak > fit*11/10 {
		t.Errorf("%d calls ran at once", peak)
	}
	synctest.Test(t, func(t *testing.T) {
		s := simulate(t, 0)
		s.offer("r", 2*fit, 2*second, sleeps(second))
		if got := s.all(); got.refused > 0 {
			t.Errorf("healthy calls, with the CPU idle: %+v", got)
		}
	})
}

func TestABurstOfSlowCallsIsServedWholeThoughItsArrivalCongestsTheCPU(t *testing.T) {
	pasts := map[string][]time.Duration{"cold": nil, "warm": {500 * ms}, "once quick": {ms, 500 * ms}}
	for name, past := range pasts {
		forSeeds(t, name, func(t *testing.T, s *simulation) {
			wait := s.waitForCPU()
			for _, latency := range past {
				s.offer("r", 100, second, sleeps(latency))
			}
			wait.Store(int64(50 * ms))
			s.offer("r", 8000, 600*ms, sleeps(500*ms))
			s.expectNoRefusal(t)
		})
	}
}

func TestAPauseOfABusyRoutesDependencyIsServedWholeOnACongestedCPU(t *testing.T) {
	for name, busyFor := range map[string]time.Duration{"long busy": 2 * second, "only just busy": 300 * ms} {
		forSeeds(t, name, func(t *testing.T, s *simulation) {
			work := s.pausesBetween(busyFor, busyFor+300*ms, sleeps(5*ms))
			wait := s.waitForCPU()
			s.offer("r", 6000, busyFor-200*ms, work)
			wait.Store(int64(30 * ms))
			s.offer("r", 6000, 800*ms, work)
			s.expectNoRefusal(t)
		})
	}
}

func TestUnevenThroughputOnACongestedCPUIsNoPileUp(t *testing.T) {
	forSeeds(t, "a quarter of the usual for 400 ms", func(t *testing.T, s *simulation) {
		s.waitForCPU().Store(int64(30 * ms))
		work := pool(10, func(context.Context) {
			if now := time.Since(s.start); now > second && now < 1400*ms {
				time.Sleep(9 * ms)
			}
			time.Sleep(ms)
		})
		s.offer("r", 4000, 2*second, work)
		s.expectNoRefusal(t)
	})
}

func TestAPauseOfADependencyIsNoSurgeOnceTheCPUIsIdle(t *testing.T) {
	forSeeds(t, "600 ms", func(t *testing.T, s *simulation) {
		work := s.pausesBetween(second, 1600*ms, sleeps(5*ms))
		wait := s.waitForCPU()
		s.offer("r", 2000, 900*ms, work)
		wait.Store(int64(30 * ms))
		s.offer("r", 5000, 350*ms, work)
		wait.Store(0)
		s.offer("r", 5000, second, work)
		s.expectNoRefusal(t)
	})
}
