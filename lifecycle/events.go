package lifecycle

import (
	"context"
	"iter"
	"slices"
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
	r := c.stream.subscribe(childRoutine, readerCapacity, nil)
	context.AfterFunc(ctx, r.close)
	return r.all
}

// History returns, oldest first, the latest 256 events of the controller and its
// services, the latest 256 failures of children, and the latest 256 of their other
// events. It leaves out the uneventful starts and stops of children.
func (c *Controller) History() []Event {
	var all []Event
	c.stream.mu.Lock()
	for _, r := range c.history {
		all = append(all, r.buffered()...)
	}
	c.stream.mu.Unlock()
	slices.SortStableFunc(all, func(a, b Event) int { return a.Time.Compare(b.Time) })
	return all
}

// keepHistory keeps three kinds of event apart. The failure of one service can make
// thousands of children fail and then recover, and each of those would otherwise push
// its cause out of the history.
func (c *Controller) keepHistory() {
	c.history = []*eventReader{
		c.stream.subscribe(routine, historyCapacity, func(e Event) bool { return e.Child == "" }),
		c.stream.subscribe(notable, historyCapacity, func(e Event) bool { return e.Child != "" && e.Err != nil }),
		c.stream.subscribe(notable, historyCapacity, func(e Event) bool { return e.Child != "" && e.Err == nil }),
	}
}

const (
	readerCapacity  = 4096
	historyCapacity = 256
	slowStop        = time.Second
)

// emit publishes an event about the unit, if anyone reads events of its importance.
func (u *unit) emit(kind EventKind, err error, d time.Duration) {
	u.layer.beforeEvent()
	recovered := kind == EventReady && u.record != nil && u.record.restarts > 0
	cleanStop := kind == EventStopped && err == nil && d < slowStop
	level := notable
	if kind == EventStarted || kind == EventReady && !recovered || cleanStop {
		level = u.scope.routineImportance()
	}
	if u.scope.stream.wanted[level].Load() > 0 {
		u.publish(kind, err, d, level)
	}
}

//go:noinline
func (u *unit) publish(kind EventKind, err error, d time.Duration, level importance) {
	// Inlined, the Event would enlarge the stack of every child that calls ready.
	u.scope.stream.publish(u.event(kind, err, d), level)
}

func (u *unit) event(kind EventKind, err error, d time.Duration) Event {
	e := Event{Kind: kind, Generation: int(u.number), Duration: d, Err: err}
	e.Service, e.Child = u.scope.names(u.name)
	if u.record != nil {
		e.Failures = u.record.inARow
	}
	return e
}
