package natsbus

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// This file reports the messages that have left a stream before they were handled, though they
// were too young to expire. A purge does that, and so do the limits of an External stream.

// removal is how many of a consumer's messages are known to be gone, and how many may be.
type removal struct{ known, possible int64 }

func (r removal) atMost(n int64) removal { return removal{min(r.known, n), min(r.possible, n)} }
func (r removal) any() bool              { return r.known > 0 || r.possible > 0 }

// or joins two counts of the same messages.
func (r removal) or(other removal) removal {
	return removal{max(r.known, other.known), max(r.possible, other.possible)}
}

// interval is the time between two positions of a consumer.
type interval struct {
	*consumer
	reading   // from which now was taken
	then, now position
	whole     bool // see getsWholeStream
}

// checkRemoved reports what has been removed since then, which may be an earlier process's position.
func (m *consumer) checkRemoved(ctx context.Context, l *link, r reading, then, now position) error {
	// In a work queue, a rewind or a crash of the server has the consumer pass what it has handled.
	rewound := then.sampled && (then.rewinds != now.rewinds || m.asks.Load())
	if !r.keepsHandled() && (rewound || now.Deliveries < then.Deliveries) || then.Filter != now.Filter || m.stream.Name == delayedStream {
		m.tracking.retries.forget(r.retries...)
		return nil
	}
	i := interval{m, r, then, now, m.getsWholeStream()}
	counts := []func(context.Context, *link) (removal, error){i.undeliveredOfQueue, i.unacknowledged, i.awaitingRetry}
	if r.keepsHandled() {
		counts[0] = i.undelivered
	} else if i.wasCutOff() { // the server may have forgotten what became of the delivered ones
		m.tracking.retries.forget(r.retries...)
		counts = counts[:1]
	}
	var all removal
	for _, count := range counts {
		gone, err := count(ctx, l)
		if err != nil {
			return err
		}
		all = all.or(gone)
	}
	m.reportRemoved(all)
	return nil
}

func (m *consumer) reportRemoved(gone removal) {
	switch {
	case gone.known > 0:
		m.conn.Missed(m.spec.Name, 0, fmt.Sprintf("a purge or a limit of stream %s removed about %d messages before they were handled", m.spec.Stream, gone.known))
	case gone.possible > 0 && !strings.HasPrefix(m.spec.Stream, ownPrefix): // Keelson purges what it is done with
		m.conn.Missed(m.spec.Name, 0, fmt.Sprintf("a purge or a limit of stream %s removed up to %d messages that may not have been handled", m.spec.Stream, gone.possible))
	}
}

// wasBehind reports whether messages can have come and gone without being fetched.
func (i interval) wasBehind() bool { return !i.then.sampled || i.tracking.behind || i.wasCutOff() }

func (i interval) wasCutOff() bool { return i.then.sampled && i.then.link != i.now.link }

func (i interval) mayHaveExpired() bool {
	maxAge := i.stream.maxAge()
	return maxAge > 0 && i.now.At.Sub(i.then.Oldest) >= maxAge
}

// passed is for sequences that the consumer will never be given. With other subjects in the
// stream, nothing tells whose messages those were.
func (i interval) passed(n int64) removal {
	if i.whole {
		return removal{known: n}
	}
	return removal{possible: n}
}

// passedUpTo is how many sequences from then up to end were not delivered, less those that are
// known to have had no message even then.
func (i interval) passedUpTo(end uint64, deliveries int64) int64 {
	var gaps int64
	if i.whole {
		gaps = max(int64(i.then.Last)-int64(i.then.Sequence)-int64(i.then.Undelivered), 0)
	}
	return int64(end) - int64(i.then.Sequence) - deliveries - gaps
}

// stoppedWaiting is how many more messages have stopped waiting than were delivered.
func (i interval) stoppedWaiting(deliveries int64) int64 {
	return int64(i.then.Undelivered) - int64(i.now.Undelivered) - deliveries
}

