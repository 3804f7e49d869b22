package overload

import (
	"sync/atomic"
	"time"
)

// scheduler measures how long calls wait for the CPU.
//
// That wait is over before a handler runs, so neither the number of calls in flight nor
// their duration shows it. It is measured in two steps. Now and then a probe, which is a
// goroutine, goes through the queues that a new request goes through. While that queue is long,
// each call also yields once, and so learns how long it is at that moment.
type scheduler struct {
	clock     func() time.Duration
	yield     func() // goes to the back of the scheduler's queue
	roundTrip func() // goes through the network poller's queue, and then the scheduler's

	nextProbe      atomic.Int64
	probeBegan     atomic.Int64 // zero unless a probe is under way
	probeWait      atomic.Int64 // of the last one that has returned
	congestedUntil atomic.Int64 // until then, every call is judged

	shedding shedding
}

const (
	probeInterval = 25 * time.Millisecond
	// congestionHold bridges the moments at which a long queue happens to look short.
	congestionHold = 250 * time.Millisecond
)

// slowWait is the wait from which the scheduler counts as congested.
func slowWait(maxWait time.Duration) time.Duration { return targetWait(maxWait) / 2 }

// mustJudge reports whether a call that arrives now may have waited.
func (s *scheduler) mustJudge(now, maxWait time.Duration) bool {
	s.probeIfDue(now, maxWait)
	return s.probeAge(now) >= slowWait(maxWait) || s.isCongested(now)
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
	return s.shedding.judge(after, earlier, wait, maxWait, allowed)
}

// judgeByProbe is yieldAndJudge for a call that is not to yield. It sees only a long queue,
// such as that of many connections in the kernel.
func (s *scheduler) judgeByProbe(now, maxWait, allowed time.Duration) bool {
	wait := s.probeAge(now)
	s.noteWait(now, wait, maxWait)
	return s.shedding.judge(now, 0, wait, maxWait, allowed)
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
		s.shedding.noteLongWait(now, wait)
	}
}
