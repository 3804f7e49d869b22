package bucket

import (
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

const (
	// purgeAfter is how long a removal stays in the bucket. A watch that has not been checked
	// for half of that time may have missed one, and so starts again.
	purgeAfter = time.Minute
	// The bounds of one check, during which the watch is not read.
	maxPurges    = 100
	maxPurgeTime = 100 * time.Millisecond
)

// purge deletes old removals, so that the bucket does not grow with every key that ever was.
func (c *Copy) purge(ctx context.Context, stream jetstream.Stream) error {
	began := time.Now()
	for _, entry := range c.dueForPurge() {
		if time.Since(began) > maxPurgeTime {
			return nil
		}
		// The sequence keeps a later write to the key safe.
		err := stream.Purge(ctx, jetstream.WithPurgeSubject(c.subject(entry.Key)), jetstream.WithPurgeSequence(entry.Revision+1))
		if err != nil {
			return err
		}
		c.drop(entry.Key, entry.Revision)
	}
	return nil
}

func (c *Copy) dueForPurge() (due []Entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key, since := range c.obsolete {
		if len(due) < maxPurges && time.Since(since) > purgeAfter {
			due = append(due, Entry{Key: key, Revision: c.entries[key].Revision})
		}
	}
	return due
}
