package natsbus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
)

// The server does not say which messages MaxAge has removed. This file works that out by
// comparing a consumer's position at two times with where its stream now begins.

// position is how far a consumer had come at one time, by the server's clock. The server's own
// record does not move past the messages of other subjects, so it cannot show that an idle
// subscription had missed nothing. The bus therefore stores a position for the next process.
type position struct {
	At      time.Time `json:"at"`
	Created time.Time `json:"created"` // of the consumer
	// Every message up to Sequence had been delivered, was of another subject, or had been
	// counted as expired.
	Sequence uint64 `json:"sequence"`
	// No undelivered message was stored before Oldest.
	Oldest         time.Time `json:"oldest"`
	Deliveries     uint64    `json:"deliveries"`
	Unacknowledged int       `json:"unacknowledged"`

	filter      []string
	undelivered uint64
	redelivered uint64 // this process's count of redeliveries
	// sampled says that this process took the position while it was fetching messages.
	sampled bool
}

// firstDeliveriesSince counts another replica's redeliveries too, so it may be too high.
func (p position) firstDeliveriesSince(earlier position) int64 {
	return max(int64(p.Deliveries)-int64(earlier.Deliveries)-int64(p.redelivered-earlier.redelivered), 0)
}

// expiry is what a consumer remembers in order to count expired messages.
type expiry struct {
	last    position
	stored  position // as it was last read from or written to the server
	resumed bool     // the stored position has been read, or cannot matter
	// opened is the consumer as it was before this process fetched anything.
	opened     *jetstream.ConsumerInfo
	unreported int64 // expired before they were handled, and not yet reported
	discarded  int64 // had left the stream undelivered when the consumer was opened
	away       awayMessages
	foreseen   foreseenExpiries

	reported atomic.Int64 // in all, since it was opened
	// clockSkew is the server's time less this process's.
	clockSkew atomic.Int64
}

// begin notes the consumer as it was before this process fetched anything.
func (e *expiry) begin(info *jetstream.ConsumerInfo, stream *jetstream.StreamInfo) {
	e.last = position{
		Created: info.Created, Sequence: info.Delivered.Stream, Deliveries: info.Delivered.Consumer, Unacknowledged: info.NumAckPending,
	}
	e.opened = info
	if info.Delivered.Consumer > 0 && stream.Config.Retention == jetstream.LimitsPolicy {
		e.discarded = int64(stream.State.FirstSeq) - 1 - int64(info.Delivered.Stream)
	}
	e.clockSkew.Store(int64(time.Until(info.TimeStamp)))
	if stream.Config.MaxAge > 0 && stream.State.FirstSeq > info.Delivered.Stream && stream.Config.Retention == jetstream.LimitsPolicy {
		e.unreported = int64(info.NumAckPending) // they expired while the server was down
	}
}

// checkExpiry counts what has expired since the last check. streamBefore was read before info.
func (m *consumer) checkExpiry(ctx context.Context, l *link, info *jetstream.ConsumerInfo, streamBefore *jetstream.StreamInfo) error {
	e, maxAge := &m.expiry, m.stream.maxAge()
	e.clockSkew.Store(int64(time.Until(info.TimeStamp)))
	now := position{
		At: info.TimeStamp, Created: info.Created, Sequence: max(e.last.Sequence, info.Delivered.Stream), Oldest: e.last.Oldest,
		Deliveries: info.Delivered.Consumer, Unacknowledged: info.NumAckPending,
		filter: filterOf(info.Config), undelivered: info.NumPending, redelivered: m.redelivered.Load(), sampled: true,
	}
	if info.NumPending == 0 {
		now.Sequence, now.Oldest = max(now.Sequence, streamBefore.State.LastSeq), streamBefore.TimeStamp
	}
	if maxAge == 0 || now.At.Sub(e.last.Oldest) < maxAge {
		if err := m.checkRemoved(ctx, l, info, now); err != nil {
			return err
		}
	}
	if maxAge == 0 {
		e.last, e.resumed = now, true
		return nil
	}
	if err := m.resume(ctx, l, maxAge); err != nil {
		return err
	}
	now.Sequence, now.Oldest = max(now.Sequence, e.last.Sequence), later(now.Oldest, e.last.Oldest)
	if now.At.Sub(e.last.Oldest) >= maxAge/2 {
		if err := m.countExpired(ctx, l, info, &now); err != nil {
			return err
		}
	}
	e.last = now
	if err := m.countExpiredAway(ctx, l, info, maxAge); err != nil {
		return err
	}
	expired := e.unreported
	e.unreported = 0
	m.reportExpired(expired)
	if expired > 0 || now.At.Sub(e.stored.At) >= storeEvery(maxAge) || e.stored.Unacknowledged > 0 && now.Unacknowledged == 0 {
		m.storePosition(ctx)
	}
	return nil
}

