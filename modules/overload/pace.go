package overload

import (
	"context"
	"runtime"
	"sync"
	"time"
)

// pacer slows down callers that call again as soon as they are refused.
//
// Such callers turn any CPU that is free into refusals. But they wait for each reply, so
// spacing the refusals out spaces out their calls. Callers that send on a schedule are not
// slowed by that, and only open more connections. The two look alike, so pacing is tried, and
// is given up for a while if the connections or the queue of refusals grow.
type pacer struct {
	mu       sync.Mutex    // guards the rest
	nextTurn time.Duration // by the limiter's clock
	conns    int64         // that were open when pacing began
	release  chan struct{} // closed when pacing is given up; nil unless it is under way
	offUntil time.Duration
	offFor   time.Duration // the last time; zero if it has not been given up in this overload
	last     time.Duration // of the last refusal

	nextEarlyTurn time.Duration
}

const (
	// pacedRefusals is how many refusals in a second for each CPU go out at once. They take
	// about a tenth of it.
	pacedRefusals = 3000
	// paceBurst is how far refusals may run ahead of that rate.
	paceBurst = 100 * time.Millisecond

	// earlyRefusals is the most early refusals in a second for each CPU. They take about
	// half of it. There is no trial, since the reader of a connection cannot see its backlog.
	earlyRefusals = 60_000
	// minEarlyPause lets a reader work through many refusals between two pauses.
	minEarlyPause = 5 * time.Millisecond

	minPaceOff, maxPaceOff = time.Second, 5 * time.Minute
)

// PaceRefusal is for a server whose refusals cost about as much as its clients' calls do. It
// comes between a refusal and its reply, and returns at once unless callers that call again
// without a pause are flooding the server. Then it waits for at most [RetryAfter].
func (l *Limiter) PaceRefusal(ctx context.Context) {
	wait, release := l.pacer.takeTurn(l.clock(), l.conns.Load())
	if wait <= 0 {
		return
	}
	timer := time.NewTimer(wait)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-release:
	case <-ctx.Done():
	}
}

func (p *pacer) takeTurn(now time.Duration, conns int64) (wait time.Duration, release <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if now-p.last > episodeGap {
		p.offUntil, p.offFor = 0, 0
	}
	p.last = now
	if now < p.offUntil {
		return 0, nil
	}
	if p.nextTurn < now {
		p.nextTurn, p.release = now, nil
	}
	// At this rate, a refusal on every connection is sent within RetryAfter.
	p.nextTurn += min(intervalPerCPU(pacedRefusals), RetryAfter/time.Duration(conns+1))
	wait = p.nextTurn - now - paceBurst
	if wait <= 0 {
		return 0, nil
	}
	if p.release == nil {
		p.release, p.conns = make(chan struct{}), conns
	}
	if wait > RetryAfter || conns > p.conns+p.conns/32+8 {
		close(p.release)
		p.offFor = min(max(2*p.offFor, minPaceOff), maxPaceOff)
		p.nextTurn, p.offUntil = 0, now+p.offFor
		return 0, nil
	}
	return wait, p.release
}

// earlyPause returns how long the reader of a connection waits after an early refusal.
func (p *pacer) earlyPause(now time.Duration) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.nextEarlyTurn = max(p.nextEarlyTurn, now-paceBurst) + intervalPerCPU(earlyRefusals)
	if pause := p.nextEarlyTurn - now; pause >= minEarlyPause {
		return pause
	}
	return 0
}

// intervalPerCPU is the time between events of which each CPU has so many in a second.
func intervalPerCPU(perSecond int) time.Duration {
	return time.Second / time.Duration(perSecond*runtime.GOMAXPROCS(0))
}
