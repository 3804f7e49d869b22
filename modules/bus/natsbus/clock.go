package natsbus

import (
	"sync"
	"time"
)

// clockDrift is a generous bound on how far two clocks run apart: one part in this many.
const clockDrift = 1000

// brokerClock tells the broker's time, so that a delay is right however wrong this machine's
// clock is. It keeps the answer that came fastest, and counts on from there on the monotonic clock.
type brokerClock struct {
	mu              sync.Mutex // guards the rest
	told            time.Time  // the broker's time at some moment between asked and answered
	asked, answered time.Time
}

func (c *brokerClock) note(told, asked, answered time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	uncertainty := c.answered.Sub(c.asked) + asked.Sub(c.answered)/clockDrift
	// The broker's clock may have been set, or another server may have taken over.
	contradicts := told.Before(c.told.Add(asked.Sub(c.answered))) || told.After(c.told.Add(answered.Sub(c.asked)))
	if c.told.IsZero() || contradicts || answered.Sub(asked) <= uncertainty {
		c.told, c.asked, c.answered = told, asked, answered
	}
}

// at returns the bounds of the broker's time at a moment of this process's.
func (c *brokerClock) at(moment time.Time) (earliest, latest time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.told.Add(moment.Sub(c.answered)), c.told.Add(moment.Sub(c.asked))
}
