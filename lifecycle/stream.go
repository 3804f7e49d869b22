package lifecycle

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// importance lets a reader leave out routine events, so that they cost nothing to
// publish and cannot push a failure out of its buffer.
type importance uint8

const (
	childRoutine importance = iota // the ordinary start or stop of a child
	routine                        // that of a controller's service
	notable
)

// eventStream hands events to readers.
type eventStream struct {
	wanted [notable + 1]atomic.Int32 // how many readers take each importance

	mu      sync.Mutex // guards readers and their buffers, and orders events
	readers []*eventReader
}

// eventReader buffers events for one consumer, dropping the oldest when full.
type eventReader struct {
	stream   *eventStream
	least    importance
	accepts  func(Event) bool // nil accepts all
	capacity int

	ring     []Event
	oldest   int
	lost     int // since the buffer was last emptied
	received int
	closed   bool
	arrived  notifier
}

func (s *eventStream) subscribe(least importance, capacity int, accepts func(Event) bool) *eventReader {
	r := &eventReader{stream: s, least: least, accepts: accepts, capacity: capacity}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readers = append(s.readers, r)
	s.countReader(least, 1)
	return r
}

func (s *eventStream) countReader(least importance, by int32) {
	for level := least; level <= notable; level++ {
		s.wanted[level].Add(by)
	}
}

func (s *eventStream) publish(e Event, level importance) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e.Time = time.Now()
	for _, r := range s.readers {
		if level >= r.least && (r.accepts == nil || r.accepts(e)) {
			r.add(e)
		}
	}
}

func (r *eventReader) add(e Event) {
	if len(r.ring) < r.capacity {
		r.ring = append(r.ring, e)
	} else {
		r.ring[r.oldest] = e
		r.oldest = (r.oldest + 1) % r.capacity
		r.lost++
	}
	r.received++
	r.arrived.notify()
}

// total returns how many events the reader has been given, lost ones included.
func (r *eventReader) total() int {
	r.stream.mu.Lock()
	defer r.stream.mu.Unlock()
	return r.received
}

// close ends the subscription. What is buffered can still be read.
func (r *eventReader) close() {
	s := r.stream
	s.mu.Lock()
	defer s.mu.Unlock()
	if !r.closed {
		r.closed = true
		s.readers = slices.DeleteFunc(s.readers, func(other *eventReader) bool { return other == r })
		s.countReader(r.least, -1)
		r.arrived.notify()
	}
}

func (r *eventReader) buffered() []Event { return slices.Concat(r.ring[r.oldest:], r.ring[:r.oldest]) }

// take waits for events and empties the buffer. It returns none once the reader is
// closed and empty.
func (r *eventReader) take() []Event {
	mu := &r.stream.mu
	mu.Lock()
	defer mu.Unlock()
	_ = r.arrived.await(context.Background(), mu, func() bool { return len(r.ring) > 0 || r.closed })
	events := r.buffered()
	if len(events) > 0 {
		events[0].Lost = r.lost
	}
	clear(r.ring)
	r.ring, r.oldest, r.lost = r.ring[:0], 0, 0
	return events
}

func (r *eventReader) all(yield func(Event) bool) {
	defer r.close()
	for events := r.take(); len(events) > 0; events = r.take() {
		for _, e := range events {
			if !yield(e) {
				return
			}
		}
	}
}
