package overload

import (
	"sync/atomic"
	"time"
)

// screen picks the calls that are refused early, while a route is refusing calls anyway.
//
// A call that would pass the route's limit is among them. The wait for the CPU cannot be judged
// so early. Instead, for each call that is admitted two more go on to be judged, so what is
// admitted can grow quickly, and yet the cost of refusing the others late is in proportion to the
// work that is done. It keeps nothing for a call, so a server may lose one between the screen and Admit.
type screen struct {
	until atomic.Int64 // by the limiter's clock; after it, every call passes
	why   atomic.Int64 // the reason of the last refusal
	debt  atomic.Int64 // calls that have passed, less those that admissions have made up for
	paid  atomic.Int64 // the trial calls have been deducted up to this time
}

const (
	// screenHold is how long the screen outlasts the last call that was judged and refused.
	screenHold = 250 * time.Millisecond
	// maxDebt is how many calls pass before the first is refused early.
	maxDebt            = 512
	passesPerAdmission = 2
	// trialInterval lets calls pass while none is admitted.
	trialInterval = time.Millisecond
)

// RefuseEarly is for a server that can refuse a call much more cheaply before it is able to
// call [Call.Admit]. It reports true, and counts the refusal, only for the excess of a route
// that is refusing calls anyway. Any other call goes on to Admit.
//
// The server calls it as it reads a connection. When refusals alone would take most of the
// CPU, it waits for some milliseconds, which slows down the clients that cause them.
func (r *Route) RefuseEarly() bool {
	s := &r.screen
	until := s.until.Load()
	if until == 0 {
		return false
	}
	now := r.limiter.clock()
	if int64(now) >= until {
		if s.until.CompareAndSwap(until, 0) {
			s.debt.Store(0)
		}
		return false
	}
	r.reviewIfDue(now)
	if why, exceeds := r.exceedsLimit(r.inFlight.Load()+1, r.limiter.config.Current()); exceeds {
		r.noteRefusal(now, why)
	} else if s.letsPass(now) {
		return false
	}
	r.limiter.countRefusal(now, reason(s.why.Load()), earlyCost)
	time.Sleep(r.limiter.pacer.pause(now))
	return true
}

func (s *screen) letsPass(now time.Duration) bool {
	if paid := s.paid.Load(); int64(now)-paid >= int64(trialInterval) && s.paid.CompareAndSwap(paid, int64(now)) {
		s.repay((int64(now) - paid) / int64(trialInterval))
	}
	if s.debt.Load() >= maxDebt {
		return false
	}
	s.debt.Add(1)
	return true
}

func (s *screen) noteRefusal(now time.Duration, why reason) {
	s.why.Store(int64(why))
	s.until.Store(int64(now + screenHold))
}

func (s *screen) repay(calls int64) {
	if debt := s.debt.Load(); debt > 0 {
		s.debt.Add(-min(debt, calls))
	}
}
