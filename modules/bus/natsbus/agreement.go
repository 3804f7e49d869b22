package natsbus

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus/internal/subjects"
)

// This file decides what a consumer should be while replicas declare it differently. A
// replica adds what it needs as it opens. Whatever it does not need it takes out only after
// it has asked on the roster, and no live replica has claimed it.

// restartGrace is how long a stream or consumer keeps what a replica needed after it has left
// the roster, even if no other replica is left. A message that is skipped or removed is gone
// for good, so a version that is only restarting must find things as it left them.
const restartGrace = 5 * time.Second

// terms is the part of a consumer's configuration that subscriptions declare.
type terms struct {
	subjects []string // sorted, and none covers another
	order    order    // zero if the terms say nothing of it
	ackWait  time.Duration
}

type order int

const (
	noOrder    order = iota + 1
	keyOrder         // OrderBy
	totalOrder       // InOrder
)

func (o order) String() string {
	return [...]string{noOrder: "no InOrder or OrderBy", keyOrder: "OrderBy", totalOrder: "InOrder"}[o]
}

func termsOf(config jetstream.ConsumerConfig) terms {
	d := declaration{InOrder: config.MaxAckPending == 1, OrderBy: config.Metadata[metadataOrder] != ""}
	return terms{order: d.order(), ackWait: config.AckWait}.with(terms{subjects: filterOf(config)})
}

func filterOf(config jetstream.ConsumerConfig) []string {
	if len(config.FilterSubjects) > 0 {
		return config.FilterSubjects
	}
	return []string{cmp.Or(config.FilterSubject, ">")}
}

// with returns the terms that serve both. The longer AckWait does, because each replica
// extends its messages' deadlines only as often as its own requires.
func (t terms) with(other terms) terms {
	all := addSubjects(t.subjects, other.subjects)
	slices.Sort(all)
	both := terms{all, cmp.Or(t.order, other.order), max(t.ackWait, other.ackWait)}
	// OrderBy has one replica get all the messages. That works only if all have it, for the same subjects.
	sameSubjects := len(t.subjects) == 0 || len(other.subjects) == 0 || slices.Equal(t.subjects, other.subjects)
	if other.order != 0 && other.order != both.order || both.order == keyOrder && !sameSubjects {
		both.order = totalOrder
	}
	return both
}

func (t terms) equal(other terms) bool {
	return slices.Equal(t.subjects, other.subjects) && t.order == other.order && t.ackWait == other.ackWait
}

// addSubjects returns patterns with more added, leaving out any that another covers.
func addSubjects(patterns, more []string) []string {
	patterns = slices.Clone(patterns)
	for _, subject := range more {
		if !covered(patterns, subject) {
			patterns = slices.DeleteFunc(patterns, func(old string) bool { return subjects.Covers(subject, old) })
			patterns = append(patterns, subject)
		}
	}
	return patterns
}

func covered(patterns []string, subject string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { return subjects.Covers(pattern, subject) })
}

// agreement is what a consumer remembers of the other replicas.
type agreement struct {
	// unclaimedSince is when this replica, with its question on the roster, first saw that the
	// consumer has something that no live replica needs. It is zero if there is nothing.
	unclaimedSince time.Time
	// askUntil keeps a question up after this replica has changed the consumer, so that
	// those who had it the old way hear of that.
	askUntil time.Time
	reviewed *rosterView // the view that review last used
	lockErr  error       // why the last update had to do without the lock, if it had to
	text     string      // as the status shows it
}

func (m *consumer) ownTerms() terms {
	own := terms{[]string{m.spec.Subject}, m.declared().order(), m.spec.AckWait}
	if m.stream.maxAckPending.Load() == 1 { // at that limit of the server's, every consumer is in order
		own.order = totalOrder
	}
	return own
}

// currentTerms is the consumer as it was last read, with what this replica needs added.
func (m *consumer) currentTerms() terms { return termsOf(m.latest.Load().Config).with(m.ownTerms()) }

// otherDeclarations returns the declarations on the roster that differ from this replica's.
func (m *consumer) otherDeclarations(view *rosterView) []declaration {
	own, announced := view.own.byName[m.given.declarationKey]
	if !announced || m.declared().isPlain() {
		own = m.declared()
	}
	var differing []declaration
	for _, other := range view.others {
		d, found := other.find(own.declarationKey)
		if found && !d.agreesWith(own) && (d.Name != wholeStream || d.Subject != view.own.streamDigests[d.Stream]) {
			differing = append(differing, d)
		}
	}
	return differing
}

// needed returns the terms that serve the replicas that have answered. Where an answer
// is not precise enough to tell, it keeps what current has.
func (m *consumer) needed(view *rosterView, current terms) terms {
	needed := m.ownTerms()
	for _, d := range m.otherDeclarations(view) {
		theirs := terms{order: d.order(), ackWait: d.AckWait}
		switch {
		case d.Name == wholeStream:
			theirs = current
		case d.isPlain() && subjects.Check(d.Subject, true) == nil:
			theirs.subjects = []string{d.Subject}
		case d.Subject != m.declared().Subject:
			theirs.subjects = current.subjects
		}
		needed = needed.with(theirs)
	}
	return needed
}

