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

// behindAfter is how long a process may fetch nothing, and still count as keeping up.
const behindAfter = 100 * time.Millisecond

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
	sentBack    uint64 // and of the messages that it has sent back for a retry
	elsewhere   int64  // see [retries.deliveredElsewhere]
	rewinds     uint64
	away        int             // unacknowledged, and not held by this process
	stuck       bool            // a message has been unacknowledged since the position before
	taken       time.Time       // by this process's clock
	takenBefore time.Time       // and when the position before was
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
	Floor          uint64 `json:"floor,omitzero"` // no message up to it was unacknowledged
	Retry          retry  `json:"retry,omitzero"` // see [consumer.retryToStore]
	Filter         uint32 `json:"filter"`         // the CRC-32 of the consumer's subjects

	// Last is the stream's last sequence, and Deleted its count of gaps before that.
	Last    uint64 `json:"last,omitzero"`
	Deleted int    `json:"deleted,omitzero"`

	// These are for a stream that removes what is handled.
	Closed bool `json:"closed,omitzero"` // the replica had stopped fetching
	Shared bool `json:"shared,omitzero"` // others may remove its messages too
	Full   bool `json:"full,omitzero"`   // it was near a limit at which it discards old messages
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

// tracking is what a consumer remembers of its positions. Its lock guards the first group of fields.
type tracking struct {
	last    position
	stored  position // as it was last read from or given to the store
	resumed bool     // the stored position has been read, or cannot matter
	// opened is what the server said before this process fetched anything.
	opened reading
	busy   bool // at the last review, a new message would have had to wait
	behind bool // that has lasted for a while, at some time since the last check
	doubt  doubt

	retries  retries
	rewinds  atomic.Uint64
	sentBack atomic.Uint64
}

// reading is what the server says of a consumer, and what was known just before.
type reading struct {
	info       *jetstream.ConsumerInfo
	streamInfo *jetstream.StreamInfo
	at         time.Time // when the answer came, by this process's clock
	retries    []retry
	rewinds    uint64
	link       <-chan struct{}
}

// read reads the consumer, after its stream unless that has been read since the given time. If
// only the consumer cannot be read, the rest of the result is still good.
func (m *consumer) read(ctx context.Context, l *link, since time.Time) (r reading, err error) {
	r = reading{retries: m.tracking.retries.all(), rewinds: m.tracking.rewinds.Load(), link: m.conn.client.State().Changed()}
	r.streamInfo, err = m.stream.lookUpSince(ctx, l, since)
	if err == nil {
		r.info, err = consumerInfo(ctx, l, m.spec.Stream, m.name)
	}
	r.at = time.Now()
	return r, err
}

func (r reading) isReplicated() bool {
	return r.info.Cluster != nil && len(r.info.Cluster.Replicas) > 0
}
func (r reading) keepsHandled() bool { return r.streamInfo.Config.Retention == jetstream.LimitsPolicy }

// positionAt returns the position that follows earlier.
func (m *consumer) positionAt(r reading, earlier position) position {
	info, config, state := r.info, r.streamInfo.Config, r.streamInfo.State
	p := position{
		At: info.TimeStamp, Created: info.Created, Oldest: earlier.Oldest,
		first: max(state.FirstSeq, 1), redelivered: m.redelivered.Load(), elsewhere: m.tracking.retries.deliveredElsewhere(info.Delivered.Consumer),
		sentBack: m.tracking.sentBack.Load(), taken: r.at, takenBefore: earlier.taken,
		rewinds: r.rewinds, link: r.link, sampled: true, away: max(info.NumAckPending-len(m.puller.Load().heldSequences()), 0),
		progress: progress{
			Delivered: info.Delivered.Stream, Deliveries: info.Delivered.Consumer, Unacknowledged: info.NumAckPending, Undelivered: info.NumPending,
			Filter: crc32.ChecksumIEEE([]byte(strings.Join(filterOf(info.Config), " "))),
			Last:   max(state.LastSeq, info.Delivered.Stream+info.NumPending), Deleted: state.NumDeleted,
		},
	}
	p.Sequence = max(earlier.Sequence, p.Delivered, p.first-1)
	if info.NumPending == 0 {
		p.Sequence, p.Oldest = max(p.Sequence, state.LastSeq), r.streamInfo.TimeStamp
	}
	p.Floor = p.Sequence
	if info.NumAckPending > 0 {
		p.Floor = max(earlier.Floor, info.AckFloor.Stream, p.first-1)
		p.stuck = p.Floor < earlier.Delivered || earlier.At.IsZero() && !m.conn.roster.hasOthers()
	}
	if !r.keepsHandled() {
		isNear := func(used uint64, limit int64) bool { return limit > 0 && int64(used) >= limit-limit/10 }
		p.Shared = state.Consumers > 1 || config.Retention != jetstream.WorkQueuePolicy
		p.Full = discardsOld(config) && (isNear(state.Msgs, config.MaxMsgs) || isNear(state.Bytes, config.MaxBytes))
	}
	return p
}

// notePace is called at each review. A moment without a pull is not being behind.
func (m *consumer) notePace() {
	t, p, wasBusy := &m.tracking, m.puller.Load(), m.tracking.busy
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	t.busy = !p.closed && (p.pending > 0 || p.wanted == 0 && len(p.held) > 0 || p.atLimit()) || m.latest.Load().Paused
	t.behind = t.behind || t.busy && (wasBusy || time.Since(p.lastArrival) > behindAfter)
}

