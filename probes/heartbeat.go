package probes

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// Heartbeat is a liveness check that fails when a loop stops turning. It is
// paused until its first beat, so a slow start cannot fail it.
type Heartbeat struct {
	gate  *Gate
	limit time.Duration
	epoch time.Time
	last  atomic.Int64 // the latest beat, in nanoseconds since epoch
	armed atomic.Bool  // timer is counting, and the gate is open

	mu    sync.Mutex // guards timer, and orders changes to armed and the gate
	timer *time.Timer
}

// Heartbeat adds a heartbeat that is down once it has been silent for limit.
// With a limit of zero it never is.
func (r *Registry) Heartbeat(name string, limit time.Duration) (*Heartbeat, error) {
	if limit < 0 {
		return nil, fmt.Errorf("probes: heartbeat %q has the negative limit %v", name, limit)
	}
	gate, err := r.add(Result{Name: name, Kind: Liveness})
	if err != nil {
		return nil, err
	}
	return &Heartbeat{gate: gate, limit: limit, epoch: time.Now()}, nil
}

// Beat records a sign of life. Except after a pause or a silence, it takes no
// lock and allocates nothing.
func (h *Heartbeat) Beat() {
	if h.limit == 0 {
		return
	}
	h.last.Store(int64(time.Since(h.epoch)))
	if h.armed.Load() {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.arm(h.limit)
}

// Pause excuses silence until the next beat. A service defers it in Run, and
// calls it before waiting for something that may rightly take for ever.
func (h *Heartbeat) Pause() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.armed.Store(false)
	if h.timer != nil {
		h.timer.Stop()
	}
	h.gate.Open()
}

// Remove takes the check out of the registry and frees its name.
func (h *Heartbeat) Remove() {
	h.Pause()
	h.gate.Remove()
}

func (h *Heartbeat) arm(wait time.Duration) {
	h.armed.Store(true)
	h.gate.Open()
	if h.timer == nil {
		h.timer = time.AfterFunc(wait, h.expire)
		return
	}
	h.timer.Reset(wait)
}

func (h *Heartbeat) expire() {
	h.mu.Lock()
	defer h.mu.Unlock()
	// Disarm before reading last: a concurrent beat is either seen here or
	// finds the heartbeat disarmed.
	if !h.armed.Swap(false) {
		return
	}
	if left := h.limit - (time.Since(h.epoch) - time.Duration(h.last.Load())); left > 0 {
		h.arm(left)
		return
	}
	h.gate.Close(fmt.Sprintf("silent for more than %v", h.limit))
}
