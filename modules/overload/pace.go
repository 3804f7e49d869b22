package overload

import (
	"runtime"
	"sync"
	"time"
)

// pacer keeps early refusals from taking all of the CPU.
//
// Callers that call again as soon as they are refused turn any CPU that is free into refusals.
// But they wait for each reply, so spacing the refusals out spaces out their calls. Calls that
// are sent on a schedule queue in their client instead, and the server cannot tell the two
// apart. So the rate is one at which refusals would soon starve the work anyway.
type pacer struct {
	mu       sync.Mutex    // guards nextTurn
	nextTurn time.Duration // by the limiter's clock
}

const (
	// earlyRefusals is the most early refusals in a second for each CPU. They take about half of it.
	earlyRefusals = 60_000
	// paceBurst is how far refusals may run ahead of that rate.
	paceBurst = 100 * time.Millisecond
	// minPause lets a reader work through many refusals between two pauses.
	minPause = 5 * time.Millisecond
)

// pause returns how long the reader of a connection waits after an early refusal.
func (p *pacer) pause(now time.Duration) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.nextTurn = max(p.nextTurn, now-paceBurst) + intervalPerCPU(earlyRefusals)
	if pause := p.nextTurn - now; pause >= minPause {
		return pause
	}
	return 0
}

// intervalPerCPU is the time between events of which each CPU has so many in a second.
func intervalPerCPU(perSecond int) time.Duration {
	return time.Second / time.Duration(perSecond*runtime.GOMAXPROCS(0))
}
