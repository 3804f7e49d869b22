package lease

import (
	"context"
	"time"
)

// Lease is a name that this replica holds. It must be released.
type Lease struct {
	client  *Client
	session *session
	group   *Group // nil for a lease that does not move
	key     string
	token   uint64
	ctx     context.Context
	end     context.CancelCauseFunc
	held    context.Context // the parent of ctx, which a move does not end
	lose    context.CancelCauseFunc
}

// Context ends when the holder must stop its work, with the cause [ErrLost] or [ErrMoved].
// After ErrMoved, no other replica starts until the lease is released or lost.
func (l *Lease) Context() context.Context { return l.ctx }

// Lost is closed when the lease is lost, even after it has begun to move, or is released.
// Work that is still running then has [Client.Grace] before another replica may start.
func (l *Lease) Lost() <-chan struct{} { return l.held.Done() }

// Valid reports whether new work may begin. It reads the clock, because after a pause of the
// process other goroutines may run before the timer that ends [Lease.Context].
func (l *Lease) Valid() bool {
	if time.Until(*l.session.validUntil.Load()) < 0 {
		l.session.end(ErrLost)
		return false
	}
	return l.ctx.Err() == nil
}

// Token is greater than that of every earlier holder of the name.
func (l *Lease) Token() uint64 { return l.token }

// Release lets another replica take the name at once. Call it only after the work has
// stopped. If the broker cannot be told now, it is told later, or the lease expires.
func (l *Lease) Release(ctx context.Context) {
	c := l.client
	l.lose(context.Canceled)
	if l.session.ctx.Err() == nil && c.store.Connected() {
		_, _ = c.swap(ctx, l.key, "", l.token) // cleanUp repeats it if it fails
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inUse[l.key] == l {
		delete(c.inUse, l.key)
		c.wake(l.key)
	}
	if l.group != nil {
		delete(l.group.held, l)
	}
}

// Acquire waits until this replica holds the name. It waits through any outage, and fails
// only when ctx ends, which has no effect on a lease that it has returned.
func (c *Client) Acquire(ctx context.Context, name string) (*Lease, error) {
	return c.acquire(ctx, leaseKey(name), nil)
}

// acquire takes key. With a group, it does so only while it is this member's turn.
func (c *Client) acquire(ctx context.Context, key string, group *Group) (*Lease, error) {
	for ctx.Err() == nil {
		if group != nil {
			group.join(ctx)
		}
		s, changes := c.reserve(key, group)
		if s == nil {
			changes.wait(ctx)
			continue
		}
		l := c.take(ctx, s, key, group)
		if l != nil {
			return l, nil
		}
		changes.retryIn = c.retryWait()
		changes.wait(ctx)
	}
	return nil, ctx.Err()
}

// changes is what may make a lease free.
type changes struct {
	key, members, replicas <-chan struct{}
	retryIn                time.Duration // no limit unless positive
}

func (c changes) wait(ctx context.Context) {
	var retry <-chan time.Time
	if c.retryIn > 0 {
		retry = time.After(c.retryIn)
	}
	select {
	case <-c.key:
	case <-c.members:
	case <-c.replicas:
	case <-retry:
	case <-ctx.Done():
	}
}

// reserve returns the session if key looks free, and then keeps other callers from it.
func (c *Client) reserve(key string, group *Group) (*session, changes) {
	c.mu.Lock()
	defer c.mu.Unlock()
	next := changes{key: c.waitFor(key), replicas: c.replicasChanged, retryIn: time.Until(c.notBefore)}
	s := c.session
	if s == nil || s.ctx.Err() != nil || next.retryIn > 0 {
		return nil, next
	}
	if group != nil {
		next.members = c.waitFor(group.name)
		if !group.isMember(s) {
			next.retryIn = c.retryWait()
		}
		if c.chosen(group.name, key) != s.id {
			return nil, next
		}
	}
	holder := c.claims[key].Value
	_, live := c.replicas[holder]
	local, used := c.inUse[key]
	if used && local == nil {
		next.retryIn = c.retryWait() // another caller is trying, and may fail
	}
	if used || live && holder != s.id {
		return nil, next
	}
	c.inUse[key] = nil
	return s, next
}

// take writes a reserved key. If that fails, it gives up the reservation and returns nil.
func (c *Client) take(ctx context.Context, s *session, key string, group *Group) *Lease {
	var token uint64
	claim := c.store.Entry(key)
	if claim.Value == "" || claim.Value == s.id || c.confirmEnded(ctx, claim.Value) {
		token, _ = c.swap(ctx, key, s.id, claim.Revision) // the caller tries again
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if token == 0 || s.ctx.Err() != nil {
		delete(c.inUse, key)
		return nil
	}
	l := &Lease{client: c, session: s, group: group, key: key, token: token}
	l.held, l.lose = context.WithCancelCause(s.ctx)
	l.ctx, l.end = context.WithCancelCause(l.held)
	c.inUse[key] = l
	if group != nil {
		group.held[l] = struct{}{}
		group.endIfMoved(l)
	}
	return l
}

// confirmEnded reports whether a replica's heartbeat has ended for good. The view alone
// cannot say so of a key that it lacks, since it may only be behind.
func (c *Client) confirmEnded(ctx context.Context, id string) bool {
	stored := c.store.Entry(replicaPrefix + id)
	if stored.Revision != 0 {
		return stored.Value == ""
	}
	_, err := c.swap(ctx, stored.Key, "", 0)
	return err == nil
}
