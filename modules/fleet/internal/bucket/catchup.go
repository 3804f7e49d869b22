package bucket

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// CatchUp returns once the copy has every write that any replica had finished before the call.
func (c *Copy) CatchUp(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 2*requestTimeout)
	defer cancel()
	target, err := c.target(ctx)
	if err != nil {
		return err
	}
	for {
		advanced := c.unlessAt(target)
		if advanced == nil {
			return nil
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			return c.describe(ctx.Err())
		}
	}
}

// knownTarget is a result of revisionToReach, which holds while this is the bucket's last write.
type knownTarget struct {
	revision uint64
	sequence uint64
	at       time.Time // it tells the write from one to an earlier bucket of the same name
}

// target returns the revision that the copy must reach. It needs no read if the embedded server
// shows that nothing has been written since before the last one.
func (c *Copy) target(ctx context.Context) (uint64, error) {
	sequence, at, known := c.nats.LastWrite(c.streamName())
	if last := c.lastTarget.Load(); known && last != nil && last.sequence == sequence && last.at.Equal(at) {
		return last.revision, nil
	}
	revision, err := c.latest.do(ctx, c.revisionToReach)
	if known && err == nil {
		c.lastTarget.Store(&knownTarget{revision, sequence, at})
	}
	return revision, err
}

// revisionToReach first asks the stream's leader whether the copy lacks anything at all. That
// is nearly always not so, and costs the same for any number of keys.
func (c *Copy) revisionToReach(ctx context.Context) (uint64, error) {
	c.mu.Lock()
	position := c.position
	c.mu.Unlock()
	err := c.use(ctx, func(ctx context.Context, o *opened) error {
		_, err := o.stream.GetMsg(ctx, position+1, jetstream.WithGetMsgSubject(c.subject(">")))
		return err
	})
	switch {
	case errors.Is(err, jetstream.ErrMsgNotFound):
		return position, nil
	case err != nil:
		return 0, err
	}
	return c.latestRevision(ctx)
}

// latestRevision asks the stream's leader for the latest write under the prefix. The server
// looks at every key to answer, which takes it several milliseconds for 100,000.
func (c *Copy) latestRevision(ctx context.Context) (revision uint64, err error) {
	err = c.use(ctx, func(ctx context.Context, o *opened) error {
		msg, err := o.stream.GetLastMsgForSubject(ctx, c.subject(">"))
		if err == nil {
			revision = msg.Sequence
		}
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			return nil
		}
		return err
	})
	return revision, err
}

// unlessAt returns nil if the copy has reached target, and otherwise a channel to wait on.
func (c *Copy) unlessAt(target uint64) <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.position >= target {
		return nil
	}
	if c.advanced == nil {
		c.advanced = make(chan struct{})
	}
	return c.advanced
}

func (c *Copy) advance(position uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.position = position
	if c.advanced != nil {
		close(c.advanced)
		c.advanced = nil
	}
}

// sharedRead lets the callers that arrive during one read share the next. They cannot share
// the one under way, which may have been answered before a write that they know of.
type sharedRead struct {
	turn chan struct{} // held during a read

	mu   sync.Mutex // guards next
	next *readResult
}

type readResult struct {
	done     chan struct{}
	revision uint64
	err      error
	// callerLeft says that the caller who made the read gave up, so the others must read again.
	callerLeft bool
}

func (s *sharedRead) do(ctx context.Context, read func(context.Context) (uint64, error)) (uint64, error) {
	for {
		result := s.join()
		select {
		case <-result.done:
		case <-ctx.Done():
			return 0, ctx.Err()
		case s.turn <- struct{}{}:
			if s.begin(result) {
				result.revision, result.err = read(ctx)
				result.callerLeft = ctx.Err() != nil
				close(result.done)
			}
			<-s.turn
		}
		if !result.callerLeft || ctx.Err() != nil {
			return result.revision, result.err
		}
	}
}

func (s *sharedRead) join() *readResult {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next == nil {
		s.next = &readResult{done: make(chan struct{})}
	}
	return s.next
}

// begin reports whether result is still to be read. If it is not, it is done.
func (s *sharedRead) begin(result *readResult) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next != result {
		return false
	}
	s.next = nil
	return true
}
