package bus

import "sync"

// maxRecent bounds each of the two maps of a recent.
const maxRecent = 100_000

// recent remembers the messages that this process has sent back for a retry. When one comes
// straight back, the bus knows that no process died with it, and often need not ask the broker
// for its tries. That keeps a long outage cheap, and keeps the count when the broker has no room
// for it. Forgetting an entry is always safe.
type recent struct {
	mu sync.Mutex // guards the rest
	// Messages that another process finishes never come back. When newer is full it replaces
	// older, which drops them.
	newer, older map[uint64]lastTry // by sequence
}

type lastTry struct {
	attempt  int
	tries    Tries
	recorded bool // the broker has a record for the message
}

func (r *recent) put(d *delivery, tries Tries, recorded bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.newer == nil || len(r.newer) >= maxRecent {
		r.older, r.newer = r.newer, map[uint64]lastTry{}
	}
	r.newer[d.Sequence] = lastTry{d.Attempt, tries, recorded}
}

// take removes and returns what is known of d's message. failedHere says that the delivery
// before this one ended in this process.
func (r *recent) take(d *delivery) (last lastTry, failedHere bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	last, found := r.newer[d.Sequence]
	if !found {
		last, found = r.older[d.Sequence]
	}
	delete(r.newer, d.Sequence)
	delete(r.older, d.Sequence)
	if len(r.newer)+len(r.older) == 0 { // a map keeps its memory when it is emptied
		r.newer, r.older = nil, nil
	}
	return last, found && last.attempt+1 == d.Attempt
}
