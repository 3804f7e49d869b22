package overload

import (
	"math"
	"runtime"
	"time"
)

// surge reports whether calls are filling their handlers while the CPU is congested. If each
// needs the CPU many times, they all advance together and hardly any completes, so there is no
// trend to see until it is too late.
func (r *Route) surge(w window, maxWait time.Duration) (rate float64, found bool) {
	previous, full := r.lastSurge, r.isNearlyFull(w.inFlight)
	if w.end-previous.end < maxWait/4 && !full {
		return 0, false
	}
	w.inFlight -= r.yielding.Load()
	r.lastSurge, rate = w, w.rateSince(previous)
	r.recentRate = max(rate, r.recentRate*math.Exp(-float64(w.end-previous.end)/float64(2*maxWait)))
	if w.inFlight < max(minPileUp, previous.inFlight*5/4) {
		r.growingSince = w.end
	}
	switch {
	case !r.isCrowdingCPU(w, maxWait):
		r.crowdedSince = 0
	case r.crowdedSince == 0:
		r.crowdedSince = w.end
	case w.end-r.crowdedSince > 2*max(r.quickest, r.usual):
		return r.recentRate, true
	}
	if w.inFlight < minStall || !r.limiter.scheduler.isCongested(w.end) {
		return 0, false
	}
	if full { // there is no room left to wait until the calls are known to be quick
		return rate, areTooMany(w.inFlight, rate, r.unloaded, maxWait)
	}
	if !r.limiter.scheduler.isProbeSlow(w.end, maxWait) { // then they wait for something else
		return 0, false
	}
	// A burst of healthy calls looks the same until the first of them have had time to complete.
	// So does a short pause of a dependency, unless the throughput before it counts too.
	latency := max(r.quickest, r.usual)
	return rate, latency > 0 && w.end-r.growingSince > 2*latency && areTooMany(w.inFlight, r.recentRate, latency, maxWait)
}

// isCrowdingCPU reports whether the calls in the handlers are ready to run, and have far more than
// max-wait of work before them. Where each is dear, they are too many long before they are a thousand.
func (r *Route) isCrowdingCPU(w window, maxWait time.Duration) bool {
	s := &r.limiter.scheduler
	return w.inFlight >= minPileUp && s.isProbeSlow(w.end, maxWait) &&
		areTooMany(w.inFlight, r.recentRate, r.quickest, maxWait) &&
		time.Duration(w.inFlight)*r.quickest > 2*maxWait*time.Duration(runtime.GOMAXPROCS(0)) &&
		s.runnable() >= w.inFlight*3/4
}

// areTooMany reports whether calls would need far longer than max-wait at the given throughput.
func areTooMany(calls int64, rate float64, latency, maxWait time.Duration) bool {
	return float64(calls) > rate*(2*maxWait+4*latency).Seconds()
}

// isNearlyFull reports whether so many calls come close to max-calls or to the memory limit.
func (r *Route) isNearlyFull(calls int64) bool {
	if calls < minStall {
		return false
	}
	most := callsThatFitInMemory()
	if maxCalls := r.limiter.config.Current().MaxCalls; maxCalls > 0 {
		most = min(most, int64(maxCalls))
	}
	return calls >= most*9/10
}
