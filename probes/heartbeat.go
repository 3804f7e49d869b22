package probes

import (
	"fmt"
	"sync/atomic"
	"time"
)

// Heartbeat is a liveness check that fails when a loop stops making progress. It is
// paused until its first beat, so a slow start cannot fail it.
type Heartbeat struct {
	gate  *Gate
	limit time.Duration
	epoch time.Time
	last  atomic.Int64 // the latest beat, in nanoseconds since epoch; or paused
	armed atomic.Bool  // timer is counting
	timer *time.Timer
}

const paused = -1

// Heartbeat adds a heartbeat that is down once it has been silent for limit.
// With a limit of zero it never is.
func (r *Registry) Heartbeat(name string, limit time.Duration) (*Heartbeat, error) {
	if limit < 0 {
		return nil, fmt.Errorf("probes: heartbeat %q has the negative limit %v", name, limit)
	}
	gate, err := r.Add(Result{Name: name, Kind: Liveness})
	if err != nil {
		return nil, err
	}
	h := &Heartbeat{gate: gate, limit: limit, epoch: time.Now()}
	h.timer = time.AfterFunc(time.Hour, h.expire)
	h.timer.Stop()
	return h, nil
}

// SetOwner names the service that the check belongs to. See [Result.Owner].
func (h *Heartbeat) SetOwner(owner string) { h.gate.SetOwner(owner) }

// Beat records progress. While the check is OK it takes no lock and allocates nothing.
func (h *Heartbeat) Beat() {
	if h.limit == 0 {
		return
	}
	h.last.Store(int64(time.Since(h.epoch)))
	h.gate.Open()
	if !h.armed.Load() {
		h.arm(h.limit)
	}
}

// Pause allows silence until the next beat. A service defers it in Run, and
// calls it before waiting for something that may rightly take for ever.
func (h *Heartbeat) Pause() {
	h.last.Store(paused)
	h.gate.Open()
}

// Remove takes the check out of the registry and frees its name.
func (h *Heartbeat) Remove() {
	h.Pause()
	h.timer.Stop()
	h.armed.Store(false)
	h.gate.Remove()
}

func (h *Heartbeat) arm(wait time.Duration) {
	if !h.armed.Swap(true) {
		h.timer.Reset(wait)
	}
}

func (h *Heartbeat) expire() {
	// Disarm before reading last: a concurrent beat is either seen here or finds
	// the heartbeat disarmed.
	h.armed.Store(false)
	for {
		last := h.last.Load()
		if last == paused {
			h.gate.Open()
			return
		}
		silence := time.Since(h.epoch) - time.Duration(last)
		if silence < h.limit {
			h.gate.Open()
			h.arm(h.limit - silence)
			return
		}
		h.gate.Close(fmt.Sprintf("silent for more than %v", h.limit))
		// If a beat or a pause came meanwhile, closing the gate was wrong: look again.
		if h.last.Load() == last {
			return
		}
	}
}
