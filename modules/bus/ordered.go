package bus

import (
	"context"
	"time"
)

// OrderedFeed is the [Feed] of a subscription whose [Spec] has OrderBy. One process at a time
// owns the subscription, and the others stand by. The owner's feed puts messages in the inbox in
// the stream's order, each with an [OrderedClaim], and only while it holds every earlier message
// that is not acknowledged. Its Stop need not wait, since no other process may go on before Close.
type OrderedFeed interface {
	Feed
	// Standby reports whether this process is waiting to own the subscription, and names the
	// process that does, if that is known. It only reads memory.
	Standby() (owner string, standby bool)
	// Full reports whether the feed holds as much as it may, while more messages wait.
	Full() bool
}

// OrderedClaim is the [Claim] of an [OrderedFeed]. Its Ack returns nil only once the broker has
// confirmed it. After any other result, no other claim that the feed has given out can begin.
type OrderedClaim interface {
	Claim
	// Keep ends a call of the handler in place of Retry. The message stays here, and may Begin again.
	Keep()
	// Contexts returns one context that ends when the claim can no longer begin, and one that ends
	// when a running handler must stop, because another process may soon be given the message.
	Contexts() (begin, run context.Context)
}

// ExclusiveFeed is a [Feed] that can keep other processes from running handlers, so that a
// replayed dead letter does not break the promise of InOrder or OrderBy.
type ExclusiveFeed interface {
	Feed
	// Exclude returns once no other process runs a handler of the subscription, and keeps it so
	// until end is called. For a subscription that has no order it does nothing.
	Exclude(ctx context.Context) (end func(), err error)
}

// headClaim is the claim that a [try] sees for the message at the head of a key's queue. It only
// notes how the try ended, so that the key can wait for what follows without holding a worker.
type headClaim struct {
	OrderedClaim
	began, acknowledged bool
	retryIn             time.Duration
}

func (c *headClaim) Begin() bool {
	c.began = c.OrderedClaim.Begin()
	return c.began
}

func (c *headClaim) Ack(context.Context) error {
	c.acknowledged = true
	return nil
}

func (c *headClaim) Retry(_ context.Context, delay time.Duration) error {
	c.retryIn = delay
	return nil
}

// Backlog reports none, since a retry here takes no new message's place on the broker.
func (*headClaim) Backlog() (undelivered, unacknowledged int) { return 0, 0 }

// standby is for the status.
func (s *subscription) standby() (owner string, standby bool) {
	if g := s.current.Load(); g != nil && g.keys != nil {
		return g.keys.feed.Standby()
	}
	return "", false
}
