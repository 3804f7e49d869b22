package natsbus

import (
	"context"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// This file reports the messages that have left a stream before they were handled, though they
// were too young to expire. A purge does that, and so do the limits of an External stream.

// removal is how many of a consumer's messages are known to be gone, and how many may be.
type removal struct{ known, possible int64 }

func (r removal) atMost(n int64) removal { return removal{min(r.known, n), min(r.possible, n)} }
func (r removal) any() bool              { return r.known > 0 || r.possible > 0 }

// addPassed adds sequences that the consumer will never be given. With other subjects in the
// stream, nothing tells whose messages those were.
func (r *removal) addPassed(n int64, wholeStream bool) {
	if wholeStream {
		r.known = max(r.known, n)
	} else {
		r.possible = max(r.possible, n)
	}
}

// stoppedWaiting is how many more messages have stopped waiting than were delivered.
func stoppedWaiting(then, now position, deliveries int64, keepsHandled bool) int64 {
	n := int64(then.Undelivered) - int64(now.Undelivered) - deliveries
	if !keepsHandled { // no removal can confirm it then, so it must allow for deliveries that a cluster has yet to count
		n -= int64(now.Unacknowledged)
	}
	return n
}

// passedUpTo is how many sequences from then up to end were not delivered, less those that are
// known to have had no message even then.
func passedUpTo(end uint64, then position, deliveries int64, wholeStream bool) int64 {
	var gaps int64
	if wholeStream {
		gaps = max(int64(then.Last)-int64(then.Sequence)-int64(then.Undelivered), 0)
	}
	return int64(end) - int64(then.Sequence) - deliveries - gaps
}

func (m *consumer) mayHaveExpired(then, now position) bool {
	maxAge := m.stream.maxAge()
	return maxAge > 0 && now.At.Sub(then.Oldest) >= maxAge
}

// checkRemoved reports what has been removed since the last check.
func (m *consumer) checkRemoved(ctx context.Context, l *link, r reading, now position) error {
	then, keeps, whole := m.tracking.last, r.keepsHandled(), m.getsWholeStream()
	// In a work queue, a rewind or a crash of the server has the consumer pass what it has handled.
	wentBack := !keeps && (then.rewinds != now.rewinds || then.link != now.link || now.Deliveries < then.Deliveries || m.asks.Load())
	if wentBack {
		m.tracking.retry.CompareAndSwap(r.retry, nil)
	}
	if then.Filter != now.Filter || wentBack || m.stream.Name == delayedStream {
		return nil
	}
	if r.lostItsRetry(then, now) && m.tracking.retry.CompareAndSwap(r.retry, nil) { // else it has just come again
		m.reportRemoved(removal{known: int64(max(then.Unacknowledged-now.Unacknowledged, 1))})
	}
	count := func(deliveries int64) (gone removal) {
		gone.known = stoppedWaiting(then, now, deliveries, keeps)
		switch {
		case !keeps:
			gone = gone.atMost(int64(now.Delivered) - int64(then.Delivered) - deliveries)
			if whole {
				gone.addPassed(int64(now.Delivered)-int64(then.Last)-deliveries, whole)
			}
		case whole:
			gone.addPassed(passedUpTo(max(now.Delivered, now.first-1), then, deliveries, whole), whole)
		case now.first-1 > now.Delivered: // new messages hide the loss from the count of those that wait
			gone.addPassed(min(passedUpTo(now.first-1, then, deliveries, whole), int64(then.Undelivered)-deliveries), whole)
		}
		return gone
	}
	least := count(now.deliveriesSince(then))
	gone := least
	if keeps {
		gone = count(now.firstDeliveriesSince(then))
	}
	if !gone.any() || m.mayHaveExpired(then, now) {
		return nil
	}
	// The counts may lag each other, so the stream must confirm it.
	stream, err := m.stream.lookUp(ctx, l)
	if err != nil {
		return err
	}
	if stream.State.FirstSeq <= then.Sequence+1 {
		gone = least.atMost(int64(stream.State.NumDeleted - then.Deleted))
	}
	m.reportRemoved(gone)
	return nil
}

// checkOvertaken is for a backlog in part of a stream that discards old messages. While messages
// come and are delivered, no count shows a loss. But the stream then begins past the consumer.
// It moves now up to the first message that waits, so that discarding those of others is no loss.
func (m *consumer) checkOvertaken(ctx context.Context, l *link, r reading, now *position) error {
	then, config := m.tracking.last, r.stream.Config
	discards := config.Discard == jetstream.DiscardOld && (config.MaxMsgs > 0 || config.MaxBytes > 0)
	if !discards || now.Undelivered == 0 || !r.keepsHandled() || m.getsWholeStream() {
		return nil
	}
	next, err := m.stream.firstOfAny(ctx, l, filterOf(r.consumer.Config), now.Sequence+1)
	if err != nil {
		return err
	}
	stream, err := m.stream.lookUp(ctx, l) // that of r is older than the consumer's
	if err != nil {
		return err
	}
	removed := max(stream.State.FirstSeq, 1) - 1
	if then.Undelivered > 0 && then.Filter == now.Filter && removed > then.Sequence && !m.mayHaveExpired(then, *now) {
		m.reportRemoved(removal{possible: int64(removed) - int64(max(then.Sequence, now.Delivered))})
		m.checkSoon.Store(true) // each pull puts the consumer ahead for a moment
	}
	if next != nil {
		now.Sequence = max(now.Sequence, next.Sequence-1)
	}
	return nil
}

// lostItsRetry reports whether the message that this process sent back is gone, though no other replica can have had it.
func (r reading) lostItsRetry(then, now position) bool {
	if r.retry == nil || !r.lacks(*r.retry) {
		return false
	}
	earliest := time.Unix(0, r.retry.Due)
	noneWentElsewhere := now.deliveriesSince(then) <= int64(r.received-then.received)
	return earliest.After(now.At.Add(time.Second)) || earliest.After(then.At) && noneWentElsewhere
}

// lacks reports whether both the consumer and the stream are rid of a message that awaited a retry,
// and was too young to expire.
func (r reading) lacks(waiting retry) bool {
	info, state, maxAge := r.consumer, r.stream.State, r.stream.Config.MaxAge
	expired := maxAge > 0 && info.TimeStamp.Sub(time.Unix(0, waiting.Stored)) >= maxAge
	return waiting.AckWait == info.Config.AckWait && !expired && waiting.Sequence <= info.AckFloor.Stream &&
		(waiting.Sequence < state.FirstSeq || state.NumDeleted > 0)
}

// reportRemovedWhileClosed compares the stored position with the one at which the consumer was opened.
func (m *consumer) reportRemovedWhileClosed(then position) {
	r, now := m.tracking.opened, m.tracking.last
	keeps, whole := r.keepsHandled(), m.getsWholeStream()
	if then.At.IsZero() && now.Deliveries > 0 && keeps && whole && m.stream.maxAge() == 0 {
		m.reportRemoved(removal{known: int64(now.first-1) - int64(now.Delivered)}) // the server's own record has to do
	}
	openElsewhere := r.consumer.NumWaiting > 0 || then.At.After(now.At)
	if then.At.IsZero() || then.Filter != now.Filter || openElsewhere || !keeps && now.Deliveries < then.Deliveries {
		return
	}
	gone := m.removedUndelivered(r, then, now)
	if now.first <= then.Sequence+1 {
		gone = gone.atMost(int64(now.Deleted - then.Deleted))
	}
	gone.known = max(gone.known, 0) + m.removedUnacknowledged(r, then, now)
	m.reportRemoved(gone)
}

func (m *consumer) removedUndelivered(r reading, then, now position) (gone removal) {
	keeps, whole, deliveries := r.keepsHandled(), m.getsWholeStream(), now.deliveriesSince(then)
	replicated := r.consumer.Cluster != nil && len(r.consumer.Cluster.Replicas) > 0

	// A purge moves the server's record with no delivery. So do the pulls of a replicated consumer,
	// past other subjects.
	lastDelivery := r.consumer.Delivered.Last
	endsUndelivered := !replicated && now.Delivered == r.stream.State.LastSeq && lastDelivery != nil && r.stream.State.LastTime.After(*lastDelivery)
	if (deliveries == 0 || endsUndelivered) && (keeps || whole || then.Closed || !replicated) || keeps && whole {
		gone.addPassed(passedUpTo(now.Delivered, then, deliveries, whole), whole)
	}
	// A lone server that crashes forgets the last deliveries of messages that a work queue has removed.
	if m.mayHaveExpired(then, now) || !keeps && !replicated && (!then.Closed || deliveries > 0) {
		return gone
	}
	gone.known = max(gone.known, stoppedWaiting(then, now, deliveries, keeps))
	end := now.first - 1
	if whole && now.Deleted > 0 && (keeps || deliveries == 0) {
		end = now.Last - now.Undelivered // which counts the gaps ahead too
	}
	if keeps {
		gone.addPassed(passedUpTo(end, then, deliveries, whole), whole)
	} else if whole {
		gone.addPassed(int64(max(now.Delivered, end))-int64(then.Last)-deliveries, whole)
	}
	return gone
}

func (m *consumer) removedUnacknowledged(r reading, then, now position) int64 {
	vanished, noDelivery := int64(then.Unacknowledged-now.Unacknowledged), now.Deliveries == then.Deliveries
	if maxAge := m.stream.maxAge(); maxAge > 0 && now.At.Sub(then.At) > maxAge/2 {
		return 0 // resumeExpiry counts them
	}
	if r.lacks(then.Retry) && (noDelivery || then.Retry.Due > now.At.UnixNano()) {
		return max(vanished, 1)
	}
	if noDelivery && now.Unacknowledged == 0 && now.first > then.Delivered && (r.keepsHandled() || then.Closed) {
		return vanished
	}
	return 0
}

func (m *consumer) reportRemoved(gone removal) {
	switch {
	case gone.known > 0:
		m.conn.Missed(m.spec.Name, 0, fmt.Sprintf("a purge or a limit of stream %s removed about %d messages before they were handled", m.spec.Stream, gone.known))
	case gone.possible > 0:
		m.conn.Missed(m.spec.Name, 0, fmt.Sprintf("a purge or a limit of stream %s removed up to %d messages that it had not come to, of its subject or of others", m.spec.Stream, gone.possible))
	}
}
