package lifecycle

import (
	"context"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// EventKind is what happened.
type EventKind uint8

// The kinds of event. The controller itself has Started, Ready, Stopping and
// Stopped; a service has all but Stopping.
const (
	EventStarted    EventKind = iota // a generation, or the start, began
	EventReady                       // it came up, after Duration
	EventFailed                      // it failed with Err
	EventRestarting                  // the next generation follows in Duration, which is zero on request
	EventGaveUp                      // no generation follows Err
	EventStopping                    // the stop began, because of Err
	EventStopped                     // it stopped when asked, after Duration; Err says if that failed
	EventAbandoned                   // it had not stopped after Duration
)

var eventNames = []string{"started", "ready", "failed", "restarting", "gave up", "stopping", "stopped", "abandoned"}

func (k EventKind) String() string { return eventNames[k] }

// MarshalText gives the name of k.
func (k EventKind) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// UnmarshalText reads what MarshalText wrote.
func (k *EventKind) UnmarshalText(text []byte) error { return parseName(k, eventNames, text) }

// Event is one step in the life of a controller, a service or a child.
type Event struct {
	Kind       EventKind
	Time       time.Time
	Service    string // empty for the controller itself
	Child      string // set for a child of Service; nested names are joined by "/"
	Generation int    // from 1
	Failures   int    // consecutive failures so far
	Duration   time.Duration
	Err        error
	Lost       int // how many events just before this one the reader was too slow for
}

// Events returns the events of the controller and all its supervisors, in order,
// from this call until ctx ends. A reader that falls more than 4,096 events behind
// loses the oldest and is told in [Event.Lost]; it never delays a service.
func (c *Controller) Events(ctx context.Context) iter.Seq[Event] {
	r := c.stream.subscribe(childRoutine, readerCapacity)
	context.AfterFunc(ctx, r.close)
	return r.all
}

// History returns the latest 256 events of the controller and its services, and the
// latest 256 of children, oldest first. It leaves out the uneventful starts and stops
// of children.
func (c *Controller) History() []Event {
	c.stream.mu.Lock()
	all := slices.Concat(c.history[0].held(), c.history[1].held())
	c.stream.mu.Unlock()
	slices.SortStableFunc(all, func(a, b Event) int { return a.Time.Compare(b.Time) })
	return all
}

// remember keeps children's events apart, since the failure of one service can bring
// on thousands of them, and must not be crowded out. Nothing may be publishing yet.
func (s *stream) remember() [2]*reader {
	own, children := s.subscribe(routine, historyCapacity), s.subscribe(notable, historyCapacity)
	own.skipsChildren, children.skipsOwn = true, true
	return [2]*reader{own, children}
}

const (
	readerCapacity  = 4096
	historyCapacity = 256
	slowStop        = time.Second
)

// weight lets a reader pass over routine events, so that they cost nothing to
// publish and cannot crowd a failure out of its buffer.
type weight uint8

const (
	childRoutine weight = iota
	routine
	notable
)

func (u *unit) emit(kind EventKind, err error, d time.Duration) {
	w := notable
	switch {
	case kind == EventReady && u.past != nil && u.past.restarts > 0:
	case kind == EventStarted, kind == EventReady, kind == EventStopped && err == nil && d < slowStop:
		w = routine
		if u.node == nil {
			w = childRoutine
		}
	}
	if u.node != nil {
		u.node.time(kind, d)
		u.scope.controller.report() // or a reader could find the probes behind the event
	}
	if u.scope.stream.wanted[w].Load() > 0 {
		u.publish(kind, err, d, w)
	}
}

//go:noinline
func (u *unit) publish(kind EventKind, err error, d time.Duration, w weight) {
	// Inlined, the Event would enlarge the stack of every child that calls ready.
	u.scope.stream.publish(u.event(kind, err, d), w)
}

func (u *unit) event(kind EventKind, err error, d time.Duration) Event {
	e := Event{Kind: kind, Generation: int(u.number), Duration: d, Err: err}
	e.Service, e.Child = u.scope.names(u.name)
	if u.past != nil {
		e.Failures = u.past.streak
	}
	return e
}

// stream hands events to readers.
type stream struct {
	wanted [notable + 1]atomic.Int32 // how many readers take each weight

	mu      sync.Mutex // guards readers and their buffers, and orders events
	readers []*reader
}

// reader buffers events for one consumer, dropping the oldest when full.
type reader struct {
	stream   *stream
	least    weight
	capacity int

	skipsOwn, skipsChildren bool

	ring    []Event
	first   int
	lost    int
	closed  bool
	arrived signal
	waiting bool   // the consumer has dealt with all that it has taken
	idle    signal // of waiting
}

func (s *stream) subscribe(least weight, capacity int) *reader {
	r := &reader{stream: s, least: least, capacity: capacity}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readers = append(s.readers, r)
	s.count(least, 1)
	return r
}

func (s *stream) count(least weight, by int32) {
	for w := least; w <= notable; w++ {
		s.wanted[w].Add(by)
	}
}

func (s *stream) publish(e Event, w weight) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e.Time = time.Now()
	for _, r := range s.readers {
		switch {
		case w < r.least, r.skipsOwn && e.Child == "", r.skipsChildren && e.Child != "":
			continue
		case len(r.ring) < r.capacity:
			r.ring = append(r.ring, e)
		default:
			r.ring[r.first] = e
			r.first = (r.first + 1) % r.capacity
			r.lost++
		}
		r.arrived.notify()
	}
}

// close ends the subscription; what is buffered can still be read.
func (r *reader) close() {
	s := r.stream
	s.mu.Lock()
	defer s.mu.Unlock()
	if !r.closed {
		r.closed = true
		s.readers = slices.DeleteFunc(s.readers, func(other *reader) bool { return other == r })
		s.count(r.least, -1)
		r.arrived.notify()
	}
}

func (r *reader) held() []Event { return slices.Concat(r.ring[r.first:], r.ring[:r.first]) }

// take waits for events and empties the buffer. It gives none once closed.
func (r *reader) take() []Event {
	mu := &r.stream.mu
	mu.Lock()
	defer mu.Unlock()
	r.waiting = true
	r.idle.notify()
	_ = r.arrived.await(context.Background(), mu, func() bool { return len(r.ring) > 0 || r.closed })
	r.waiting = false
	events := r.held()
	if len(events) > 0 {
		events[0].Lost = r.lost
	}
	clear(r.ring)
	r.ring, r.first, r.lost = r.ring[:0], 0, 0
	return events
}

func (r *reader) all(yield func(Event) bool) {
	defer r.close()
	for events := r.take(); len(events) > 0; events = r.take() {
		for _, e := range events {
			if !yield(e) {
				return
			}
		}
	}
}
