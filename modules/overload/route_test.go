package overload

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const second = time.Second

// seeds is how many random loads each case is tried with.
const seeds = 2

func forSeeds(t *testing.T, name string, test func(*testing.T, *simulation)) {
	for seed := range uint64(seeds) {
		t.Run(fmt.Sprint(name, "/", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { test(t, simulate(t, seed)) })
		})
	}
}

func TestASaturatedDependencyIsShedWithinASecondAndKeptBusy(t *testing.T) {
	cases := []struct {
		name            string
		capacity, times float64
		warm            bool
		maxP99          time.Duration
		dependency      func(*simulation) handler
	}{
		{"3 times, cold", 200, 3, false, 300 * ms, func(*simulation) handler { return pool(4, sleeps(20*ms)) }},
		{"10 times", 200, 10, true, 300 * ms, func(*simulation) handler { return pool(2, sleeps(10*ms)) }},
		{"few slow calls", 40, 3, true, 500 * ms, func(*simulation) handler { return pool(4, sleeps(100*ms)) }},
		{"varied work", 400, 3, true, 400 * ms, func(s *simulation) handler {
			return pool(8, s.sleepsFor(func(r *rand.Rand) float64 { return r.ExpFloat64() * 0.02 }))
		}},
	}
	for _, c := range cases {
		forSeeds(t, c.name, func(t *testing.T, s *simulation) {
			dependency := c.dependency(s)
			if c.warm {
				s.offer("r", c.capacity/2, second, dependency)
			}
			began := time.Since(s.start)
			s.offer("r", c.capacity*c.times, 6*second, dependency)
			ended := time.Since(s.start)
			s.offer("r", c.capacity/2, 2*second, dependency)

			if first := s.all().firstRefusal - began; first < 0 || first > second {
				t.Errorf("the first refusal came %v after the load", first)
			}
			if late := s.between(ended-2*second, ended); float64(late.served) < 0.85*2*c.capacity || late.p99 > c.maxP99 {
				t.Errorf("the last 2 s of overload: %+v", late)
			}
			if after := s.between(ended+second, time.Hour); after.refused > 0 {
				t.Errorf("a second after the load: %+v", after)
			}
		})
	}
}

// A queue that is served in no order looks much like healthy calls of varied length, so it
// takes several hundred completed calls to be sure of it.
func TestAQueueThatIsServedInAnyOrderIsFound(t *testing.T) {
	forSeeds(t, "3 times", func(t *testing.T, s *simulation) {
		s.offer("r", 3000, 5*second, s.unorderedPool(10, sleeps(10*ms)))
		if first, late := s.all().firstRefusal, s.between(4*second, 5*second); first > second || late.served < 850 || late.p99 > second {
			t.Errorf("the first refusal came after %v, and the last second had %+v", first, late)
		}
	})
}

func TestHealthyLoadIsNeverRefused(t *testing.T) {
	varied := map[string]func(*rand.Rand) float64{
		"500 ms":        func(*rand.Rand) float64 { return 0.5 },
		"up to 2 s":     func(r *rand.Rand) float64 { return 2 * r.Float64() },
		"0.1 to 1 s":    func(r *rand.Rand) float64 { return 0.1 + 0.9*r.Float64() },
		"exponential":   (*rand.Rand).ExpFloat64,
		"a long tail":   func(r *rand.Rand) float64 { return 0.2 * math.Exp(1.5*r.NormFloat64()) },
		"1 ms, and 2 s": func(r *rand.Rand) float64 { return 0.001 + 2*float64(r.IntN(2)) },
	}
	for name, latency := range varied {
		loads := map[string]func(*simulation){
			"1,000 callers": func(s *simulation) { s.callers("r", 1000, 2*second, s.sleepsFor(latency)) },
			"100 a second":  func(s *simulation) { s.offer("r", 100, 5*second, s.sleepsFor(latency)) },
			"after fast calls": func(s *simulation) {
				s.offer("r", 100, second, sleeps(ms))
				s.offer("r", 800, 3*second, s.sleepsFor(latency))
			},
		}
		for load, run := range loads {
			forSeeds(t, name+"/"+load, func(t *testing.T, s *simulation) {
				run(s)
				s.expectNoRefusal(t)
			})
		}
	}
}

func TestASaturatedRouteLeavesTheOthersAlone(t *testing.T) {
	forSeeds(t, "mixed", func(t *testing.T, s *simulation) {
		s.running.Go(func() { s.offer("fast", 200, 3*second, sleeps(ms)) })
		s.running.Go(func() { s.offer("slow", 200, 3*second, sleeps(2*second)) })
		s.offer("saturated", 600, 3*second, pool(2, sleeps(10*ms)))
		if s.all().refused == 0 {
			t.Error("nothing was refused")
		}
		for _, o := range s.outcomes {
			if o.err != nil && o.route != "saturated" {
				t.Fatalf("%+v", o)
			}
		}
	})
}

