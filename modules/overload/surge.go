package overload

import "time"

// surge reports whether calls that are known to be quick are filling their handlers while the
// CPU is congested. If each needs the CPU many times, they all advance together and hardly any
// completes, so there is no trend to see until it is too late.
func (r *Route) surge(w window, maxWait time.Duration) (rate float64, found bool) {
	previous := r.lastSurge
	if w.end-previous.end < maxWait/4 {
		return 0, false
	}
	w.inFlight -= r.yielding.Load()
	r.lastSurge, rate = w, w.rateSince(previous)
	if r.quickest == 0 || w.inFlight < minStall || w.inFlight < previous.inFlight*5/4 || !r.limiter.scheduler.isCongested(w.end) {
		return 0, false
	}
	return rate, float64(w.inFlight) > rate*(2*maxWait+4*r.quickest).Seconds()
}