// target returns the terms that the consumer should have now.
func (m *consumer) target(view *rosterView) terms {
	current := m.currentTerms()
	if view.err != nil || current.equal(m.ownTerms()) {
		return current
	}
	var unclaimedFor time.Duration
	if since := m.agreement.unclaimedSince; since.After(view.steadySince) {
		unclaimedFor = view.at.Sub(since)
	}
	alone := len(view.limitsFor(m.spec.Stream)) == 0
	if !alone && unclaimedFor < answerTime {
		return current
	}
	needed := m.needed(view, current)
	opening := m.checked.IsZero()
	switch {
	case unclaimedFor >= restartGrace:
		return needed
	case !opening:
		return current
	case m.stream.isWorkQueue(): // it keeps what is skipped
		return needed
	}
	return needed.with(terms{subjects: current.subjects})
}

// review compares the consumer, as it was last read, with the roster. It only reads memory.
func (m *consumer) review(view *rosterView) {
	a, current, others := &m.agreement, m.currentTerms(), m.otherDeclarations(view)
	a.reviewed = view
	m.noteMode()
	hasMore := !current.equal(m.ownTerms())
	question, _ := view.own.find(m.given.declarationKey)
	needed := m.needed(view, current)
	switch {
	case view.err != nil, !question.Asks, needed.with(current).equal(needed):
		a.unclaimedSince = time.Time{}
	case !a.unclaimedSince.After(view.steadySince):
		a.unclaimedSince = time.Now()
	}

	others = slices.DeleteFunc(others, func(d declaration) bool { return d.Name == wholeStream })
	asks := hasMore || len(others) > 0 || time.Now().Before(a.askUntil)
	if m.asks.Swap(asks) != asks && asks && !question.Asks {
		m.conn.roster.refreshSoon()
	}
	unknown := cmp.Or(view.err, a.lockErr)
	if temporary(unknown) {
		unknown = nil
	}
	text := m.describe(unknown, current, others)
	if text == a.text {
		return
	}
	a.text = text
	m.conn.Disagree(m.spec.Stream, m.spec.Name, text)
	// The messages of a subject that cannot be dropped pile up, and in the end stop all others.
	if unknown == nil || len(others) > 0 || slices.Equal(current.subjects, m.ownTerms().subjects) {
		text = ""
	}
	m.conn.Problem(m.spec.Name, problemSubjects, text)
}

// describe says how the other replicas, or else the consumer, differ from this replica.
func (m *consumer) describe(unknown error, current terms, others []declaration) string {
	var texts []string
	for _, d := range others {
		texts = append(texts, "another replica declares "+m.contrast(d, m.declared().Subject))
	}
	if len(others) == 0 && !current.equal(m.ownTerms()) {
		until := "until it is clear that no other version needs that"
		if unknown != nil {
			until = "because the other replicas are not known: " + unknown.Error()
		}
		onServer := declaration{Subject: strings.Join(current.subjects, " and "), InOrder: current.order == totalOrder, OrderBy: current.order == keyOrder, AckWait: current.ackWait}
		texts = append(texts, "its consumer keeps "+m.contrast(onServer, m.spec.Subject)+" "+until)
	}
	slices.Sort(texts)
	return strings.Join(slices.Compact(texts), "; ")
}

func (m *consumer) contrast(d declaration, ownSubject string) string {
	var parts []string
	if d.Subject != ownSubject {
		parts = append(parts, "the subject "+d.Subject)
	}
	if d.order() != m.declared().order() {
		parts = append(parts, d.order().String())
	}
	if d.AckWait != m.spec.AckWait {
		parts = append(parts, fmt.Sprint("AckWait ", d.AckWait))
	}
	return cmp.Or(strings.Join(parts, ", "), "other members of the set")
}

// afterUpdate deals with the messages that a change of the consumer's subjects affects.
func (m *consumer) afterUpdate(ctx context.Context, l *link, before, after *jetstream.ConsumerInfo) {
	had, has := termsOf(before.Config), termsOf(after.Config)
	if !had.with(has).equal(had) { // something was added
		m.agreement.askUntil = time.Now().Add(3 * rosterEvery)
	}
	switch {
	case covered(had.subjects, m.spec.Subject):
		if !slices.Equal(had.subjects, has.subjects) && !m.stream.isWorkQueue() && before.NumPending > after.NumPending {
			m.passedOver.Add(int64(before.NumPending - after.NumPending))
		}
	case m.stream.isWorkQueue():
		m.rewindIfSkipped(ctx, l, had.subjects)
	case !m.checked.IsZero() || m.spec.Reopened:
		m.conn.Missed(m.spec.Name, 0, fmt.Sprintf("its consumer was changed to %s on the server, so messages of %s may have been skipped; the subject has been restored",
			strings.Join(had.subjects, " and "), m.spec.Subject))
	default:
		m.reportSkippedWhileDropped(ctx, l, before, after)
	}
}
