package natsbus

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// expiry is what a consumer remembers in order to count expired messages.
type expiry struct {
	last       position    // up to which it has counted
	unreported int64       // expired before they were handled, and not yet reported
	inexact    atomic.Bool // the count includes messages that may have been handled
	away       awayMessages
	foreseen   foreseenExpiries

	reported atomic.Int64 // in all, since it was opened
	// clockSkew is the server's time less this process's.
	clockSkew atomic.Int64
}

// begin notes the consumer as it was before this process fetched anything.
func (e *expiry) begin(info *jetstream.ConsumerInfo, stream *jetstream.StreamInfo) {
	e.last = position{progress: progress{Sequence: info.Delivered.Stream, Deliveries: info.Delivered.Consumer, Unacknowledged: info.NumAckPending}}
	e.clockSkew.Store(int64(time.Until(info.TimeStamp)))
	if stream.Config.MaxAge > 0 && stream.State.FirstSeq > info.Delivered.Stream && stream.Config.Retention == jetstream.LimitsPolicy {
		e.unreported = int64(info.NumAckPending) // they expired while the server was down
	}
}

// checkExpiry counts what has expired since the last check.
func (m *consumer) checkExpiry(ctx context.Context, l *link, r reading) error {
	e, maxAge, info := &m.expiry, m.stream.maxAge(), r.info
	e.clockSkew.Store(int64(time.Until(info.TimeStamp)))
	now := m.positionAt(r, e.last)
	if maxAge == 0 {
		e.last = now
		return nil
	}
	if now.At.Sub(e.last.Oldest) >= maxAge/2 {
		if err := m.countExpired(ctx, l, info, &now); err != nil {
			return err
		}
	}
	e.last = now
	if err := m.countExpiredAway(ctx, l, info, maxAge); err != nil {
		return err
	}
	m.reportExpired(e.unreported)
	e.unreported = 0
	return nil
}

// countExpired is for when an undelivered message may be near its MaxAge. It completes now.
func (m *consumer) countExpired(ctx context.Context, l *link, info *jetstream.ConsumerInfo, now *position) error {
	filter, last := filterOf(info.Config), m.expiry.last
	var next *jetstream.RawStreamMsg
	if info.NumPending > 0 {
		var err error
		next, err = m.stream.firstOfAny(ctx, l, filter, now.Sequence+1)
		if err != nil {
			return err
		}
	}
	// This is read last, so that whatever has expired since info was read is counted now.
	stream, err := m.stream.lookUp(ctx, l)
	if err != nil {
		return err
	}
	removed := max(stream.State.FirstSeq, 1) - 1
	if maxAge := stream.Config.MaxAge; removed > last.Sequence && maxAge > 0 && stream.TimeStamp.Sub(last.Oldest) >= maxAge {
		// Each sequence that the consumer has passed was delivered, expired, or of another subject.
		passed := int64(max(info.Delivered.Stream, removed) - last.Sequence)
		n := min(passed-now.firstDeliveriesSince(last), int64(removed-last.Sequence))
		// What was stored after the last check is too young to have expired, or was fetched at once.
		sinceLast := stream.TimeStamp.Sub(last.At)
		if last.sampled && (sinceLast < maxAge || sinceLast < checkEvery && !m.getsWholeStream()) {
			n = min(n, int64(last.Undelivered))
		}
		m.expiry.unreported += max(n, 0)
	}
	now.Sequence = max(now.Sequence, removed)
	if next != nil {
		now.Sequence, now.Oldest = max(now.Sequence, next.Sequence-1), next.Time
	}
	return nil
}

// getsWholeStream reports whether each new sequence of the stream is a message for this consumer.
// A mirror skips the sequences that it filters out, and those that its origin no longer has.
func (m *consumer) getsWholeStream() bool {
	filter, stream := filterOf(m.latest.Load().Config), m.stream.latest.Load().Config
	return stream.Mirror == nil && !slices.ContainsFunc(storedSubjects(stream), func(subject string) bool { return !covered(filter, subject) })
}