// purged goes by the server's record, which a purge moves with no delivery. Pulls too move it past
// other subjects, if the consumer is replicated or has delivered nothing yet.
func (i interval) purged() removal {
	deliveries, state, lastDelivery := i.now.deliveriesSince(i.then), i.streamInfo.State, i.info.Delivered.Last
	pullsMoveIt := i.isReplicated() || i.now.Deliveries == 0
	endsUndelivered := !pullsMoveIt && i.now.Delivered == state.LastSeq && lastDelivery != nil && state.LastTime.After(*lastDelivery)
	if i.wasBehind() && (deliveries == 0 || endsUndelivered) && (i.whole || i.then.Closed || !pullsMoveIt) || i.keepsHandled() && i.whole {
		return i.passed(i.passedUpTo(i.now.Delivered, deliveries))
	}
	return removal{}
}

// undelivered is for a stream that keeps what is handled. The consumer's counts may lag each
// other, so they hold only as far as the stream lacks messages that it had not come to.
func (i interval) undelivered(ctx context.Context, l *link) (removal, error) {
	count := func(deliveries int64) removal {
		gone := removal{known: i.stoppedWaiting(deliveries)}
		switch {
		case i.mayHaveExpired(): // which does not move the server's record, and is counted by itself
			return removal{}
		case i.wasBehind():
			return gone.or(i.passed(i.passedUpTo(i.now.Last-i.now.Undelivered, deliveries)))
		case i.whole:
			return gone.or(i.passed(i.passedUpTo(max(i.now.Delivered, i.now.first-1), deliveries)))
		}
		return gone
	}
	var purged removal
	if !i.then.sampled {
		purged = i.purged()
	}
	gone := count(i.now.firstDeliveriesSince(i.then))
	if !gone.or(purged).any() {
		return removal{}, nil
	}
	first, gaps, err := i.lacking(ctx, l, i.then.Sequence, i.now.Last)
	if first == 0 {
		gone = count(i.now.deliveriesSince(i.then))
	}
	if i.streamInfo.Config.Mirror != nil { // its gaps may be sequences that it skipped
		gone.possible = min(gone.possible, first)
	}
	return gone.or(purged).atMost(first + gaps), err
}

// undeliveredOfQueue is for a stream that removes what is handled, where a message that is gone proves nothing.
func (i interval) undeliveredOfQueue(ctx context.Context, l *link) (removal, error) {
	then, now, config, state := i.then, i.now, i.streamInfo.Config, i.streamInfo.State
	deliveries, gone := now.deliveriesSince(then), i.purged()
	if then.sampled && i.mayHaveExpired() {
		return removal{}, nil
	}
	mayHaveFilled := then.Full || now.Full || !then.sampled && discardsOld(config) && config.MaxMsgs > 0 && int64(now.Last-then.Last) > config.MaxMsgs
	if mayHaveFilled && i.wasBehind() && !i.mayHaveExpired() {
		gone = gone.or(removal{possible: i.passedUpTo(now.first-1, deliveries)})
	}
	// A lone server that crashes forgets the last deliveries of messages that a work queue has removed.
	// It forgets the time of its last delivery too.
	mayHaveRestarted := !then.sampled && !i.isReplicated() && i.info.Delivered.Last == nil
	mayHaveCrashed := i.wasCutOff() || mayHaveRestarted && (!then.Closed || deliveries > 0)
	if !mayHaveCrashed && !i.mayHaveExpired() {
		// This allows for deliveries that a cluster has yet to count.
		waiting, end := i.stoppedWaiting(deliveries)-int64(now.Unacknowledged), max(now.Delivered, now.first-1)
		if then.sampled {
			waiting, end = min(waiting, int64(now.Delivered)-int64(then.Delivered)-deliveries), now.Delivered
		} else if deliveries == 0 {
			end = now.Last - now.Undelivered // which counts the gaps ahead too
		}
		gone = gone.or(removal{known: waiting})
		if i.whole {
			gone = gone.or(i.passed(int64(end) - int64(then.Last) - deliveries))
		} else if !then.Shared && !now.Shared { // nobody else has taken any
			gone = gone.or(i.passed(int64(state.LastSeq) - int64(then.Last) - deliveries - int64(state.Msgs)))
		}
	}
	if !gone.any() {
		return removal{}, nil
	}
	first, gaps, err := i.lacking(ctx, l, then.Sequence, now.Last)
	if first == 0 {
		gone = gone.atMost(gaps)
	}
	return gone, err
}

