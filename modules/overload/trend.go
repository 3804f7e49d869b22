package overload

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// trend tells a route that is saturated from one that is only slow or busy.
//
// No single latency or number of calls can do that. But only behind a saturated dependency
// does latency rise step after step while throughput stays level. A pause, or a dependency
// that has become slower, makes one step. Healthy calls of varied length take longer and
// longer to return after a cold start too, but their throughput grows meanwhile.
type trend struct {
	// steps begins with the window of the lowest latency. Each later one had a latency that
	// was clearly above that of the one before, so there are never more than a few dozen.
	steps []window
	// lastUnordered is the latest window that was not ordered.
	lastUnordered   window
	unorderedInARow int
}

const (
	stepFactor = 1.25
	minStep    = 5 * time.Millisecond
	// A latency below this share of the last step's ends the trend.
	fallFactor = 0.5
	// A latency above this multiple of the last step's is a jump, and no part of a steady rise.
	jumpFactor = 2.5

	// A pile-up is at least minSteps steps, which together multiply the latency by minRise.
	minSteps = 3
	minRise  = 2.5

	// levelFactor is how much throughput may vary, and still be level.
	levelFactor = 1.3
	// minOrdered is how many calls in a row show that a queue is served in order.
	minOrdered = 12
)

// baseline is the mean latency before the trend began.
func (t *trend) baseline() time.Duration { return t.steps[0].mean }

// samplesNeeded is how many calls the next window must have. The median of calls that wait
// in no order is noisy, and a chance fall would end the trend.
func (t *trend) samplesNeeded() int64 {
	if len(t.steps) > 1 && t.unorderedInARow > 2 && t.lastUnordered.inFlight >= minPileUp {
		return maxSamples
	}
	return 4
}

// pileUp adds a window, and reports whether calls are piling up, and at what throughput.
func (t *trend) pileUp(w window, maxWait time.Duration) (rate float64, found bool) {
	if w.ordered {
		t.unorderedInARow = 0
	} else {
		t.lastUnordered = w
		t.unorderedInARow++
	}
	if len(t.steps) == 0 {
		t.steps = append(t.steps, w)
		return 0, false
	}
	last := t.steps[len(t.steps)-1].median
	switch {
	case w.median <= t.steps[0].median || w.median < scale(last, fallFactor):
		t.steps = append(t.steps[:0], w)
	case w.median > max(scale(last, jumpFactor), last+minStep):
		t.steps = append(t.steps[:1], w)
	case w.median >= max(scale(last, stepFactor), last+minStep):
		t.steps = append(t.steps, w)
	}
	if w.inFlight < minPileUp || w.median-t.steps[0].median < targetWait(maxWait) {
		return 0, false
	}
	// The first step is left out, since throughput was still rising to its ceiling then.
	for first := 1; first+minSteps < len(t.steps); first++ {
		if rate, found := t.saturatedSince(t.steps[first:], w, maxWait); found {
			return rate, true
		}
	}
	return 0, false
}

// saturatedSince compares the two halves of the time from the first of steps to w.
func (t *trend) saturatedSince(steps []window, w window, maxWait time.Duration) (rate float64, found bool) {
	first, inner := steps[0], steps[1:len(steps)-1]
	if w.median < scale(first.median, minRise) {
		return 0, false
	}
	half := (first.end + w.end) / 2
	middle := slices.MinFunc(inner, func(a, b window) int { return cmp.Compare((a.end - half).Abs(), (b.end - half).Abs()) })
	rate = w.rateSince(first)
	speedUp := w.rateSince(middle) / middle.rateSince(first)
	ordered := t.lastUnordered.end < middle.end && w.completed-t.lastUnordered.completed >= minOrdered

	if w.inFlight < 2*first.inFlight {
		// Callers that wait for their replies keep a queue at one length. There is no hurry
		// then, and a burst that is already draining needs no shedding at all.
		draining := float64(w.inFlight) < 0.9*float64(max(first.inFlight, middle.inFlight))
		level := speedUp < levelFactor && 1/speedUp < levelFactor
		return rate, ordered && level && !draining && w.median-t.baseline() > maxWait*3/2
	}

	// The queue keeps growing, so what counts is the wait of a call that joins it now.
	wait := time.Duration(float64(w.inFlight)/rate*float64(time.Second)) - t.baseline()
	if ordered { // which is evidence too, so a rough measure of the throughput will do
		return rate, wait > maxWait && speedUp < levelFactor*levelFactor
	}
	// Otherwise the throughput must be level beyond what chance can explain. A count of n
	// random events has a relative error of one over the root of n.
	chance := math.Sqrt(1/float64(middle.completed-first.completed) + 1/float64(w.completed-middle.completed))
	level := speedUp*math.Exp(3*chance) < levelFactor
	steady := w.growthSince(middle)*levelFactor >= middle.growthSince(first)
	return rate, wait > maxWait && level && steady
}

// growthSince returns by how many the calls in flight have grown in a second.
func (w window) growthSince(earlier window) float64 {
	return float64(w.inFlight-earlier.inFlight) / (w.end - earlier.end).Seconds()
}

func scale(d time.Duration, factor float64) time.Duration { return time.Duration(float64(d) * factor) }