func TestAPauseOrABurstIsServedWhole(t *testing.T) {
	forSeeds(t, "the dependency freezes for 200 ms", func(t *testing.T, s *simulation) {
		s.offer("r", 700, 3*second, pool(10, s.pausesBetween(second, 1200*ms, sleeps(10*ms))))
		s.expectNoRefusal(t)
	})
	forSeeds(t, "two seconds of work arrive at once", func(t *testing.T, s *simulation) {
		dependency := pool(5, sleeps(10*ms))
		s.offer("r", 100_000, 10*ms, dependency)
		s.offer("r", 20, 3*second, dependency)
		s.expectNoRefusal(t)
	})
}

func TestQuietStreamsAreNotCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := simulate(t, 0)
		s.offer("r", 100, second, sleeps(ms))
		streams := make([]Call, 12_000)
		for i := range streams {
			if err := streams[i].Admit(t.Context(), s.Route("r")); err != nil {
				t.Fatalf("stream %d: %v", i, err)
			}
			Exempt(context.WithValue(t.Context(), ContextKey{}, &streams[i]))
			time.Sleep(ms)
		}
		s.offer("r", 100, second, sleeps(ms))
		s.expectNoRefusal(t)
	})
}

func TestCallersThatWaitForRepliesAreShedToo(t *testing.T) {
	forSeeds(t, "with deadlines", func(t *testing.T, s *simulation) {
		s.timeout = 2 * second
		s.callers("r", 1000, 5*second, pool(2, sleeps(10*ms)))
		if late := s.between(3*second, 5*second); late.served < 340 || late.p99 > 300*ms {
			t.Errorf("%+v", late)
		}
	})
}

func TestAQueueWhoseGrowthWasMissedIsFoundByItsExpiredCalls(t *testing.T) {
	forSeeds(t, "it forms while the dependency is frozen", func(t *testing.T, s *simulation) {
		s.timeout = 2 * second
		dependency := pool(1, func(context.Context) {
			if now := time.Since(s.start); now > second && now < 3*second {
				time.Sleep(3*second - now)
			}
			time.Sleep(10 * ms)
		})
		s.offer("r", 50, second, dependency)
		s.offer("r", 300, 8*second, dependency)
		if late := s.between(7*second, 9*second); late.served < 170 || late.p99 > 300*ms {
			t.Errorf("%+v", late)
		}
	})
	forSeeds(t, "long polls are no queue", func(t *testing.T, s *simulation) {
		s.timeout = 20 * second
		s.offer("r", 100, second, sleeps(ms))
		s.offer("r", 45, 40*second, func(ctx context.Context) { <-ctx.Done() })
		s.expectNoRefusal(t)
	})
}

func TestSlowlyGrowingQueuesAreFound(t *testing.T) {
	forSeeds(t, "a fifth over capacity", func(t *testing.T, s *simulation) {
		s.offer("r", 240, 15*second, pool(2, sleeps(10*ms)))
		if late := s.between(10*second, 15*second); late.served < 900 || late.p99 > second {
			t.Errorf("%+v", late)
		}
	})
}

func TestADependencyThatHasOnlyBecomeSlowerGetsAllItsCallsAgain(t *testing.T) {
	forSeeds(t, "from 10 to 600 ms", func(t *testing.T, s *simulation) {
		s.offer("r", 300, 16*second, func(context.Context) { time.Sleep(min(10*ms+time.Since(s.start)/2, 600*ms)) })
		if late := s.between(10*second, time.Hour); late.refused > 0 {
			t.Errorf("%+v", late)
		}
	})
}

func TestADependencyThatHangsHoldsABoundedNumberOfCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, never := simulate(t, 0), make(chan struct{})
		s.offer("r", 500, second, sleeps(10*ms))
		var hung atomic.Int64
		s.offer("r", 1000, 4*second, func(context.Context) {
			hung.Add(1)
			<-never
		})
		if hung.Load() > minStall+100 {
			t.Errorf("%d calls hang", hung.Load())
		}
		// The dependency answers new calls again, though it never answers the old ones.
		s.offer("r", 500, 4*second, sleeps(10*ms))
		close(never)
		if late := s.between(7*second, time.Hour); late.refused > 0 {
			t.Errorf("2 s after the recovery: %+v", late)
		}
	})
}

func TestMaxCallsBoundsARouteOfWhichNothingIsKnown(t *testing.T) {
	l := newLimiter(t, Config{MaxCalls: 2}, Options{})
	var calls [4]Call
	for i, want := range []error{nil, nil, ErrOverloaded} {
		if err := calls[i].Admit(t.Context(), l.Route("r")); !errors.Is(err, want) {
			t.Fatalf("call %d: %v", i, err)
		}
	}
	if err := errors.Join(calls[0].Reroute("other"), calls[2].Admit(t.Context(), l.Route("r"))); err != nil {
		t.Fatalf("after one call has moved to another route: %v", err)
	}
	if err := calls[0].Reroute("r"); !errors.Is(err, ErrOverloaded) {
		t.Fatalf("moving to a full route: %v", err)
	}
	for i := range calls {
		calls[i].End()
	}
	if n := l.callsInFlight(); n != 0 {
		t.Errorf("%d calls are left", n)
	}
}

func TestTheZeroConfigurationRefusesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := simulate(t, 0)
		s.Limiter = newLimiter(t, Config{}, Options{})
		s.offer("r", 600, 2*second, pool(2, sleeps(10*ms)))
		s.expectNoRefusal(t)
	})
}
