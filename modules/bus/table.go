package bus

import (
	"container/list"
	"strings"
	"sync"
	"sync/atomic"
)

// maxSeries bounds the plain subscriptions, and again the members of sets, that have
// metric series of their own.
const maxSeries = 100

// table holds the subscriptions. Its methods need its lock, unless they say that they take it.
type table struct {
	mu     sync.Mutex // guards the rest, and orders calls to the supervisor
	byName map[string]*subscription
	order  list.List // of *subscription, in attach order
	// ownSeries counts those with series of their own, by whether they are in a set.
	ownSeries map[bool]int
	pooled    map[string]*counters // by label, for all the others
}

// counters is what has happened to the messages of a subscription, or of several.
type counters struct {
	n         [outcomes]atomic.Int64
	lastError atomic.Int64 // in Unix nanoseconds
}

type outcome int

const (
	handled outcome = iota
	failed
	discarded
	deadLettered
	expiredUnhandled
	outcomes
)

func (t *table) insert(s *subscription) {
	if t.byName == nil {
		t.byName, t.ownSeries = map[string]*subscription{}, map[bool]int{}
	}
	t.byName[s.Name], s.place = s, t.order.PushBack(s)
	if inSet := s.set != ""; t.ownSeries[inSet] < maxSeries {
		t.ownSeries[inSet]++
	} else {
		s.pooled = t.pool(s.poolLabel())
	}
}

func (t *table) pool(label string) *counters {
	if t.pooled == nil {
		t.pooled = map[string]*counters{}
	}
	if t.pooled[label] == nil {
		t.pooled[label] = &counters{}
	}
	return t.pooled[label]
}

func (s *subscription) poolLabel() string { return strings.TrimPrefix(s.set+"/*", "/") }

func (t *table) remove(s *subscription) {
	delete(t.byName, s.Name)
	t.order.Remove(s.place)
	if s.pooled == nil {
		t.ownSeries[s.set != ""]--
	}
}

// all takes the lock, and returns the subscriptions in attach order.
func (t *table) all() []*subscription {
	t.mu.Lock()
	defer t.mu.Unlock()
	all := make([]*subscription, 0, len(t.byName))
	for e := t.order.Front(); e != nil; e = e.Next() {
		s, _ := e.Value.(*subscription)
		all = append(all, s)
	}
	return all
}

// find takes the lock.
func (t *table) find(name string) *subscription {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byName[name]
}
