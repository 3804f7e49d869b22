package lease

import (
	"context"
	"strings"
	"time"

	"github.com/keelson/keelson/modules/fleet/internal/bucket"
)

// cleanUp ends the heartbeats of replicas that have died, and frees the keys that name this
// replica by mistake. Each write is a compare-and-swap, so a view that is out of date does no
// harm, and a write that fails is simply tried again in the next round.
func (c *Client) cleanUp(ctx context.Context) {
	for {
		expired, next := c.expiredHeartbeats()
		unused, orphans := c.unusedClaims()
		for _, entry := range append(expired, unused...) {
			_, _ = c.swap(ctx, entry.Key, "", entry.Revision)
		}
		for _, key := range orphans {
			c.store.Discard(key)
		}
		if len(expired) > 0 {
			next = time.Now().Add(c.retryWait())
		}
		if !sleep(ctx, time.Until(next)) {
			return
		}
	}
}

// expiredHeartbeats also returns when to look again.
func (c *Client) expiredHeartbeats() (expired []bucket.Entry, next time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	next = now.Add(min(heartbeatInterval(c.Duration()), time.Second)) // another replica may have a shorter duration
	for id, beat := range c.replicas {
		expiresAt := beat.seenAt.Add(expiry(beat.Duration))
		if !expiresAt.After(now) {
			expired = append(expired, bucket.Entry{Key: replicaPrefix + id, Revision: beat.revision})
		} else if expiresAt.Before(next) {
			next = expiresAt
		}
	}
	return expired, next
}

// unusedClaims returns the keys that name this replica although it does not use them: a
// release failed, or a write was stored after its caller had given up. It also returns the
// member keys of replicas that are gone.
func (c *Client) unusedClaims() (unused []bucket.Entry, orphans []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session == nil {
		return nil, nil
	}
	for key, claim := range c.claims {
		_, used := c.inUse[key]
		_, live := c.replicas[claim.Value]
		switch {
		case claim.Value == c.session.id && !used:
			unused = append(unused, claim)
		case !live && strings.HasPrefix(key, memberPrefix):
			orphans = append(orphans, key)
		}
	}
	return unused, orphans
}
