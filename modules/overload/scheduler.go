package overload

import (
	"runtime/metrics"
	"sync/atomic"
	"time"
)

// scheduler measures how long calls wait for the CPU.
//
// That wait is over before a handler runs, so neither the number of calls in flight nor
// their duration shows it. It is measured in two steps. Now and then a probe, which is a
// goroutine, goes through the queues that a new request goes through. While calls are shed,
// each also yields once, and so learns how long the queue is at that moment.
type scheduler struct {
	clock     func() time.Duration
	yield     func()       // goes to the back of the scheduler's queue
	roundTrip func()       // goes through the network poller's queue, and then the scheduler's
	runnable  func() int64 // counts the goroutines in the scheduler's queue

	lastProbe      atomic.Int64 // when it began
	probeBegan     atomic.Int64 // of one that is under way, or zero
	probeWait      atomic.Int64 // of the last one that has returned
	congestedUntil atomic.Int64 // until then, every call is judged

	shedding shedding
}

const (
	probeInterval     = 25 * time.Millisecond
	slowProbeInterval = 100 * time.Millisecond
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
	s.yield()
	after := s.clock()
	wait := max(after-now, s.probeAge(after))
	s.noteWait(after, wait, maxWait)
	return s.shedding.judge(after, wait, maxWait, allowed)
}

// judgeByProbe is yieldAndJudge for a call that is not to yield. It sees only a long queue,
// such as that of many connections in the kernel.
func (s *scheduler) judgeByProbe(now, maxWait, allowed time.Duration) bool {
	wait := s.probeAge(now)
	s.noteWait(now, wait, maxWait)
	if !s.shedding.lasts(now) { // once it refuses calls, the last probe says little of the queue
		wait = max(wait, time.Duration(s.probeWait.Load()))
	}
	return s.shedding.judge(now, wait, maxWait, allowed)
}

// probeIfDue does not wait for a slow probe to return, or a queue that grows would be seen late.
func (s *scheduler) probeIfDue(now, maxWait time.Duration) {
	last, interval := s.lastProbe.Load(), probeInterval
	if s.probeBegan.Load() != 0 {
		interval = slowProbeInterval
	}
	if last != 0 && int64(now-interval) < last || !s.lastProbe.CompareAndSwap(last, int64(now)) {
		return
	}
	s.probeBegan.CompareAndSwap(0, int64(now))
	go func() { // it waits for nothing but its turn to run
		s.roundTrip()
		after := s.clock()
		s.noteWait(after, after-now, maxWait)
		s.probeWait.Store(int64(after - now))
		s.probeBegan.CompareAndSwap(int64(now), 0)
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

func runnableGoroutines() int64 {
	sample := []metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}}
	metrics.Read(sample)
	return int64(sample[0].Value.Uint64())
}
