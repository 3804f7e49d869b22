package probes

import (
	"slices"
	"sync"
)

const historyCapacity = 256

// History returns the latest 256 changes of [Status] of the gates, heartbeats and
// polled checks, oldest first. It leaves out changes to and from a waiting result,
// such as a check's first.
func (r *Registry) History() []Result {
	h := &r.history
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Concat(h.ring[h.oldest:], h.ring[:h.oldest])
}

type history struct {
	mu     sync.Mutex // guards the rest
	ring   []Result
	oldest int
}

func (h *history) add(change Result) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.ring) < historyCapacity {
		h.ring = append(h.ring, change)
		return
	}
	h.ring[h.oldest] = change
	h.oldest = (h.oldest + 1) % historyCapacity
}