// unacknowledged is for the delivered messages that have left the consumer, and that this process
// did not hold. The server drops a removed one as if it were acknowledged.
func (i interval) unacknowledged(ctx context.Context, l *link) (removal, error) {
	then, now := i.then, i.now
	left := int64(then.away-now.away) + max(now.elsewhere-then.elsewhere, 0) +
		int64(now.sentBack-then.sentBack) - int64(now.redelivered-then.redelivered)
	if left <= 0 || i.expiryCountsUnacknowledged() {
		return removal{}, nil
	}
	if !i.keepsHandled() {
		nobodyRan := then.Closed && now.Deliveries == then.Deliveries && now.Unacknowledged == 0 && now.first > then.Delivered
		if nobodyRan || i.droppedByServer() {
			return removal{possible: left}, nil
		}
		return removal{}, nil
	}
	nobodyHeld := !then.sampled || i.droppedByServer()
	longAway := then.stuck || len(i.retries) == maxFollowed
	isRoutine := !nobodyHeld && keepsRemoving(i.streamInfo.Config)
	if isRoutine && !longAway {
		return removal{}, nil
	}
	first, gaps, err := i.lacking(ctx, l, then.Floor, now.Delivered)
	if isRoutine {
		gaps = 0
	}
	left = min(left, first+gaps)
	if nobodyHeld || longAway || left == 0 {
		return removal{possible: left}, err
	}
	d := &i.tracking.doubt
	*d = doubt{d.messages + left, cmp.Or(d.from, then.takenBefore, then.taken), i.at.Add(answerTime)}
	return removal{}, nil
}

// doubt is for messages that were removed soon after other replicas got them. A replica handles
// what it holds, or reports that it could not, so they are a loss only if one goes in that time.
type doubt struct {
	messages    int64
	from, until time.Time
}

// reviewDoubt is called at each review.
func (m *consumer) reviewDoubt() {
	d, view := &m.tracking.doubt, m.conn.roster.view.Load()
	switch {
	case d.messages == 0:
	case view.lastLeft.After(d.from):
		m.reportRemoved(removal{possible: d.messages})
		*d = doubt{}
	case view.at.After(d.until):
		*d = doubt{}
	}
}

// droppedByServer reports whether the last message to leave the consumer was held by nobody. A replica
// extends its deadlines every quarter of AckWait, and the server notes that as it does a delivery.
func (i interval) droppedByServer() bool {
	left, active, limit := i.info.AckFloor.Last, i.info.Delivered.Last, i.info.Config.AckWait/2+time.Second
	if i.then.sampled || i.conn.roster.hasOthers() { // a replica that stops repeats its last acknowledgement
		limit += i.now.At.Sub(i.then.At)
	}
	return left != nil && active != nil && left.After(i.then.At) && left.Sub(*active) > limit
}

// lacking is how many sequences after from, and up to end, the stream has lost: those before its
// first, and at most as many of its gaps as are new.
func (i interval) lacking(ctx context.Context, l *link, from, end uint64) (first, gaps int64, err error) {
	stream, err := i.stream.lookUpSince(ctx, l, i.at)
	if err != nil {
		return 0, 0, err
	}
	state := stream.State
	first = max(int64(min(max(state.FirstSeq, 1)-1, end))-int64(from), 0)
	gaps = max(int64(state.NumDeleted-i.then.Deleted), 0)
	if gaps > 0 && i.keepsHandled() && state.NumDeleted <= maxListedGaps {
		deleted, err := i.stream.gapsSince(ctx, l, i.at)
		if err != nil {
			return 0, 0, err
		}
		after, _ := slices.BinarySearch(deleted, from+1)
		upTo, _ := slices.BinarySearch(deleted, end+1)
		gaps = min(gaps, int64(max(upTo-after, 0)))
	}
	return first, gaps, nil
}

// keepsRemoving reports whether removing handled messages is part of the stream's normal running.
func keepsRemoving(config jetstream.StreamConfig) bool {
	return discardsOld(config) || config.MaxMsgsPerSubject > 0 || config.AllowRollup || config.AllowMsgTTL
}

func discardsOld(config jetstream.StreamConfig) bool {
	return config.Discard == jetstream.DiscardOld && (config.MaxMsgs > 0 || config.MaxBytes > 0)
}
