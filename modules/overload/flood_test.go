package overload

import (
	"testing"
	"testing/synctest"
	"time"
)

// loops has each caller make its next call as soon as the last has been answered.
func (s *simulation) loops(callers int, duration time.Duration, handle handler, roundTrip time.Duration) {
	end := time.Now().Add(duration)
	for range callers {
		s.running.Go(func() {
			for time.Now().Before(end) {
				if s.call("r", handle) != nil {
					time.Sleep(roundTrip)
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

		if late := s.between(4*second, 6*second); late.served < 0.95*2*capacity || late.early < late.refused*99/100 {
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
	for callers, share := range map[int]float64{1000: 0.8, 2000: 0.75, 4000: 0.55} {
		synctest.Test(t, func(t *testing.T) {
			const capacity = 1000
			s := simulate(t, 0)
			s.onCPU(t)
			s.refusal = 40 * time.Microsecond
			s.loops(callers, 10*second, computes(second/capacity), 0)
			if late := s.between(5*second, 9*second); float64(late.served) < share*4*capacity {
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
		s.loops(30, second, sleeps(10*ms), 100*time.Microsecond)
		if got := s.between(second/2, second); got.early > earlyRefusals/2*11/10 || got.early < earlyRefusals/4 || got.served < 100 {
			t.Errorf("%+v", got)
		}
	})
}
