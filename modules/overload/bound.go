package overload

import (
	"math"
	"time"
)

// bound is the limit on the calls in flight of a route whose calls have piled up.
//
// By Little's law, calls in flight are throughput times latency. The limit is therefore the
// throughput times the latency that is wanted, which leaves a short queue: enough to keep
// the dependency busy, and to show when it can do more.
type bound struct {
	since    time.Duration
	baseline time.Duration // the route's latency without a queue
	rate     float64       // completed calls in a second, smoothed
	latency  time.Duration // their mean, smoothed
	limit    float64

	// cut is the state from which the limit has been falling. Its end is zero if it is not.
	cut struct {
		end, latency time.Duration
		limit        float64
	}
}

const (
	// minLimit is the floor of calls that a route admits.
	minLimit = 4
	// rateSmoothing is the least time over which the throughput is averaged.
	rateSmoothing = 250 * time.Millisecond
)

func newBound(now, baseline time.Duration, rate float64, queue time.Duration) *bound {
	b := &bound{since: now, baseline: baseline, rate: rate, latency: baseline}
	b.limit = rate * b.goal(queue).Seconds()
	return b
}

func (b *bound) calls() int64 { return max(minLimit, int64(math.Ceil(b.limit))) }

// goal is the latency that the bound aims for, of which queue is spent waiting.
func (b *bound) goal(queue time.Duration) time.Duration {
	return b.baseline*3/2 + queue
}

func (b *bound) update(w, previous window, queue time.Duration) {
	goal := b.goal(queue)
	// A long queue empties in bursts, between which the throughput only seems to fall.
	weight := min(1, float64(w.end-previous.end)/float64(max(rateSmoothing, goal, 3*queue)))
	b.rate += weight * (w.rateSince(previous) - b.rate)
	b.latency += scale(w.mean-b.latency, min(1, float64(w.completed-previous.completed)/maxSamples))

	wanted := b.rate * goal.Seconds()
	switch {
	case b.latency > goal:
		if b.cutWasUseless(w) {
			b.baseline, wanted, b.cut.end = b.latency, b.cut.limit, 0
			b.rate = wanted / b.latency.Seconds()
		}
		b.limit = wanted
		return
	case max(w.mean, b.latency) < (b.baseline+goal)/2:
		// There is hardly a queue, so whatever is in flight does not hold up new calls.
		wanted = max(wanted, float64(w.inFlight)+max(1, b.rate*(goal-w.mean).Seconds()))
	}
	b.limit, b.cut.end = max(b.limit, wanted), 0
}

// cutWasUseless reports whether the limit has been halved and calls are no faster for it.
// Then they are not waiting for each other: the dependency has become slower for everyone.
func (b *bound) cutWasUseless(w window) bool {
	if w.inFlight > 2*b.calls() { // these were admitted before the bound
		b.cut.end = 0
		return false
	}
	if b.cut.end == 0 || b.latency < scale(b.cut.latency, 0.7) {
		b.cut.end, b.cut.latency, b.cut.limit = w.end, b.latency, float64(b.calls())
		return false
	}
	return b.limit <= max(b.cut.limit/2, minLimit) && w.end-b.cut.end > 2*b.latency
}