// storeEvery keeps the stored position too young for anything after it to have expired, and
// young enough for triesStream to keep it.
func storeEvery(maxAge time.Duration) time.Duration {
	return min(max(maxAge/3, time.Second), triesMaxAge/7)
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
		sinceLast := now.At.Sub(last.At)
		if last.sampled && (sinceLast < maxAge || sinceLast < checkEvery && !m.getsWholeStream()) {
			n = min(n, int64(last.undelivered))
		}
		m.expiry.unreported += max(n, 0)
	}
	now.Sequence = max(now.Sequence, removed)
	if next != nil {
		now.Sequence, now.Oldest = max(now.Sequence, next.Sequence-1), next.Time
	}
	return nil
}

// getsWholeStream reports whether every message of the stream is for this consumer.
func (m *consumer) getsWholeStream() bool {
	filter := filterOf(m.latest.Load().Config)
	return !slices.ContainsFunc(storedSubjects(m.stream.latest.Load().Config), func(subject string) bool { return !covered(filter, subject) })
}

// resume takes over the position that an earlier process stored.
func (m *consumer) resume(ctx context.Context, l *link, maxAge time.Duration) error {
	e := &m.expiry
	if e.resumed {
		return nil
	}
	msg, err := m.conn.readLast(ctx, triesStream, m.positionSubject())
	if err != nil && !errors.Is(err, jetstream.ErrMsgNotFound) {
		return err
	}
	var stored position
	if err != nil || json.Unmarshal(msg.Data, &stored) != nil || stored.Created.Sub(e.last.Created).Abs() > time.Second {
		e.resumed = true
		m.startCounting(maxAge)
		return nil
	}
	// A message that awaited a retry leaves no trace when it expires. It has, if nothing was
	// delivered or stored here since, and the stream now begins after all that was delivered.
	if vanished := stored.Unacknowledged - e.last.Unacknowledged; vanished > 0 && stored.Deliveries == e.last.Deliveries {
		stream, err := m.stream.lookUp(ctx, l)
		if err != nil {
			return err
		}
		if stream.State.FirstSeq > e.opened.Delivered.Stream && stream.TimeStamp.Sub(stored.At) > maxAge/2 {
			e.unreported += int64(vanished)
		}
	}
	e.resumed = true
	e.stored = stored
	e.last.Sequence, e.last.Oldest = max(e.last.Sequence, stored.Sequence), stored.Oldest
	return nil
}

// startCounting is for a consumer with no stored position. The server's own record then has to
// do, but in a stream that has other subjects too it would make most of what has gone look
// lost. So that is counted only if the bus has had reason to store a position, and has not.
func (m *consumer) startCounting(maxAge time.Duration) {
	e := &m.expiry
	isNew := e.opened.TimeStamp.Sub(e.opened.Created) < maxAge
	isFormat1 := e.opened.Config.Metadata[metadataFormat] == ""
	if !m.getsWholeStream() && (isNew || isFormat1 || m.stream.isWorkQueue()) {
		e.last.At, e.last.sampled = e.opened.TimeStamp, true // as if nothing had been waiting
	}
}

func (m *consumer) positionSubject() string {
	return triesPrefix + m.spec.Stream + "." + m.name + positionSuffix
}

// storePosition may fail, as it does at a full quota. The next process then counts from an
// older position, which can only make it count too many.
func (m *consumer) storePosition(ctx context.Context) {
	e := &m.expiry
	e.stored = e.last
	_, err := m.conn.streams[triesStream].appendAlone(ctx, &nats.Msg{Subject: m.positionSubject(), Data: []byte(asJSON(e.last))})
	if err != nil {
		m.conn.Log.Debug("a position was not stored", zap.String("subscription", m.spec.Name), zap.Error(err))
	}
}

// recordAtClose stores the position if the next process could not do without it.
func (m *consumer) recordAtClose(ctx context.Context, unsettled bool) {
	e := &m.expiry
	if m.stream.maxAge() == 0 || !m.conn.client.Connected() || !unsettled && e.stored.Unacknowledged == 0 {
		return
	}
	e.stored.At = time.Time{}                // makes the check store it
	_ = m.conn.try(ctx, tryLimit, m.inspect) // see storePosition
}

// retrying is told that a message will next be delivered after delay, and counts it if MaxAge
// will have removed it by then. The server would drop it without a trace.
func (m *consumer) retrying(stored time.Time, delay time.Duration) {
	maxAge := m.stream.maxAge()
	due := time.Now().Add(time.Duration(m.expiry.clockSkew.Load()) + delay)
	if maxAge > 0 && !due.Before(stored.Add(maxAge)) {
		m.expiry.foreseen.add(stored)
		m.reportExpired(1)
	}
}

func (m *consumer) reportExpired(n int64) {
	if n == 0 {
		return
	}
	total := fmt.Sprint(m.expiry.reported.Add(n))
	if !m.getsWholeStream() {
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
