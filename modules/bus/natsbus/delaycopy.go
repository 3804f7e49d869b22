package natsbus

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
)

const (
	// clockSkew allows for the clocks of the two servers that lead a stream and delayedStream.
	clockSkew = time.Second
	// storedIDsLast is how long a [storedIDs] is kept after its last use.
	storedIDsLast = 10 * time.Second
)

// storedIDs is what a subject has had since some time. Messages that are overdue together share
// one, so that the subject is read once for all of them.
type storedIDs struct {
	mu          sync.Mutex // guards the rest
	from, until time.Time
	next        uint64               // the sequence to go on reading from
	storedAt    map[string]time.Time // by the id on the wire
	forget      *time.Timer
}

// isStoredAlready looks for a copy of a due message that is too old for the stream to find by its
// id. A relay leaves one if it dies just after storing it, and no other runs for that long.
func (c *conn) isStoredAlready(ctx context.Context, stream string, m bus.Message, due time.Time) (bool, error) {
	_, now := c.delays.clock.at(time.Now())
	remembered := now.Add(-c.streams[stream].latest.Load().Config.Duplicates / 2)
	if due.After(remembered) {
		return false, nil
	}
	since := due.Add(-clockSkew)
	last, err := c.readLast(ctx, stream, m.Subject)
	if errors.Is(err, jetstream.ErrMsgNotFound) || err == nil && last.Time.Before(since) {
		return false, nil
	}
	if err != nil {
		return false, err
	}

	entry, _ := c.delays.storedIDs.LoadOrStore(m.Subject, &storedIDs{})
	ids, _ := entry.(*storedIDs)
	ids.mu.Lock()
	defer ids.mu.Unlock()
	if ids.forget == nil {
		ids.forget = time.AfterFunc(storedIDsLast, func() { c.delays.storedIDs.CompareAndDelete(m.Subject, ids) })
	}
	ids.forget.Stop()
	defer ids.forget.Reset(storedIDsLast)

	if ids.storedAt == nil || since.Before(ids.from) {
		from := since.Add(-time.Minute) // the others are due at about the same time, in any order
		next, err := c.firstStoredSince(ctx, stream, m.Subject, from, last.Sequence)
		if err != nil {
			return false, err
		}
		ids.from, ids.until, ids.next, ids.storedAt = from, time.Time{}, next, map[string]time.Time{}
	}
	if ids.until.Before(remembered) {
		if err := ids.readUntil(ctx, c, stream, m.Subject, now); err != nil {
			return false, err
		}
	}
	return !ids.storedAt[idOf(encode(m))].Before(since), nil
}

func (ids *storedIDs) readUntil(ctx context.Context, c *conn, stream, subject string, until time.Time) error {
	for stored, err := range c.scan(ctx, stream, subject, ids.next) {
		if err != nil {
			return err
		}
		if stored.Time.After(until) {
			break
		}
		ids.storedAt[stored.Header.Get(jetstream.MsgIDHeader)], ids.next = stored.Time, stored.Sequence+1
	}
	ids.until = until
	return nil
}

// firstStoredSince returns a sequence, at most last, before which all of a subject's messages are older than since.
func (c *conn) firstStoredSince(ctx context.Context, stream, subject string, since time.Time, last uint64) (uint64, error) {
	first := uint64(1)
	for first < last {
		middle := first + (last-first)/2
		stored, err := c.readNext(ctx, stream, subject, middle)
		switch {
		case err == nil && stored.Time.Before(since):
			first = stored.Sequence + 1
		case err == nil, errors.Is(err, jetstream.ErrMsgNotFound):
			last = middle
		default:
			return 0, err
		}
	}
	return last, nil
}
