package lease

import (
	"context"
	"fmt"
	"sync"

	"github.com/cespare/xxhash/v2"

	"github.com/keelson/keelson/modules/fleet/internal/bucket"
)

// Group spreads leases evenly over the replicas that have joined it. Each name goes to one
// member by rendezvous hashing, so a member that joins N others takes about 1/(N+1) of the
// names, and no other name moves.
type Group struct {
	client  *Client
	name    string        // escaped
	joining chan struct{} // held while the membership is written
	left    sync.Once

	// The client's lock guards these.
	membership *Lease // a lease on a key of this replica's own
	held       map[*Lease]struct{}
}

// Join makes this replica a member of the named group, from the first Acquire until Leave.
// A member must try to acquire every name of the group, since the others leave some to it.
func (c *Client) Join(name string) (*Group, error) {
	g := &Group{client: c, name: bucket.Escape(name), joining: make(chan struct{}, 1), held: map[*Lease]struct{}{}}
	c.mu.Lock()
	defer c.mu.Unlock()
	if name == "" || c.groups[g.name] != nil {
		return nil, fmt.Errorf("lease: the group %q has no name, or this replica is already a member", name)
	}
	c.groups[g.name] = g
	return g, nil
}

// Acquire waits until the name falls to this replica, and its last holder has released it.
// The lease ends with [ErrMoved] when the name falls to another member.
func (g *Group) Acquire(ctx context.Context, name string) (*Lease, error) {
	return g.client.acquire(ctx, leaseKey(name), g)
}

// Leave lets the other members have this replica's names, each when its lease is released.
// A call of Acquire that is under way, or follows, waits until its context ends.
func (g *Group) Leave(ctx context.Context) {
	g.left.Do(func() { g.leave(ctx) })
}

func (g *Group) leave(ctx context.Context) {
	g.joining <- struct{}{} // never given back, so that the membership is not written again
	c := g.client
	c.mu.Lock()
	membership := g.membership
	if c.groups[g.name] == g {
		delete(c.groups, g.name)
	}
	c.mu.Unlock()
	if membership != nil {
		membership.Release(ctx)
	}
}

func (g *Group) isMember(s *session) bool {
	return g.membership != nil && g.membership.session == s && g.membership.ctx.Err() == nil
}

// join tries once to write the membership of the current session, if that has none.
func (g *Group) join(ctx context.Context) {
	select {
	case g.joining <- struct{}{}:
		defer func() { <-g.joining }()
	default:
		return // another caller is doing it
	}
	c := g.client
	c.mu.Lock()
	s, old := c.session, g.membership
	needed := s != nil && !g.isMember(s)
	c.mu.Unlock()
	if !needed {
		return
	}
	if old != nil {
		old.Release(ctx)
	}
	key := memberPrefix + g.name + "." + s.id
	var membership *Lease
	if reserved, _ := c.reserve(key, nil); reserved != nil {
		membership = c.take(ctx, reserved, key, nil)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	g.membership = membership
}

// memberChanged needs the client's lock, as does all that follows.
func (c *Client) memberChanged(group, id string, isMember bool) {
	if isMember {
		if c.members[group] == nil {
			c.members[group] = map[string]struct{}{}
		}
		c.members[group][id] = struct{}{}
	} else {
		delete(c.members[group], id)
		if len(c.members[group]) == 0 {
			delete(c.members, group)
		}
	}
	if g := c.groups[group]; g != nil {
		g.endMoved()
	}
	c.wake(group)
}

// chosen returns the id of the live member that key falls to.
func (v *view) chosen(group, key string) (id string) {
	var highest uint64
	for member := range v.members[group] {
		if _, live := v.replicas[member]; !live {
			continue
		}
		if score := xxhash.Sum64String(member + key); score >= highest {
			id, highest = member, score
		}
	}
	return id
}

func (g *Group) endMoved() {
	for l := range g.held {
		g.endIfMoved(l)
	}
}

func (g *Group) endIfMoved(l *Lease) {
	if chosen := g.client.chosen(g.name, l.key); chosen != "" && chosen != l.session.id {
		l.end(ErrMoved)
	}
}
