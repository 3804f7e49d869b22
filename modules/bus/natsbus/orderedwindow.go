package natsbus

import (
	"time"

	"github.com/keelson/keelson/modules/bus"
)

const (
	// narrowWindow is how many messages an owner holds while its handlers have enough to do.
	narrowWindow = 1024
	// wideLasts is how long a wider window is kept after it was last needed.
	wideLasts = 2 * time.Second
	// widenPerAck is small, so that the window grows only as far as keys are blocked.
	widenPerAck = 4
)

// orderedWindow decides how many messages the owner of a subscription with OrderBy holds. It
// grows toward Prefetch only to find keys that are not blocked, because each message that is held
// has its deadline extended. The puller's lock guards it.
type orderedWindow struct {
	extra               int
	retriedAt, neededAt time.Time
}

func (w *orderedWindow) size(spec bus.Spec) int {
	return min(spec.Prefetch, max(narrowWindow, spec.Concurrency)+w.extra)
}

// fitOrderedWindow widens the window by step if a handler is idle although the window is nearly
// full. It needs the lock.
func (s *sequencer) fitOrderedWindow(step int) {
	w := &s.width
	if s.working < s.spec.Concurrency && 4*len(s.held) >= 3*s.window {
		w.extra, w.neededAt = min(w.extra+step, s.spec.Prefetch), time.Now()
	} else if time.Since(w.neededAt) > wideLasts {
		w.extra = 0
	}
	s.window = w.size(s.spec)
}
