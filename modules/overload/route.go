package overload

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Route is the calls that do one kind of work, such as those of one pattern or method. Each
// is judged against its own past, so slow and fast routes can share a server.
//
// A route has no bound but max-calls until its calls pile up. It then gets a bound on its
// calls in flight, which follows its throughput and is lifted when nothing is refused.
type Route struct {
	limiter *Limiter
	name    string

	inFlight    atomic.Int64
	limit       atomic.Int64 // zero unless the route is bounded
	completed   atomic.Int64
	latest      [maxSamples]struct{ began, took atomic.Int64 } // of the completed calls
	yielding    atomic.Int64                                   // those in flight that wait for the CPU, and have not reached their handler
	expiries    expiries
	screen      screen
	lastRefusal atomic.Int64
	nextReview  atomic.Int64
	queuedUntil atomic.Int64 // until then, its queue counts as being in its handlers

	mu           sync.Mutex // guards the rest
	previous     window
	reviewed     int64         // the calls completed at the last review
	lastProgress time.Duration // when a call last completed, or few were in flight
	slowest      time.Duration // of all calls that were sampled
	quickest     time.Duration // the lowest mean latency of any window; zero if there has been none
	unloaded     time.Duration // the same, of the windows in which the CPU was not congested
	usual        time.Duration // the mean latency of the latest of those
	growingSince time.Duration // the last look for a surge at which the calls had not grown fast
	crowdedSince time.Duration // since this look, its calls have crowded the CPU; or zero
	lastSurge    window        // of the last look for a surge; inFlight counts only calls in their handlers
	recentRate   float64       // the highest throughput of those looks, fading with its age
	trend        trend
	bound        *bound // nil unless the route is bounded
}

const (
	reviewInterval = 25 * time.Millisecond
	maxSamples     = 32

	// minPileUp is the fewest calls in flight that count as a pile-up.
	minPileUp = 32
	// minStall is the same for a route on which nothing completes. It is higher because
	// such calls may only be slow, and refusing others saves nothing but memory.
	minStall = 1024
)

// window describes the calls that completed between two reviews.
type window struct {
	end          time.Duration
	completed    int64 // in all, up to the end
	inFlight     int64 // at the end
	median, mean time.Duration
	// ordered is whether the calls began at about one time, as in a queue that is served in
	// order. It is false if some of them began much later, and overtook the others.
	ordered bool
}

// rateSince returns the calls completed in a second, from the end of earlier to that of w.
func (w window) rateSince(earlier window) float64 {
	return float64(w.completed-earlier.completed) / (w.end - earlier.end).Seconds()
}

func (r *Route) refuse(now time.Duration, why reason) error {
	r.noteRefusal(now, why)
	r.limiter.countRefusal(now, why, lateCost)
	return ErrOverloaded
}

func (r *Route) noteRefusal(now time.Duration, why reason) {
	if why == reasonPileUp {
		r.lastRefusal.Store(int64(now))
	}
	r.screen.noteRefusal(now, why)
}

func (r *Route) enter(now time.Duration, cfg Config) error {
	r.reviewIfDue(now)
	if why, exceeds := r.exceedsLimit(r.inFlight.Add(1), cfg); exceeds {
		r.leave()
		return r.refuse(now, why)
	}
	return nil
}

func (r *Route) exceedsLimit(calls int64, cfg Config) (why reason, exceeds bool) {
	if limit := r.limit.Load(); limit > 0 && calls > limit {
		return reasonPileUp, true
	}
	return reasonMaxCalls, cfg.MaxCalls > 0 && calls > int64(cfg.MaxCalls)
}

func (r *Route) leave() { r.inFlight.Add(-1) }

func (r *Route) complete(began time.Duration) {
	now := r.limiter.clock()
	r.reviewIfDue(now)
	slot := &r.latest[r.completed.Add(1)%maxSamples]
	slot.began.Store(int64(began))
	slot.took.Store(int64(now - began))
	r.leave()
}

// reviewIfDue lets one call in each interval do the review, and makes no other wait for it.
func (r *Route) reviewIfDue(now time.Duration) {
	if int64(now) < r.nextReview.Load() || !r.mu.TryLock() {
		return
	}
	defer r.mu.Unlock()
	if int64(now) >= r.nextReview.Load() {
		r.nextReview.Store(int64(now + reviewInterval))
		limit := r.review(now, r.limiter.config.Current().MaxWait)
		if limit > minStall {
			limit = min(limit, callsThatFitInMemory())
		}
		r.limit.Store(limit)
	}
}

