package overload

import (
	"sync/atomic"
	"time"
)

// expiries counts the calls of a route that their callers gave up.
//
// Once a queue is as long as its callers' deadline, latency can rise no further, and a trend
// that was missed on the way is never seen. Most calls then expire, which shows it too.
type expiries struct {
	from  atomic.Int64 // calls that began earlier were admitted before the present bound
	count atomic.Int64

	previous window // of the last look; the route's lock guards it
}

// longPollFactor times max-wait is where waiting until the caller leaves is taken to be the
// purpose of a call.
const longPollFactor = 25

// abandon ends a call whose caller gave up. It tells neither how long the work takes, nor
// that any was done.
func (r *Route) abandon(began time.Duration) {
	took, maxWait := r.limiter.clock()-began, r.limiter.config.Current().MaxWait
	if took > maxWait && took < longPollFactor*maxWait && int64(began) >= r.expiries.from.Load() {
		r.expiries.count.Add(1)
	}
	r.leave()
}

// prevail reports whether more calls have lately expired than completed, and the throughput meanwhile.
func (e *expiries) prevail(w window, maxWait time.Duration) (rate float64, found bool) {
	if w.end-e.previous.end < maxWait {
		return 0, false
	}
	previous, expired := e.previous, e.count.Swap(0)
	e.previous = w
	return w.rateSince(previous), w.inFlight >= minPileUp && expired >= minPileUp/2 && expired > w.completed-previous.completed
}
