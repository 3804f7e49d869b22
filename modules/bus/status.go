package bus

import (
	"slices"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

const (
	mostListed = 100
	// troubleLasts is how long an error keeps a subscription near the top of the list.
	troubleLasts = 5 * time.Minute
)

// Status is the section "subscriptions" of the status document.
type Status struct {
	Total int `json:"total"`
	// Listed holds at most 100: those that are not open, then those with a recent
	// error, then the rest, each in attach order.
	Listed []SubscriptionStatus `json:"listed"`
}

// SubscriptionStatus is a subscription at one moment. Its counts are this process's,
// since the subscription was attached.
type SubscriptionStatus struct {
	Name         string          `json:"name"`
	Subject      string          `json:"subject"`
	State        lifecycle.State `json:"state"`   // Waiting while the broker is out of reach
	Handled      int64           `json:"handled"` // calls of the handler that succeeded
	Failed       int64           `json:"failed"`  // and those that did not
	Discarded    int64           `json:"discarded"`
	DeadLettered int64           `json:"deadLettered"`
	Lag          int64           `json:"lag"` // messages that wait for the handler, or for a retry
	LastError    string          `json:"lastError"`
	LastErrorAt  time.Time       `json:"lastErrorAt,omitzero"`
}

// Status describes the subscriptions. It only reads memory.
func (b *Bus) Status() Status {
	all := b.table.all()
	recent := time.Now().Add(-troubleLasts).UnixNano()
	var ranks [3][]*subscription
	for _, s := range all {
		rank := 2
		if _, open := s.progress(); !open {
			rank = 0
		} else if s.counters.lastError.Load() > recent {
			rank = 1
		}
		if len(ranks[rank]) < mostListed {
			ranks[rank] = append(ranks[rank], s)
		}
	}
	listed := slices.Concat(ranks[:]...)
	status := Status{Total: len(all), Listed: make([]SubscriptionStatus, min(len(listed), mostListed))}
	for i := range status.Listed {
		status.Listed[i] = listed[i].status()
	}
	return status
}

// StatusOf describes one subscription, and reports whether it is attached.
func (b *Bus) StatusOf(name string) (SubscriptionStatus, bool) {
	if s := b.table.find(name); s != nil {
		return s.status(), true
	}
	return SubscriptionStatus{}, false
}

func (s *subscription) progress() (lag int64, open bool) {
	s.mu.Lock()
	r, lost := s.run, s.loss != nil
	s.mu.Unlock()
	if r == nil {
		return 0, false
	}
	return r.inbox.waiting() + r.feed.Lag(), !lost && !r.inbox.interrupted.Load()
}

func (s *subscription) status() SubscriptionStatus {
	n := &s.counters.n
	status := SubscriptionStatus{
		Name: s.Name, Subject: s.Subject, State: lifecycle.Up,
		Handled: n[handled].Load(), Failed: n[failed].Load(), Discarded: n[discarded].Load(), DeadLettered: n[deadLettered].Load(),
	}
	if child, attached := s.bus.children.Child(s.Name); s.supervised && attached {
		status.State = child.State
	}
	var open bool
	if status.Lag, open = s.progress(); !open && status.State == lifecycle.Up {
		status.State = lifecycle.Waiting
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if status.LastError = s.lastError; s.lastError != "" {
		status.LastErrorAt = time.Unix(0, s.counters.lastError.Load())
	}
	return status
}