// begin notes the consumer as it was before this process fetched anything.
func (m *consumer) begin(r reading) {
	m.tracking.opened, m.tracking.last = r, m.positionAt(r, position{})
	m.expiry.begin(r.info, r.streamInfo)
}

// resume takes over the position that an earlier process stored, and reports what has been removed since.
func (m *consumer) resume(ctx context.Context, l *link) error {
	t := &m.tracking
	if t.resumed {
		return nil
	}
	var stored position
	info, state := t.opened.info, t.opened.streamInfo.State
	if m.stream.Name != delayedStream && (state.Msgs < state.LastSeq || m.stream.maxAge() > 0 || info.NumAckPending > 0) {
		var err error
		if stored, err = m.stream.storedPosition(ctx, m.name); err != nil {
			return err
		}
	}
	if stored = laterPosition(stored, positionInMetadata(info)); !stored.isOf(info) {
		stored = position{}
	}
	if err := m.checkRemovedWhileClosed(ctx, l, stored); err != nil {
		return err
	}
	if err := m.resumeExpiry(ctx, l, stored); err != nil {
		return err
	}
	t.resumed, t.stored, t.last.Oldest, t.last.Floor = true, stored, later(t.last.Oldest, stored.Oldest), max(t.last.Floor, stored.Floor)
	if m.stream.maxAge() == 0 { // else what has expired is still to be counted
		m.storePosition()
	}
	return nil
}

// checkRemovedWhileClosed compares the stored position, which may be zero, with the one at which the consumer was opened.
func (m *consumer) checkRemovedWhileClosed(ctx context.Context, l *link, stored position) error {
	r, now := m.tracking.opened, m.tracking.last
	if stored.At.IsZero() { // the server's own record has to do
		whole := m.getsWholeStream()
		if now.Deliveries > 0 && r.keepsHandled() && m.stream.maxAge() == 0 && (whole || r.info.Config.Metadata[metadataFormat] != "") {
			m.reportRemoved(interval{whole: whole}.passed(int64(now.first-1) - int64(now.Delivered)))
		}
		return nil
	}
	isOpenElsewhere := r.info.NumWaiting > 0 || stored.At.After(now.At)
	stored.elsewhere = now.elsewhere - now.deliveriesSince(stored)
	if waiting := stored.Retry; waiting.Sequence > 0 && m.puller.Load() == nil { // else it may have come here meanwhile
		waiting.elsewhere = stored.elsewhere
		// A lone server that crashes forgets its last deliveries, and a message that seems new keeps its tries.
		if waiting.isDueBy(now) && !r.keepsHandled() && !stored.Closed && !r.isReplicated() {
			waiting.Elsewhere, waiting.Recorded = true, false
		}
		m.tracking.retries.add(waiting, now.At)
		r.retries = []retry{waiting}
	}
	if isOpenElsewhere {
		return nil
	}
	stored.sampled, stored.away, stored.redelivered, stored.sentBack = false, stored.Unacknowledged, now.redelivered, now.sentBack
	return m.checkRemoved(ctx, l, r, stored, now)
}

// checkPosition reports what has been removed since the last check, and moves the position on.
func (m *consumer) checkPosition(ctx context.Context, l *link, r reading) error {
	t := &m.tracking
	if !t.last.isOf(r.info) { // it was deleted, and another replica has created it again
		t.retries.forget(r.retries...)
		r.retries, t.resumed = nil, false
		m.begin(r)
	}
	if err := m.resume(ctx, l); err != nil {
		return err
	}
	now := m.positionAt(r, t.last)
	if err := m.checkRemoved(ctx, l, r, t.last, now); err != nil {
		return err
	}
	if err := m.puller.Load().markDeleted(ctx, l, r.at.Add(-checkEvery)); err != nil {
		return err
	}
	if err := m.passOthers(ctx, l, r, &now); err != nil {
		return err
	}
	t.last, t.behind = now, t.behind && t.busy
	if err := m.checkExpiry(ctx, l, r); err != nil {
		return err
	}
	t.last.Sequence, t.last.Oldest = max(now.Sequence, m.expiry.last.Sequence), later(now.Oldest, m.expiry.last.Oldest)
	t.last.Closed = m.open.Err() != nil && !r.keepsHandled()
	m.storePosition()
	return nil
}

// passOthers is for a backlog in part of a stream that discards old messages. It moves now up to the
// first message that waits, so that discarding those of other subjects is no loss.
func (m *consumer) passOthers(ctx context.Context, l *link, r reading, now *position) error {
	if !discardsOld(r.streamInfo.Config) || now.Undelivered == 0 || m.getsWholeStream() {
		return nil
	}
	next, err := m.stream.firstOfAny(ctx, l, filterOf(r.info.Config), now.Sequence+1)
	if next != nil {
		now.Sequence = max(now.Sequence, next.Sequence-1)
	}
	return err
}

// storePosition stores the position if it has changed. It also keeps the stored one too young for
// anything after it to have expired, and young enough for triesStream to keep it.
func (m *consumer) storePosition() {
	t, every := &m.tracking, triesMaxAge/7
	t.last.Retry = m.retryToStore(t.last)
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
		idle := !unsettled && !last.At.IsZero() && last.Unacknowledged == 0 && last.Undelivered == 0 && !last.Retry.Held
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
