package natsbus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus/internal/subjects"
)

// This file deals with the messages of subjects that this replica does not subscribe to, or
// that the consumer did not always have.

// immediateHandBacks is how often a message goes back without a delay. The server serves
// pulls in turn, so it soon reaches a replica that wants it, if that one has room.
const immediateHandBacks = 4

// accepts reports whether a delivered message is for this replica's handler. If it is not,
// the message has been dealt with. It does not block.
func (m *consumer) accepts(msg *nats.Msg, meta *nats.MsgMetadata) bool {
	m.tracking.retries.noteDelivery(meta.Sequence)
	if meta.NumDelivered > 1 {
		m.redelivered.Add(1)
	}
	if subjects.Overlap(m.spec.Subject, msg.Subject) {
		return true
	}
	info := m.latest.Load()
	answer := []byte("-NAK")
	if n := int(meta.NumDelivered) - immediateHandBacks; n > 0 {
		// The server sends what is due again before anything new, so the more there are, the longer they wait.
		longest := max(time.Second, time.Duration(info.NumAckPending)*time.Millisecond)
		answer = fmt.Appendf(answer, ` {"delay":%d}`, lifecycle.Policy{Initial: 5 * time.Millisecond, Max: longest}.Delay(n))
	}
	switch {
	case matches(filterOf(info.Config), msg.Subject): // another version's
	case meta.Sequence.Stream > info.Delivered.Stream: // the subject may have been added since info was read
		m.checkSoon.Store(true)
	case m.stream.isWorkQueue(): // acknowledging it would delete it
		m.leftover.Store(true)
		m.checkSoon.Store(true)
	default: // it was delivered before its subject was dropped, and the server would go on delivering it
		answer = nil
		m.passedOver.Add(1)
	}
	_ = msg.Respond(answer) // if this is lost, the message comes again after AckWait
	return false
}

func matches(filter []string, subject string) bool {
	return slices.ContainsFunc(filter, func(pattern string) bool { return subjects.Overlap(pattern, subject) })
}

// rewindIfSkipped follows the addition of this replica's subject to the consumer of a work
// queue. Messages that the consumer has skipped would stay in the queue for ever.
func (m *consumer) rewindIfSkipped(ctx context.Context, l *link, oldFilter []string) {
	state, err := m.stream.state(ctx, l, jetstream.WithSubjectFilter(m.spec.Subject))
	if err != nil {
		return // checkWorkQueue finds them later
	}
	for subject := range state.Subjects {
		if !matches(oldFilter, subject) {
			m.rewind(ctx, l)
			return
		}
	}
}

// checkWorkQueue rewinds the consumer if it has skipped a message of this replica's subject,
// or still delivers one of a subject that it no longer has. lastSequence is the stream's, from
// before info was read.
func (m *consumer) checkWorkQueue(ctx context.Context, l *link, info *jetstream.ConsumerInfo, lastSequence uint64) {
	suspect := m.stranded
	m.stranded = 0
	if m.leftover.Swap(false) {
		m.rewind(ctx, l)
		return
	}
	settled := info.AckFloor.Stream
	if info.NumPending == 0 && info.NumAckPending == 0 {
		settled = max(settled, lastSequence)
	}
	if state := m.stream.latest.Load().State; state.Msgs > 0 && state.FirstSeq <= settled {
		first, err := m.stream.firstFrom(ctx, l, m.spec.Subject, 1)
		if err == nil && first.Sequence <= settled {
			m.stranded = first.Sequence
		}
	}
	switch m.stranded {
	case 0:
		m.conn.Problem(m.spec.Name, problemRewind, "")
	case suspect:
		m.rewind(ctx, l)
	default: // a cluster removes a message a moment after its acknowledgement
		m.checkSoon.Store(true)
	}
}

// rewind starts the consumer of a work queue again. The queue holds only what is not
// acknowledged, so this repeats nothing but the messages that replicas hold at this moment.
func (m *consumer) rewind(ctx context.Context, l *link) {
	problem := ""
	defer m.tracking.rewinds.Add(1)
	if err := rewindConsumer(ctx, l, m.spec.Stream, m.name); err != nil {
		problem = fmt.Sprintf("after a change of subject, its consumer must start again from the first message of work queue %s, and cannot: %v (delete consumer %s to do that)",
			m.spec.Stream, err, m.name)
	}
	m.conn.Problem(m.spec.Name, problemRewind, problem)
	m.checkSoon.Store(true)
}

// explainOverlap is for a work queue's refusal of overlapping consumers. If a new version has
// moved a subject from one subscription to another, the refusal ends with the old version, so
// the subscription waits for that as it would for the broker.
func (m *consumer) explainOverlap(err error) error {
	if !hasCode(err, codeWorkQueueOverlap) {
		return err
	}
	for _, other := range m.conn.openConsumers() {
		info := other.latest.Load()
		if other.stream == m.stream && info != nil && matches(filterOf(info.Config), m.spec.Subject) && !subjects.Overlap(other.spec.Subject, m.spec.Subject) {
			return errors.Join(err, fmt.Errorf("%s is %w while subscription %s keeps it for another version", m.spec.Subject, lifecycle.ErrUnavailable, other.spec.Name))
		}
	}
	return err
}
