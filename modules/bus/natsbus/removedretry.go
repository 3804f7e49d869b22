package natsbus

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// This file follows messages that this process has sent back, until they come again or leave the
// consumer. One that leaves was either handled by another replica or removed.

const (
	maxFollowed = 16
	// triesLinger is how long a message's tries may outlast its acknowledgement.
	triesLinger = 2 * tryLimit
)

// retry is a message that is followed.
type retry struct {
	Sequence uint64 `json:"sequence"`
	Stored   int64  `json:"stored"` // in Unix nanoseconds, as are the other times
	Due      int64  `json:"due"`
	// AckWait is the consumer's at the time. The server counts from that, so a change moves the retry.
	AckWait time.Duration `json:"ackWait"`
	// Recorded says that its tries are stored, and so that whoever acknowledges it deletes them.
	Recorded bool `json:"recorded,omitzero"`
	// Elsewhere says that another replica may have had it.
	Elsewhere bool `json:"elsewhere,omitzero"`
	// Held says that it was removed while a replica held it; see [consumer.retryToStore].
	Held bool `json:"held,omitzero"`

	elsewhere int64 // the count of deliveries to others, before it was due
	looked    int64 // when it was last found in the stream
	left      int64 // when it was first found to have left it
}

// retries is the followed messages of one consumer.
type retries struct {
	mu   sync.Mutex // guards the rest
	list []retry
	// received counts the deliveries to this process, and lastDelivery is the consumer's number for the last.
	received, lastDelivery uint64
}

// noteDelivery is told of each message that comes to this process.
func (f *retries) noteDelivery(sequence nats.SequencePair) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.received, f.lastDelivery = f.received+1, sequence.Consumer
	f.list = slices.DeleteFunc(f.list, func(r retry) bool { return r.Sequence == sequence.Stream })
}

// deliveredElsewhere is how many of the consumer's deliveries, which are at least that many, have not come to this process.
func (f *retries) deliveredElsewhere(deliveries uint64) int64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	return int64(max(f.lastDelivery, deliveries)) - int64(f.received)
}

func byDue(a, b retry) int { return cmp.Compare(a.Due, b.Due) }

func (f *retries) all() []retry {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.list)
}

// add reports whether there was room. It makes some by giving up a message that was due before now.
func (f *retries) add(waiting retry, now time.Time) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.list) >= maxFollowed {
		old := slices.IndexFunc(f.list, func(r retry) bool { return r.Due < now.UnixNano() && r.left == 0 })
		if old < 0 {
			return false
		}
		f.list = slices.Delete(f.list, old, old+1)
	}
	f.list = append(f.list, waiting)
	return true
}

// replace does nothing if the message has come again meanwhile.
func (f *retries) replace(old, updated retry) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if i := slices.Index(f.list, old); i >= 0 {
		f.list[i] = updated
	}
}

// forget reports whether any of them was still followed.
func (f *retries) forget(some ...retry) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	had := len(f.list)
	f.list = slices.DeleteFunc(f.list, func(r retry) bool { return slices.Contains(some, r) })
	return len(f.list) < had
}

// retryOf describes a message that is due after delay, and gives the server's time.
func (m *consumer) retryOf(p place, delay time.Duration) (retry, time.Time) {
	now, info := time.Now().Add(time.Duration(m.expiry.clockSkew.Load())), m.latest.Load()
	return retry{
		Sequence: p.sequence, Stored: p.stored, Due: now.Add(delay).UnixNano(), AckWait: info.Config.AckWait,
		elsewhere: m.tracking.retries.deliveredElsewhere(0),
	}, now
}

// isDueBy allows for the difference between the clocks.
func (r retry) isDueBy(p position) bool { return r.Due < p.At.Add(time.Second).UnixNano() }

// at notes whether another replica may have had the message by the time of a position.
func (r retry) at(p position) retry {
	if r.isDueBy(p) {
		r.Elsewhere = r.Elsewhere || r.elsewhere != p.elsewhere
	} else {
		r.elsewhere = p.elsewhere
	}
	return r
}

// retryToStore is the message that the next process should follow. That is one that this process
// holds though the consumer has dropped it, since a kill would lose it, or else the one that is due last.
func (m *consumer) retryToStore(p position) (chosen retry) {
	if held, ok := m.puller.Load().heldUpTo(m.latest.Load().AckFloor.Stream); ok && (held.sequence < p.first || p.Deleted > 0) {
		return retry{Sequence: held.sequence, Stored: held.stored, Elsewhere: true, Held: true}
	}
	if followed := m.tracking.retries.all(); len(followed) > 0 {
		chosen = slices.MaxFunc(followed, byDue).at(p)
		chosen.elsewhere, chosen.looked = 0, 0 // which are no reason to store it again
	}
	return chosen
}