// resumeExpiry has the count go on from a stored position, which may be zero.
func (m *consumer) resumeExpiry(ctx context.Context, l *link, stored position) error {
	e, maxAge := &m.expiry, m.stream.maxAge()
	if maxAge == 0 {
		e.last = m.tracking.last
		return nil
	}
	if stored.At.IsZero() {
		m.startCounting(maxAge)
		return nil
	}
	// A message that was delivered leaves no trace when it expires, but for the time at which the last one left the consumer.
	r, now := m.tracking.opened, e.last
	now.At = r.info.TimeStamp
	deliveries, lastLeft := now.deliveriesSince(stored), r.info.AckFloor.Last
	left := int64(stored.Unacknowledged-now.Unacknowledged) + deliveries
	leftInTime := stored.Unacknowledged == 0 && lastLeft != nil && lastLeft.Sub(stored.Oldest) < maxAge
	if left > 0 && !leftInTime && closedPastExpiry(stored, now, maxAge) && (deliveries == 0 || r.info.NumWaiting == 0) {
		stream, err := m.stream.lookUp(ctx, l)
		if err != nil {
			return err
		}
		e.unreported += max(min(left, int64(stream.State.FirstSeq)-1-int64(stored.Floor)), 0)
		e.inexact.Store(deliveries > 0)
	}
	if held := stored.Retry; held.Held && r.info.NumWaiting == 0 && now.At.Sub(time.Unix(0, held.Stored)) >= maxAge {
		e.unreported++
		e.inexact.Store(true)
	}
	e.last.Sequence, e.last.Oldest = max(e.last.Sequence, stored.Sequence), stored.Oldest
	return nil
}

// closedPastExpiry reports whether a delivered message that has gone since the stored position is taken to have expired.
func closedPastExpiry(stored, now position, maxAge time.Duration) bool {
	closed := now.At.Sub(stored.At)
	return closed > maxAge || closed > maxAge/2 && now.Deliveries == stored.Deliveries
}

// expiryCountsUnacknowledged reports whether the delivered messages that are gone may have expired.
func (i interval) expiryCountsUnacknowledged() bool {
	maxAge := i.stream.maxAge()
	if !i.then.sampled {
		return maxAge > 0 && closedPastExpiry(i.then, i.now, maxAge)
	}
	return i.mayHaveExpired() || maxAge > 0 && i.then.away > 0 && i.now.At.Sub(i.expiry.away.oldest) >= maxAge
}

// startCounting is for a consumer with no stored position. The server's own record then has to
// do, but in a stream that has other subjects too it would make most of what has gone look
// lost. So that is counted only if the bus has had reason to store a position, and has not.
func (m *consumer) startCounting(maxAge time.Duration) {
	e, opened := &m.expiry, m.tracking.opened.info
	if t, state := &m.tracking, m.tracking.opened.streamInfo.State; state.FirstSeq <= opened.Delivered.Stream+1 { // nothing had gone yet
		t.last.Oldest = later(t.last.Oldest, state.FirstTime)
		e.last.Oldest = t.last.Oldest
	}
	isNew := opened.TimeStamp.Sub(opened.Created) < maxAge
	isFormat1 := opened.Config.Metadata[metadataFormat] == ""
	if !m.getsWholeStream() && (isNew || isFormat1 || m.stream.isWorkQueue()) {
		e.last.At, e.last.sampled = opened.TimeStamp, true // as if nothing had been waiting
	}
}

// expiresBy reports whether MaxAge will have removed a message before its retry is due, and then
// counts it. The server would drop it without a trace.
func (m *consumer) expiresBy(stored, due time.Time) bool {
	maxAge := m.stream.maxAge()
	if maxAge == 0 || due.Before(stored.Add(maxAge)) {
		return false
	}
	m.expiry.foreseen.add(stored)
	m.reportExpired(1)
	return true
}

func (m *consumer) reportExpired(n int64) {
	if n == 0 {
		return
	}
	total := fmt.Sprint(m.expiry.reported.Add(n))
	if !m.getsWholeStream() || m.expiry.inexact.Load() {
		total = "up to " + total
	}
	m.conn.Missed(m.spec.Name, n, fmt.Sprintf("the MaxAge of stream %s, %v, has run out for %s messages before they were handled", m.spec.Stream, m.stream.maxAge(), total))
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
