package overload

import (
	"sync"
	"sync/atomic"
	"time"
)

// scheduler sheds calls when they wait for the CPU.
//
// That wait is over before a handler runs, so neither the number of calls in flight nor
// their duration shows it. It is measured in two steps. Now and then a probe, which is a
// goroutine, goes through the queues that a new request goes through. While that queue is long,
// each call also yields once, and so learns how long it is at that moment.
//
// Once shedding has begun, a call that has waited too long is refused. Calls are therefore
// refused only while others are ready to run, and the CPU never idles because of shedding.
type scheduler struct {
	clock     func() time.Duration
	yield     func() // goes to the back of the scheduler's queue
	roundTrip func() // goes through the network poller's queue, and then the scheduler's

	nextProbe      atomic.Int64
	probeBegan     atomic.Int64 // zero unless a probe is under way
	probeWait      atomic.Int64 // of the last one that has returned
	congestedUntil atomic.Int64 // until then, every call is judged

	mu            sync.Mutex    // guards the rest
	lateSince     time.Duration // since then, every call has waited longer than the target; or zero
	lastLate      time.Duration
	longSince     time.Duration // from then to lastLong, waits of half of max-wait have followed each other
	lastLong      time.Duration
	demand        demand
	sheddingSince time.Duration
	sheddingUntil time.Duration
	floorDue      time.Duration // from then on, the floor admits another call
}

const (
	probeInterval = 25 * time.Millisecond
	// congestionHold bridges the moments at which a long queue happens to look short.
	congestionHold = 250 * time.Millisecond

	// The floor is admitted however long the wait is, since the CPU may be taken by
	// background work, which shedding does nothing to relieve.
	floorPerSecondAndCPU = 20
	floorBurst           = 500 * time.Millisecond
)

// slowWait is the wait from which the scheduler counts as congested.
func slowWait(maxWait time.Duration) time.Duration { return targetWait(maxWait) / 2 }

// mustJudge reports whether a call that arrives now may have waited.
func (s *scheduler) mustJudge(now, maxWait time.Duration) bool {
	s.probeIfDue(now, maxWait)
	return s.probeAge(now) >= slowWait(maxWait) || s.isCongested(now)
}

// mustYield reports whether such a call has to measure its own wait. That puts it behind all
// background work once more, which would make a queue out of load that can be served.
func (s *scheduler) mustYield(now time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return now < s.sheddingUntil || s.lastLong != 0 && now < s.lastLong+congestionHold
}

func (s *scheduler) isCongested(now time.Duration) bool { return int64(now) < s.congestedUntil.Load() }

// isProbeSlow is isCongested for this very moment.
func (s *scheduler) isProbeSlow(now, maxWait time.Duration) bool {
	return max(s.probeAge(now), time.Duration(s.probeWait.Load())) >= slowWait(maxWait)
}

// yieldAndJudge reports whether a call that arrives now may run.
func (s *scheduler) yieldAndJudge(now, maxWait, allowed time.Duration) bool {
	// The call has been through the queue once to get here. The last probe is only an estimate
	// of how long that took, so it counts for half.
	earlier := time.Duration(s.probeWait.Load()) / 2
	s.yield()
	after := s.clock()
	wait := max(after-now, s.probeAge(after))
	s.noteWait(after, wait, maxWait)
	return s.judge(after, earlier, wait, maxWait, allowed)
}

// judgeByProbe is yieldAndJudge for a call that is not to yield. It sees only a long queue,
// such as that of many connections in the kernel.
func (s *scheduler) judgeByProbe(now, maxWait, allowed time.Duration) bool {
	wait := s.probeAge(now)
	s.noteWait(now, wait, maxWait)
	return s.judge(now, 0, wait, maxWait, allowed)
}

func (s *scheduler) probeIfDue(now, maxWait time.Duration) {
	if int64(now) < s.nextProbe.Load() || s.probeBegan.Load() != 0 || !s.probeBegan.CompareAndSwap(0, int64(now)) {
		return
	}
	s.nextProbe.Store(int64(now + probeInterval))
	go func() { // it waits for nothing but its turn to run
		s.roundTrip()
		after := s.clock()
		s.noteWait(after, after-now, maxWait)
		s.probeWait.Store(int64(after - now))
		s.probeBegan.Store(0)
	}()
}

// probeAge is how long the probe under way has waited. A call that runs before the probe
// was queued before it, and so has waited at least as long.
func (s *scheduler) probeAge(now time.Duration) time.Duration {
	if began := s.probeBegan.Load(); began != 0 {
		return now - time.Duration(began)
	}
	return 0
}

func (s *scheduler) noteWait(now, wait, maxWait time.Duration) {
	if wait >= slowWait(maxWait) {
		s.congestedUntil.Store(int64(now + congestionHold))
	}
	if wait >= maxWait/2 {
		s.mu.Lock()
		defer s.mu.Unlock()
		if began := now - wait; s.lastLong == 0 || began > s.lastLong+congestionHold {
			s.longSince = began
		}
		s.lastLong = now
	}
}

// judge reports whether a call may run that has waited for so long, before and after it yielded.
func (s *scheduler) judge(now, earlier, wait, maxWait, allowed time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.demand.reviewIfDue(now, s.sheddingSince, maxWait)
	onTime := wait <= targetWait(maxWait)+allowed
	if onTime {
		s.lateSince = 0
	}
	admitted := onTime || !s.shedsLateCall(now, earlier, wait, maxWait) || now >= s.floorDue
	if admitted {
		s.spendFloor(now)
	}
	s.demand.count(admitted, onTime)
	return admitted
}

// shedsLateCall begins or prolongs the shedding, if a call that has waited past the target calls for it.
func (s *scheduler) shedsLateCall(now, earlier, wait, maxWait time.Duration) bool {
	if s.lateSince == 0 || now-s.lastLate > wait+congestionHold {
		s.lateSince = now
	}
	s.lastLate = now
	if earlier+wait > maxWait {
		s.demand.noteTooLong(now)
	}
	if s.demand.relaxed {
		return false
	}
	if now >= s.sheddingUntil {
		if !s.isOverloaded(now, maxWait) {
			return false
		}
		s.sheddingSince = now
	}
	s.sheddingUntil = now + calmPeriod
	return true
}

// isOverloaded reports whether there is a queue that is both long and lasting.
func (s *scheduler) isOverloaded(now, maxWait time.Duration) bool {
	// Calls come in batches, and the first of each waits little.
	tooLong := now-s.demand.lastTooLong < maxWait
	// One long wait can be a pause of the whole process, a few can be a burst of healthy calls,
	// such as clients that all connect at once, and a busy program always has short ones.
	return tooLong && now-s.lateSince >= maxWait/4 && s.lastLong-s.longSince >= maxWait*3/2
}

func (s *scheduler) isShedding(now time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return now < s.sheddingUntil
}

// spendFloor counts an admitted call, so that the floor adds nothing while enough are.
func (s *scheduler) spendFloor(now time.Duration) {
	if now < s.sheddingUntil {
		s.floorDue = min(max(s.floorDue, now-floorBurst), now) + intervalPerCPU(floorPerSecondAndCPU)
	}
}