// markDeleted marks the held messages that have been deleted from the middle of a stream that
// keeps them all, which the consumer does not show. It may be called on nil.
func (p *puller) markDeleted(ctx context.Context, l *link, since time.Time) error {
	if len(p.heldSequences()) == 0 {
		return nil
	}
	stream, err := p.consumer.stream.lookUpSince(ctx, l, since)
	if err != nil {
		return err
	}
	if n := stream.State.NumDeleted; n == 0 || n > maxListedGaps || stream.Config.Retention != jetstream.LimitsPolicy || keepsRemoving(stream.Config) {
		return nil
	}
	gaps, err := p.consumer.stream.gapsSince(ctx, l, since)
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range p.held {
		if _, found := slices.BinarySearch(gaps, c.sequence); found {
			c.deleted = true
		}
	}
	return err
}

// heldUpTo returns the last message that is held and not acknowledged, of those that are up to a
// sequence or deleted. It may be called on nil.
func (p *puller) heldUpTo(sequence uint64) (last place, ok bool) {
	if p == nil {
		return last, false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for held, c := range p.held {
		if last.sequence < held.sequence && (held.sequence <= sequence || c.deleted) && !c.acknowledging {
			last = held
		}
	}
	return last, last.sequence > 0
}

// follow is told that the message will next be delivered after delay.
func (c *claim) follow(ctx context.Context, delay time.Duration) {
	m := c.consumer
	waiting, now := m.retryOf(c.place, delay)
	waiting.Recorded = c.triesSequence != 0
	if m.expiresBy(time.Unix(0, c.stored), now.Add(delay)) || !m.tracking.retries.add(waiting, now) {
		return
	}
	// Nothing else tells another replica's acknowledgement from a removal.
	if !waiting.Recorded && m.marksRetries() && c.conn.roster.hasOthers() {
		marked := waiting
		marked.Recorded = c.ensureTries(ctx)
		m.tracking.retries.replace(waiting, marked)
	}
}

func (m *consumer) marksRetries() bool {
	return m.stream.isWorkQueue() && m.stream.Name != delayedStream
}

// awaitingRetry counts the followed messages that were removed.
func (i interval) awaitingRetry(ctx context.Context, l *link) (gone removal, err error) {
	for _, old := range i.retries {
		waiting := old.at(i.now)
		waiting.Elsewhere = waiting.Elsewhere || waiting.AckWait != i.info.Config.AckWait
		settled := waiting.Sequence <= i.info.AckFloor.Stream
		if err := i.lookFor(ctx, l, &waiting, settled); err != nil {
			return gone, err
		}
		if !settled && old.left == 0 { // if it has just gone, that may be after the position
			i.tracking.retries.replace(old, waiting)
			continue
		}
		removed, err := i.mayBeUnhandled(ctx, l, waiting)
		switch {
		case err != nil:
			return gone, err
		case removed && waiting.Elsewhere && waiting.Recorded && i.now.At.Sub(time.Unix(0, waiting.left)) < triesLinger:
			i.tracking.retries.replace(old, waiting)
		case !i.tracking.retries.forget(old) || !removed: // it has just come again, or was handled
		case waiting.Elsewhere:
			gone.possible++
		default:
			gone.known = max(gone.known+1, int64(i.then.Unacknowledged-i.now.Unacknowledged))
		}
	}
	return gone, nil
}

// lookFor notes if the message has left the stream. An earlier one may keep it from showing as
// settled, so an overdue one is looked for too, ever less often.
func (i interval) lookFor(ctx context.Context, l *link, waiting *retry, settled bool) (err error) {
	now := i.now.At.UnixNano()
	isOverdue := waiting.isDueBy(i.then) && now-waiting.Due > 2*max(waiting.looked-waiting.Due, 0)
	if waiting.left != 0 || !settled && !isOverdue {
		return nil
	}
	isGone := settled && !i.keepsHandled()
	if !isGone {
		isGone, err = i.lacks(ctx, l, waiting.Sequence)
	}
	if waiting.looked = now; isGone {
		waiting.left = now
	}
	return err
}

func (i interval) lacks(ctx context.Context, l *link, sequence uint64) (bool, error) {
	stream, err := i.stream.lookUpSince(ctx, l, i.at)
	if err != nil {
		return false, err
	}
	if state := stream.State; sequence < state.FirstSeq || state.NumDeleted == 0 {
		return sequence < state.FirstSeq, nil
	}
	next, err := i.stream.firstOfAny(ctx, l, []string{">"}, sequence)
	return next == nil || next.Sequence != sequence, err
}

// mayBeUnhandled is for a message that has left the consumer. It leaves one that has expired to [expiry].
func (i interval) mayBeUnhandled(ctx context.Context, l *link, waiting retry) (bool, error) {
	if maxAge := i.stream.maxAge(); waiting.left == 0 || maxAge > 0 && i.now.At.Sub(time.Unix(0, waiting.Stored)) >= maxAge {
		return false, nil
	}
	if !waiting.Recorded {
		return i.keepsHandled() || !waiting.Elsewhere || waiting.Held, nil
	}
	_, err := i.conn.streams[triesStream].firstFrom(ctx, l, i.triesSubject(place{waiting.Sequence, waiting.Stored}), 1)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return false, nil
	}
	return err == nil, err
}
