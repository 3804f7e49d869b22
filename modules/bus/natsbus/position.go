package natsbus

import (
	"context"
	"hash/crc32"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// The server does not say which messages it has removed, or why. The bus works that out by
// comparing a consumer's position at two times with what its stream then held. This file takes
// the positions, and positionstore.go keeps them for the next process. expiry.go counts what
// MaxAge has removed, and removed.go reports the rest.

// position is how far a consumer had come at one time, by the server's clock. The server's own
// record does not move past the messages of other subjects, and a purge moves it as if they had
// been handled, so it cannot show what a subscription has missed.
type position struct {
	At      time.Time `json:"at"`
	Created time.Time `json:"created"` // of the consumer
	// No undelivered message was stored before Oldest.
	Oldest time.Time `json:"oldest,omitzero"`
	progress

	first       uint64 // the stream's first sequence
	redelivered uint64 // this process's count of redeliveries
	received    uint64 // and of all deliveries
	rewinds     uint64
	link        <-chan struct{} // stands for the state of the connection
	// sampled says that this process took the position while it was fetching messages.
	sampled bool
}

// progress is the part of a position that stays the same while nothing happens.
type progress struct {
	// Every message up to Sequence had been delivered, was of another subject, or had been reported.
	Sequence uint64 `json:"sequence,omitzero"`
	// Delivered is the server's own record of that.
	Delivered      uint64 `json:"delivered,omitzero"`
	Deliveries     uint64 `json:"deliveries,omitzero"`
	Unacknowledged int    `json:"unacknowledged,omitzero"`
	Undelivered    uint64 `json:"undelivered,omitzero"`
	Retry          retry  `json:"retry,omitzero"`
	Filter         uint32 `json:"filter"` // the CRC-32 of the consumer's subjects

	// Last is the stream's last sequence, and Deleted its count of gaps before that.
	Last    uint64 `json:"last,omitzero"`
	Deleted int    `json:"deleted,omitzero"`
	// Closed says that the replica had stopped fetching from a stream that removes what is handled.
	Closed bool `json:"closed,omitzero"`
}

// retry is, of the messages that a process has sent back, the one that is due last.
type retry struct {
	Sequence uint64 `json:"sequence"`
	Stored   int64  `json:"stored"` // in Unix nanoseconds, as is Due
	Due      int64  `json:"due"`
	// AckWait is the consumer's at the time. The server counts from that, so a change moves the retry.
	AckWait time.Duration `json:"ackWait"`
}

// isOf tells the position of a consumer from that of an earlier one of its name. The servers of a
// cluster, and one that has restarted, differ slightly on when a consumer was created.
func (p position) isOf(info *jetstream.ConsumerInfo) bool {
	return p.Created.Equal(info.Created) || p.Created.Sub(info.Created).Abs() <= time.Second && p.At.After(info.Created)
}

// firstDeliveriesSince counts another replica's redeliveries too, so it may be too high.
func (p position) firstDeliveriesSince(earlier position) int64 {
	return max(p.deliveriesSince(earlier)-int64(p.redelivered-earlier.redelivered), 0)
}

func (p position) deliveriesSince(earlier position) int64 {
	return max(int64(p.Deliveries)-int64(earlier.Deliveries), 0)
}

// tracking is what a consumer remembers of its positions. Its lock guards all but the atomics.
type tracking struct {
	last    position
	stored  position // as it was last read from or given to the store
	resumed bool     // the stored position has been read, or cannot matter
	// opened is what the server said before this process fetched anything.
	opened   reading
	retry    atomic.Pointer[retry]
	rewinds  atomic.Uint64
	received atomic.Uint64
}

// reading is what the server says of a consumer, and what was known just before.
type reading struct {
	consumer *jetstream.ConsumerInfo
	stream   *jetstream.StreamInfo
	retry    *retry
	rewinds  uint64
	received uint64
	link     <-chan struct{}
}

// read reads the consumer, after its stream unless that has been read since the given time. If
// only the consumer cannot be read, the rest of the result is still good.
func (m *consumer) read(ctx context.Context, l *link, since time.Time) (r reading, err error) {
	r = reading{retry: m.tracking.retry.Load(), rewinds: m.tracking.rewinds.Load(), received: m.tracking.received.Load(), link: m.conn.client.State().Changed()}
	r.stream, err = m.stream.lookUpSince(ctx, l, since)
	if err == nil {
		r.consumer, err = consumerInfo(ctx, l, m.spec.Stream, m.name)
	}
	return r, err
}

func (r reading) keepsHandled() bool { return r.stream.Config.Retention == jetstream.LimitsPolicy }

// positionAt returns the position that follows earlier.
func (m *consumer) positionAt(r reading, earlier position) position {
	info, state := r.consumer, r.stream.State
	p := position{
		At: info.TimeStamp, Created: info.Created, Oldest: earlier.Oldest,
		first: max(state.FirstSeq, 1), redelivered: m.redelivered.Load(), received: m.tracking.received.Load(),
		rewinds: r.rewinds, link: r.link, sampled: true,
		progress: progress{
			Delivered: info.Delivered.Stream, Deliveries: info.Delivered.Consumer, Unacknowledged: info.NumAckPending, Undelivered: info.NumPending,
			Filter: crc32.ChecksumIEEE([]byte(strings.Join(filterOf(info.Config), " "))),
			Last:   max(state.LastSeq, info.Delivered.Stream+info.NumPending), Deleted: state.NumDeleted,
		},
	}
	p.Sequence = max(earlier.Sequence, p.Delivered, p.first-1)
	if info.NumPending == 0 {
		p.Sequence, p.Oldest = max(p.Sequence, state.LastSeq), r.stream.TimeStamp
	}
	if r.retry != nil && r.retry.Due > p.At.UnixNano() && r.retry.Sequence > info.AckFloor.Stream {
		p.Retry = *r.retry
	}
	return p
}

// retrying is told that a message will next be delivered after delay.
func (m *consumer) retrying(p place, delay time.Duration) {
	due := time.Now().Add(time.Duration(m.expiry.clockSkew.Load()) + delay)
	info := m.latest.Load()
	if m.expiresBy(time.Unix(0, p.stored), due) || p.sequence <= info.AckFloor.Stream {
		return
	}
	if last := m.tracking.retry.Load(); last == nil || last.Due < due.UnixNano() {
		m.tracking.retry.Store(&retry{p.sequence, p.stored, due.UnixNano(), info.Config.AckWait})
	}
}

// noteDelivery is told of each message that comes to this process.
func (t *tracking) noteDelivery(sequence uint64) {
	t.received.Add(1)
	if waiting := t.retry.Load(); waiting != nil && waiting.Sequence == sequence {
		t.retry.CompareAndSwap(waiting, nil)
	}
}

// begin notes the consumer as it was before this process fetched anything.
func (m *consumer) begin(r reading) {
	m.tracking.opened, m.tracking.last = r, m.positionAt(r, position{})
	m.expiry.begin(r.consumer, r.stream)
}

// resume takes over the position that an earlier process stored, and reports what has been removed since.
func (m *consumer) resume(ctx context.Context, l *link) error {
	t := &m.tracking
	if t.resumed {
		return nil
	}
	var stored position
	info, state := t.opened.consumer, t.opened.stream.State
	if m.stream.Name != delayedStream && (state.Msgs < state.LastSeq || m.stream.maxAge() > 0 || info.NumAckPending > 0) {
		var err error
		if stored, err = m.stream.storedPosition(ctx, m.name); err != nil {
			return err
		}
	}
	if !stored.isOf(info) {
		stored = position{}
	}
	if err := m.resumeExpiry(ctx, l, stored); err != nil {
		return err
	}
	m.reportRemovedWhileClosed(stored)
	if waiting := stored.Retry; waiting.Sequence > info.AckFloor.Stream && waiting.Due > t.last.At.UnixNano() {
		t.retry.CompareAndSwap(nil, &waiting)
		t.last.Retry = waiting
	}
	t.resumed, t.stored, t.last.Oldest = true, stored, later(t.last.Oldest, stored.Oldest)
	if m.stream.maxAge() == 0 { // else what has expired is still to be counted
		m.storePosition()
	}
	return nil
}

// checkPosition reports what has been removed since the last check, and moves the position on.
func (m *consumer) checkPosition(ctx context.Context, l *link, r reading) error {
	t := &m.tracking
	if !t.last.isOf(r.consumer) { // it was deleted, and another replica has created it again
		t.retry.Store(nil)
		r.retry, t.resumed = nil, false
		m.begin(r)
	}
	if err := m.resume(ctx, l); err != nil {
		return err
	}
	now := m.positionAt(r, t.last)
	if err := m.checkRemoved(ctx, l, r, now); err != nil {
		return err
	}
	if err := m.checkOvertaken(ctx, l, r, &now); err != nil {
		return err
	}
	t.last = now
	if err := m.checkExpiry(ctx, l, r); err != nil {
		return err
	}
	t.last.Sequence, t.last.Oldest = max(now.Sequence, m.expiry.last.Sequence), later(now.Oldest, m.expiry.last.Oldest)
	t.last.Closed = m.open.Err() != nil && !r.keepsHandled()
	m.storePosition()
	return nil
}

// storePosition stores the position if it has changed. It also keeps the stored one too young for
// anything after it to have expired, and young enough for triesStream to keep it.
func (m *consumer) storePosition() {
	t, every := &m.tracking, triesMaxAge/7
	if maxAge := m.stream.maxAge(); maxAge > 0 {
		every = min(max(maxAge/3, time.Second), every)
	}
	if m.stream.Name != delayedStream && (t.last.progress != t.stored.progress || t.last.At.Sub(t.stored.At) >= every) {
		t.stored = t.last
		m.stream.positions.put(m.name, t.last)
	}
}

// recordAtClose takes a last position, unless nothing can have happened since the one before. If
// that fails, the next process counts from an older one, which can only make it count too many.
func (m *consumer) recordAtClose(ctx context.Context, unsettled bool) {
	if m.stream.Name == delayedStream || !m.conn.client.Connected() {
		return
	}
	closed, last := time.Now(), m.tracking.stored
	_ = m.conn.try(ctx, tryLimit, func(ctx context.Context, l *link) error {
		stream, err := m.stream.lookUpSince(ctx, l, closed)
		idle := !unsettled && !last.At.IsZero() && last.Unacknowledged == 0 && last.Undelivered == 0
		if err != nil || idle && stream.State.LastSeq == last.Sequence && stream.Config.Retention == jetstream.LimitsPolicy {
			return err
		}
		select {
		case m.conn.consumerRequests <- struct{}{}:
			defer func() { <-m.conn.consumerRequests }()
			return m.inspect(ctx, l, closed)
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}