// review returns the limit for the next interval, or zero for none.
func (r *Route) review(now, maxWait time.Duration) int64 {
	w := window{end: now, completed: r.completed.Load(), inFlight: r.inFlight.Load()}
	fresh := w.completed - r.previous.completed
	if w.inFlight-r.yielding.Load() > minPileUp {
		r.queuedUntil.Store(int64(now + calmPeriod))
	}
	if r.bound != nil && r.isCalm(w) || maxWait == 0 {
		r.bound, r.trend = nil, trend{}
	}
	if maxWait == 0 {
		return 0
	}

	if w.completed != r.reviewed {
		r.reviewed, r.lastProgress = w.completed, now
	}
	if fresh >= r.trend.samplesNeeded() || fresh > 0 && r.bound != nil {
		r.sample(&w, fresh)
		if r.bound != nil {
			r.bound.update(w, r.previous, r.queueGoal(now, maxWait))
		} else if rate, found := r.trend.pileUp(w, maxWait); found && r.isBeyondChance(w, maxWait) {
			r.setBound(now, r.trend.baseline(), rate, maxWait)
		} else if w.inFlight >= minPileUp && w.median > 2*r.quickest+maxWait && r.limiter.scheduler.shedding.lasts(now) {
			// The overload is beyond doubt. A call that waits for the CPU many times, as between
			// the steps of its work, is slow even when each wait is short.
			r.setBound(now, r.quickest, w.rateSince(r.previous), maxWait)
		}
		r.previous = w
	}
	if rate, found := r.expiries.prevail(w, maxWait); found && r.quickest > 0 {
		r.setBound(now, r.quickest, rate, maxWait)
	}
	if r.bound == nil {
		if w.inFlight < minPileUp {
			r.lastProgress = now
		}
		if rate, found := r.surge(w, maxWait); found {
			r.setBound(now, r.quickest, rate, maxWait)
			return r.bound.calls()
		}
		if w.inFlight < minStall || r.slowest == 0 || now-r.lastProgress < max(2*maxWait, 4*r.slowest) {
			return 0
		}
		r.setBound(now, r.previous.mean, 0, maxWait)
		r.bound.limit = minStall
	}
	// Calls that never return may hold every place, so one more is tried now and then.
	if now-r.lastProgress > maxWait+r.bound.baseline {
		r.lastProgress = now
		return max(r.bound.calls(), w.inFlight+1)
	}
	return r.bound.calls()
}

// isBeyondChance reports whether a rising trend is to be believed. On a congested CPU calls
// complete in bursts, and each lull between two looks like the beginning of a pile-up.
func (r *Route) isBeyondChance(w window, maxWait time.Duration) bool {
	baseline := r.trend.baseline()
	return !r.limiter.scheduler.isCongested(w.end) || w.median-baseline > maxWait || areTooMany(w.inFlight, r.recentRate, baseline, maxWait)
}

// isCalm reports whether the bound is no longer needed. While calls are shed for the CPU,
// the route may be below its limit only because they do not reach it.
func (r *Route) isCalm(w window) bool {
	lastNeeded := max(r.bound.since, time.Duration(r.lastRefusal.Load()))
	return w.inFlight < r.bound.calls() && w.end-lastNeeded > calmPeriod && !r.limiter.scheduler.shedding.lasts(w.end)
}

// awaitCPU lets a call that has entered wait for the CPU. The route may get a bound meanwhile.
func (r *Route) awaitCPU(now, maxWait time.Duration) error {
	l := r.limiter
	if maxWait == 0 || !l.scheduler.mustJudge(now, maxWait) {
		return nil
	}
	allowed := l.flood.wait(now, maxWait)
	// Where the bound sees a queue in the handlers, calls that yielded would only hold its
	// places, and leave the handlers without work.
	if !l.scheduler.shedding.mustYield(now) || r.limit.Load() > 0 && int64(now) < r.queuedUntil.Load() {
		if !l.scheduler.judgeByProbe(now, maxWait, allowed) {
			return r.refuse(now, reasonCPU)
		}
		return nil
	}
	r.yielding.Add(1)
	admitted := l.scheduler.yieldAndJudge(now, maxWait, allowed)
	yielding := r.yielding.Add(-1)
	now = l.clock()
	if !admitted {
		return r.refuse(now, reasonCPU)
	}
	r.reviewIfDue(now)
	if limit := r.limit.Load(); limit > 0 && r.inFlight.Load()-yielding > limit {
		return r.refuse(now, reasonPileUp)
	}
	return nil
}

// queueGoal is the wait that a bound aims for. While the CPU is congested, a call waits for
// that between its steps too, also under a load that can all be served.
func (r *Route) queueGoal(now, maxWait time.Duration) time.Duration {
	forCPU := r.limiter.flood.wait(now, maxWait)
	if r.limiter.scheduler.isCongested(now) {
		forCPU = max(forCPU, maxWait/2)
	}
	return 2*targetWait(maxWait) + forCPU
}

func (r *Route) setBound(now, baseline time.Duration, rate float64, maxWait time.Duration) {
	// A route that began in an overload has never shown its latency without a queue. If
	// its calls really are slower than is assumed here, the bound finds that out.
	if r.limiter.scheduler.isCongested(now) {
		baseline = min(baseline, r.unloaded)
	}
	r.bound = newBound(now, baseline, rate, r.queueGoal(now, maxWait))
	r.crowdedSince = 0
	r.expiries.from.Store(int64(now))
}

// sample fills in the latencies of w, from the latest of its calls.
func (r *Route) sample(w *window, fresh int64) {
	n := min(fresh, maxSamples)
	began, took := make([]time.Duration, n, maxSamples), make([]time.Duration, n, maxSamples)
	var sum time.Duration
	for i := range n {
		slot := &r.latest[(w.completed-i)%maxSamples]
		began[i], took[i] = time.Duration(slot.began.Load()), time.Duration(slot.took.Load())
		sum += took[i]
	}
	slices.Sort(began)
	slices.Sort(took)
	w.median, w.mean = took[n/2], sum/time.Duration(n)
	w.ordered = began[n-1]-began[(n-1)/2] < w.median/3
	r.slowest = max(r.slowest, took[n-1], 1)
	if r.quickest == 0 || w.mean < r.quickest {
		r.quickest = max(w.mean, 1)
	}
	if !r.limiter.scheduler.isCongested(w.end - w.median) {
		r.usual = max(w.mean, 1)
		if r.unloaded == 0 || r.usual < r.unloaded {
			r.unloaded = r.usual
		}
	}
}
