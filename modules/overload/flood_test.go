package overload

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// loops has each caller make its next call as soon as the last has been answered.
func (s *simulation) loops(callers int, duration time.Duration, handle handler, refused func()) {
	end := time.Now().Add(duration)
	for range callers {
		s.running.Go(func() {
			for time.Now().Before(end) {
				if s.call("r", handle) != nil {
					refused()
				}
			}
		})
	}
	s.running.Wait()
}

func TestMostOfAnOverloadIsRefusedEarlyAtNoCostInGoodput(t *testing.T) {
	forSeeds(t, "at 20 times the capacity", func(t *testing.T, s *simulation) {
		const capacity = 300
		s.early = true
		work := pool(3, sleeps(10*ms))
		s.timeout = 2 * second
		s.offer("r", capacity/2, second, work)
		s.offer("r", 20*capacity, 5*second, work)
		s.offer("r", capacity/2, 2*second, work)

		if late := s.between(4*second, 6*second); late.served < 0.95*2*capacity || late.early < late.refused*2/3 {
			t.Errorf("in the overload: %+v", late)
		}
		if refused := s.between(0, second).refused + s.between(7*second, time.Hour).refused; refused > 0 {
			t.Errorf("%d calls were refused outside the overload", refused)
		}
		if counted, refused := s.shed[reasonPileUp].total.Load(), s.all().refused; counted != int64(refused) {
			t.Errorf("%d of %d refusals were counted", counted, refused)
		}
	})
}

func TestCallersThatCallAgainAtOnceLeaveMostOfTheCPUToAdmittedCalls(t *testing.T) {
	for _, callers := range []int{1000, 4000} {
		synctest.Test(t, func(t *testing.T) {
			const capacity = 1000
			s := simulate(t, 0)
			s.onCPU(t)
			s.refusal = 40 * time.Microsecond
			s.conns.Store(int64(callers))
			s.loops(callers, 10*second, computes(second/capacity), func() { s.PaceRefusal(t.Context()) })
			if late := s.between(5*second, 9*second); late.served < 0.75*4*capacity {
				t.Errorf("%d callers: %+v", callers, late)
			}
		})
	}
}

func TestEarlyRefusalsOfCallersThatCallAgainAtOnceAreSlowedDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := simulate(t, 0)
		useOneCPU(t)
		cfg := DefaultConfig()
		cfg.MaxCalls = 4
		s.Limiter, s.early = newLimiter(t, cfg, Options{}), true
		s.loops(30, second, sleeps(10*ms), func() { time.Sleep(100 * time.Microsecond) })
		if got := s.between(second/2, second); got.early > earlyRefusals/2*11/10 || got.early < earlyRefusals/4 || got.served < 100 {
			t.Errorf("%+v", got)
		}
	})
}

func TestRefusalsAreNotPacedForCallersThatOnlyOpenMoreConnections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := simulate(t, 0)
		useOneCPU(t)
		const rate, pooled = 4 * pacedRefusals, 200
		s.conns.Store(pooled)
		var busy, delayed atomic.Int64
		for range 4 * rate {
			s.running.Go(func() {
				if busy.Add(1) > s.conns.Load() {
					s.conns.Add(1)
				}
				defer busy.Add(-1)
				began := time.Now()
				s.PaceRefusal(t.Context())
				if time.Since(began) > 50*ms {
					delayed.Add(1)
				}
			})
			time.Sleep(second / rate)
		}
		s.running.Wait()
		if conns := s.conns.Load(); conns > pooled*3/2 || delayed.Load() > 0 {
			t.Errorf("there are %d connections, and %d refusals were delayed", conns, delayed.Load())
		}
	})
}
