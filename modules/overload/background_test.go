package overload

import (
	"math/rand/v2"
	"testing"
	"time"
)

// background keeps the CPU busy until the given time, in so many goroutines that each run for
// what turn returns before they give way.
func (s *simulation) background(goroutines int, from, until time.Duration, turn func() time.Duration) {
	for range goroutines {
		s.running.Go(func() {
			time.Sleep(from)
			for time.Since(s.start) < until {
				s.cpu.run(turn())
			}
		})
	}
}

func preempted() time.Duration { return 10 * ms }

// backgrounds make calls wait for longer than shedding aims for, but well below max-wait.
var backgrounds = map[string]func(s *simulation, until time.Duration){
	"steady": func(s *simulation, until time.Duration) { s.background(8, 0, until, preempted) },
	"uneven": func(s *simulation, until time.Duration) {
		s.background(1, 0, until, func() time.Duration {
			return s.draw(func(r *rand.Rand) float64 { return 0.01 + 0.11*r.Float64() })
		})
	},
}

func TestAFloorIsAdmittedWhileBackgroundWorkTakesTheCPU(t *testing.T) {
	forSeeds(t, "50 busy goroutines", func(t *testing.T, s *simulation) {
		s.onCPU(t)
		s.background(50, 0, 8*second, preempted)
		s.offer("r", 100, 6*second, computes(ms/10))
		if late := s.between(3*second, 6*second); late.refused == 0 || late.served < 3*floorPerSecondAndCPU*3/4 {
			t.Errorf("%+v", late)
		}
	})
}

func TestSheddingEndsWithTheOverloadThoughBackgroundWorkGoesOn(t *testing.T) {
	for name, begin := range backgrounds {
		forSeeds(t, name, func(t *testing.T, s *simulation) {
			s.onCPU(t)
			begin(s, 7*second)
			s.offer("r", 50, second, computes(2*ms))
			s.offer("r", 1500, 2*second, computes(2*ms))
			s.offer("r", 50, 4*second, computes(2*ms))
			if after := s.between(4*second, time.Hour); after.refused > 0 || s.all().refused == 0 {
				t.Errorf("a second after the load: %+v", after)
			}
		})
	}
}

func TestSheddingEndsWhenBackgroundWorkLetsUp(t *testing.T) {
	for name, begin := range backgrounds {
		forSeeds(t, name+", and the load has grown meanwhile", func(t *testing.T, s *simulation) {
			s.onCPU(t)
			begin(s, 14*second)
			s.background(50, second, 3*second, preempted)
			s.offer("r", 100, 2*second, computes(ms/10))
			s.offer("r", 200, 12*second, computes(ms/10))
			if after := s.between(11*second, time.Hour); after.refused > 0 || s.all().refused == 0 {
				t.Errorf("%+v", after)
			}
		})
	}
}

func TestBackgroundWorkLeavesCallsTheirShareOfAnOverloadedCPU(t *testing.T) {
	forSeeds(t, "8 busy goroutines", func(t *testing.T, s *simulation) {
		const capacity = 160 // with passes of max-wait through the queue
		s.onCPU(t)
		s.background(8, 0, 7*second, preempted)
		s.offer("r", 40, second, computes(5*ms))
		s.offer("r", 3*capacity, 6*second, computes(5*ms))
		if late := s.between(4*second, 6*second); late.served < 0.8*2*capacity || late.p99 > second {
			t.Errorf("%+v", late)
		}
	})
}

func TestABusyProcessAddsNoWaitToItsCalls(t *testing.T) {
	forSeeds(t, "its queue takes 350 ms", func(t *testing.T, s *simulation) {
		s.waitForCPU().Store(int64(350 * ms))
		s.offer("r", 1000, 2*second, computes(0))
		if got := s.all(); got.refused > 0 || got.p99 > 0 {
			t.Errorf("%+v", got)
		}
		time.Sleep(second) // for the last probe
	})
}

func TestOneLongWaitInABusyProcessShedsNothing(t *testing.T) {
	forSeeds(t, "450 ms among waits of 60", func(t *testing.T, s *simulation) {
		wait := s.waitForCPU()
		for _, phase := range []struct{ wait, lasts time.Duration }{{60 * ms, 2 * second}, {450 * ms, 100 * ms}, {60 * ms, second}} {
			wait.Store(int64(phase.wait))
			s.offer("r", 1000, phase.lasts, computes(0))
		}
		s.expectNoRefusal(t)
	})
}

func TestTrialsSlowFewCallsOfALongOverload(t *testing.T) {
	cases := map[string]struct {
		before, after float64
		cost          time.Duration
	}{
		"three times the calls":         {50, 300, 10 * ms},
		"the same calls, but each dear": {300, 300, ms},
	}
	for name, c := range cases {
		forSeeds(t, name, func(t *testing.T, s *simulation) {
			s.onCPU(t)
			s.offer("r", c.before, 2*second, computes(c.cost))
			s.offer("r", c.after, 4*time.Minute, computes(10*ms))
			got, slow := s.between(2*second, time.Hour), 0
			for _, o := range s.outcomes {
				if o.err == nil && o.took > 200*ms {
					slow++
				}
			}
			if got.served < 0.95*240*100 || slow > got.served*3/100 {
				t.Errorf("%d calls were slow, of %+v", slow, got)
			}
		})
	}
}
