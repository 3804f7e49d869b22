package bus

import (
	"slices"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

const (
	maxListed = 100
	// errorListedFor is how long an error keeps a subscription near the top of the list.
	errorListedFor = 5 * time.Minute
)

// Status is the section "subscriptions" of the status document.
type Status struct {
	Total int `json:"total"`
	// Listed holds at most 100: those that are not open, then those with a recent
	// error, a disagreement, dead letters or a pause, then the rest, each in attach order.
	Listed []SubscriptionStatus `json:"listed"`
	// StreamDisagreements says, for each stream whose limits on the broker are not those
	// that this process declares, how they differ and why.
	StreamDisagreements map[string]string `json:"streamDisagreements,omitzero"`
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
	Expired      int64           `json:"expired,omitzero"` // messages that MaxAge removed before they were handled
	Lag          int64           `json:"lag"`              // messages that wait for the handler, or for a retry
	LastError    string          `json:"lastError"`
	LastErrorAt  time.Time       `json:"lastErrorAt,omitzero"`
	// DeadLetters is how many are stored now, by any process. It may be a few seconds old.
	DeadLetters int64 `json:"deadLetters,omitzero"`
	Paused      bool  `json:"paused,omitzero"`
	// Standby says that it has OrderBy, and that this process waits for its turn. Owner names
	// the process that gets the messages, if that is known.
	Standby bool   `json:"standby,omitzero"`
	Owner   string `json:"owner,omitzero"`
	// StuckSince is when a handler began that has run for longer than AckWait.
	StuckSince time.Time `json:"stuckSince,omitzero"`
	// Disagreement says how another version of the program, or what it left on the
	// broker, differs from this subscription.
	Disagreement string `json:"disagreement,omitzero"`
}

// Status describes the subscriptions. It only reads memory.
func (b *Bus) Status() Status {
	all := b.table.all()
	recent := time.Now().Add(-errorListedFor).UnixNano()
	var ranks [3][]*subscription
	for _, s := range all {
		rank := 2
		if _, open := s.progress(); !open {
			rank = 0
		} else if s.counters.lastError.Load() > recent || b.disagreement(s.Stream, s.Name) != "" || b.letters.of(s.Name) > 0 || s.paused() {
			rank = 1
		}
		if len(ranks[rank]) < maxListed {
			ranks[rank] = append(ranks[rank], s)
		}
	}
	listed := slices.Concat(ranks[:]...)
	status := Status{Total: len(all), Listed: make([]SubscriptionStatus, min(len(listed), maxListed))}
	for i := range status.Listed {
		status.Listed[i] = listed[i].status()
	}
	for _, stream := range b.streams {
		if text := b.disagreement(stream.Name, ""); text != "" {
			if status.StreamDisagreements == nil {
				status.StreamDisagreements = map[string]string{}
			}
			status.StreamDisagreements[stream.Name] = text
		}
	}
	return status
}

// disagreementKey names a subscription, or a stream if it has no subscription.
type disagreementKey struct{ stream, subscription string }

// disagree is [Setup.Disagree].
func (b *Bus) disagree(stream, subscription, text string) {
	if text == "" {
		b.disagreements.Delete(disagreementKey{stream, subscription})
		return
	}
	b.disagreements.Store(disagreementKey{stream, subscription}, text)
}

func (b *Bus) disagreement(stream, subscription string) string {
	value, _ := b.disagreements.Load(disagreementKey{stream, subscription})
	text, _ := value.(string)
	return text
}

// StatusOf describes one subscription, and reports whether it is attached.
func (b *Bus) StatusOf(name string) (SubscriptionStatus, bool) {
	if s := b.table.find(name); s != nil {
		return s.status(), true
	}
	return SubscriptionStatus{}, false
}

func (s *subscription) progress() (lag int64, open bool) {
	g := s.current.Load()
	if g == nil {
		return 0, false
	}
	return g.inbox.waiting() + g.feed.Lag(), !lifecycle.Ended(g.ctx) && !g.inbox.interrupted.Load()
}

func (s *subscription) paused() bool {
	g := s.current.Load()
	return g != nil && g.feed.Paused()
}

func (s *subscription) stuckHandler() *stuckHandler {
	if g := s.current.Load(); g != nil {
		return g.stuck.found.Load()
	}
	return nil
}

func (s *subscription) status() SubscriptionStatus {
	n := &s.counters.n
	status := SubscriptionStatus{
		Name: s.Name, Subject: s.Subject, State: lifecycle.Up,
		Handled: n[handled].Load(), Failed: n[failed].Load(), Discarded: n[discarded].Load(), DeadLettered: n[deadLettered].Load(),
		Expired: n[expiredUnhandled].Load(), Disagreement: s.bus.disagreement(s.Stream, s.Name),
	}
	status.DeadLetters, status.Paused = s.bus.letters.of(s.Name), s.paused()
	status.Owner, status.Standby = s.standby()
	if stuck := s.stuckHandler(); stuck != nil {
		status.StuckSince = stuck.since
	}
	if child, attached := s.bus.children.Child(s.Name); s.supervised && attached {
		status.State = child.State
	}
	var open bool
	status.Lag, open = s.progress()
	if !open && status.State == lifecycle.Up {
		status.State = lifecycle.Waiting
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	status.LastError = s.lastError
	if s.lastError != "" {
		status.LastErrorAt = time.Unix(0, s.counters.lastError.Load())
	}
	return status
}
