package overload

import (
	"sync"
	"time"
)

// shedding decides which calls are refused for their wait for the CPU.
//
// Once shedding has begun, a call that has waited too long is refused. Calls are therefore
// refused only while others are ready to run, and the CPU never idles because of shedding.
type shedding struct {
	mu           sync.Mutex    // guards the rest
	lateSince    time.Duration // since then, every call has waited longer than the target; or zero
	lastLate     time.Duration
	longSince    time.Duration // from then to lastLong, waits of half of max-wait have followed each other
	lastLong     time.Duration
	demand       demand
	since, until time.Duration // of the latest shedding
	floorDue     time.Duration // from then on, the floor admits another call
}

const (
	// The floor is admitted however long the wait is, since the CPU may be taken by
	// background work, which shedding does nothing to relieve.
	floorPerSecondAndCPU = 20
	floorBurst           = 500 * time.Millisecond
)

func (s *shedding) noteLongWait(now, wait time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if began := now - wait; s.lastLong == 0 || began > s.lastLong+congestionHold || began < s.longSince {
		s.longSince = began
	}
	s.lastLong = now
}

// mustYield reports whether a call that is judged has to measure its own wait. That puts it behind all
// background work once more, which would make a queue out of load that can be served.
func (s *shedding) mustYield(now time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return now < s.until && !s.demand.relaxed
}

// judge reports whether a call may run that has waited for so long.
func (s *shedding) judge(now, wait, maxWait, allowed time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.demand.reviewIfDue(now, s.since, maxWait)
	if now < s.until {
		allowed = max(allowed, s.demand.allowed)
	}
	onTime := wait <= targetWait(maxWait)+allowed
	if onTime {
		s.lateSince = 0
	}
	admitted := onTime || !s.shedsLateCall(now, wait, maxWait) || now >= s.floorDue
	if admitted {
		s.spendFloor(now)
	}
	s.demand.count(admitted, onTime)
	return admitted
}

// shedsLateCall begins or prolongs the shedding, if a call that has waited past the target calls for it.
func (s *shedding) shedsLateCall(now, wait, maxWait time.Duration) bool {
	if s.lateSince == 0 || now-s.lastLate > wait+congestionHold {
		s.lateSince = now
	}
	s.lastLate = now
	if wait > maxWait {
		s.demand.noteTooLong(now)
	}
	if s.demand.relaxed {
		return false
	}
	if now >= s.until {
		if !s.isOverloaded(now, maxWait) {
			return false
		}
		s.floorDue = now                         // it has nothing to make up for yet
		if now-s.until > minTrialDelay*maxWait { // else it only paused for a trial
			s.since, s.demand.allowed = now, 0
		}
	}
	s.until = now + calmPeriod
	return true
}

// isOverloaded reports whether there is a queue that is both long and lasting.
func (s *shedding) isOverloaded(now, maxWait time.Duration) bool {
	// Calls come in batches, and the first of each waits little.
	tooLong := now-s.demand.lastTooLong < maxWait
	// One long wait can be a pause of the whole process, a few can be a burst of healthy calls,
	// such as clients that all connect at once, and a busy program always has short ones.
	return tooLong && now-s.lateSince >= maxWait/4 && s.lastLong-s.longSince >= maxWait*3/2
}

func (s *shedding) lasts(now time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return now < s.until
}

// spendFloor counts an admitted call, so that the floor adds nothing while enough are.
func (s *shedding) spendFloor(now time.Duration) {
	if now < s.until {
		s.floorDue = min(max(s.floorDue, now-floorBurst), now) + intervalPerCPU(floorPerSecondAndCPU)
	}
}
