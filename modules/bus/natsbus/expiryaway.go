package natsbus

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// expiry.go counts the messages that expire before their first delivery. This file counts those
// that expire after it: they await a retry behind a slow handler, were handed back for another
// version, or went to a process that has died. The server drops them as if they were acknowledged.

// awayMessages is what one check saw of the messages that were delivered, were not
// acknowledged, and were not held by this process.
type awayMessages struct {
	count int
	held  []uint64 // the sequences that this process did hold
	// No unacknowledged message had a sequence before first, or was stored before oldest.
	first  uint64
	oldest time.Time
}

// countExpiredAway counts the messages that were away at the last check and have expired since.
// Another replica may have handled some at the last moment, so the count can be too high.
func (m *consumer) countExpiredAway(ctx context.Context, l *link, info *jetstream.ConsumerInfo, maxAge time.Duration) error {
	e := &m.expiry
	last, now := e.away, e.away
	now.held = m.puller.Load().heldSequences()
	now.count = max(info.NumAckPending-len(now.held), 0)
	isOld := func(a awayMessages) bool { return a.count > 0 && info.TimeStamp.Sub(a.oldest) >= maxAge/2 }

	if isOld(now) && info.AckFloor.Stream >= now.first {
		msg, err := m.stream.firstOfAny(ctx, l, filterOf(info.Config), info.AckFloor.Stream+1)
		if err != nil {
			return err
		}
		if msg == nil || msg.Sequence > info.Delivered.Stream {
			now.count = 0
		} else {
			now.first, now.oldest = msg.Sequence, msg.Time
		}
	}
	if isOld(last) {
		// This is read last, so that whatever has expired since info was read is counted now.
		stream, err := m.stream.lookUp(ctx, l)
		if err != nil {
			return err
		}
		if kept := stream.State.FirstSeq; kept > last.first && stream.TimeStamp.Sub(last.oldest) >= maxAge {
			expired := min(last.count, last.mostBefore(kept)) - e.foreseen.takeRemoved(stream.State)
			e.unreported += int64(max(expired, 0))
			now.first = max(now.first, kept)
			if now.first > info.Delivered.Stream {
				now.count = 0
			}
		}
	}
	e.foreseen.takeBefore(info.TimeStamp.Add(-2 * maxAge)) // those that no check saw go
	if now.count > 0 && now.oldest.Add(maxAge).Sub(info.TimeStamp) < min(2*checkEvery, maxAge/2) {
		m.checkSoon.Store(true) // so that a message that is handled late is not counted
	}
	e.away = now
	return nil
}

// mostBefore is how many of the messages can have a sequence before end.
func (a awayMessages) mostBefore(end uint64) int {
	most := int(end - a.first)
	for _, sequence := range a.held {
		if a.first <= sequence && sequence < end {
			most--
		}
	}
	return most
}

// heldSequences may be called on nil.
func (p *puller) heldSequences() (sequences []uint64) {
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for held := range p.held {
		sequences = append(sequences, held.sequence)
	}
	return sequences
}

// foreseenExpiries keeps messages from being counted twice. It has the times at which those
// were stored that [claim.follow] has counted ahead of their expiry.
type foreseenExpiries struct {
	mu     sync.Mutex // guards stored
	stored []time.Time
}

func (f *foreseenExpiries) add(stored time.Time) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stored = append(f.stored, stored)
}

// takeRemoved forgets the messages that the stream no longer has, and returns their number.
func (f *foreseenExpiries) takeRemoved(state jetstream.StreamState) int {
	if state.Msgs == 0 {
		return f.takeBefore(state.LastTime.Add(time.Nanosecond))
	}
	return f.takeBefore(state.FirstTime)
}

func (f *foreseenExpiries) takeBefore(t time.Time) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	had := len(f.stored)
	f.stored = slices.DeleteFunc(f.stored, t.After)
	return had - len(f.stored)
}
