package lease

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/keelson/keelson/modules/fleet/internal/bucket"
)

// The keys of a scope. The value of the last two is the id of a replica.
const (
	replicaPrefix = "replica." // then the id. The value is a Replica, as JSON
	leasePrefix   = "lease."   // then the name
	memberPrefix  = "member."  // then the group, a dot and the id
)

// Replica is a process that has a heartbeat.
type Replica struct {
	// ID is random, and changes whenever the process has to begin a new heartbeat.
	ID       string        `json:"-"`
	Host     string        `json:"host"`
	PID      int           `json:"pid"`
	Duration time.Duration `json:"duration"`
	// Self is true for this process.
	Self bool `json:"-"`
}

// view is what the bucket says, arranged for quick answers. [Client.mu] guards it.
type view struct {
	replicas map[string]heartbeat           // by id; only those that have not ended
	claims   map[string]bucket.Entry        // the lease and member keys that name a replica
	members  map[string]map[string]struct{} // ids, by group

	// Those who wait are woken by closing a channel, which is made when first needed.
	keyChanged      map[string]chan struct{} // by lease key, and by group
	replicasChanged chan struct{}
}

// heartbeat is the latest one that was seen of a replica.
type heartbeat struct {
	Replica
	revision uint64
	seenAt   time.Time
}

func newView() view {
	return view{
		replicas: map[string]heartbeat{}, claims: map[string]bucket.Entry{}, members: map[string]map[string]struct{}{},
		keyChanged: map[string]chan struct{}{}, replicasChanged: make(chan struct{}),
	}
}

func (v *view) waitFor(key string) <-chan struct{} {
	if v.keyChanged[key] == nil {
		v.keyChanged[key] = make(chan struct{})
	}
	return v.keyChanged[key]
}

func (v *view) wake(key string) {
	if waiting := v.keyChanged[key]; waiting != nil {
		close(waiting)
		delete(v.keyChanged, key)
	}
}

func (v *view) wakeAll() {
	close(v.replicasChanged)
	v.replicasChanged = make(chan struct{})
	clear(v.keyChanged)
}

// changed takes in one change of the bucket.
func (c *Client) changed(entry bucket.Entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if id, ok := strings.CutPrefix(entry.Key, replicaPrefix); ok {
		c.replicaChanged(id, entry)
		return
	}
	if entry.Value == "" {
		delete(c.claims, entry.Key)
	} else {
		c.claims[entry.Key] = entry
	}
	if held := c.inUse[entry.Key]; held != nil && (entry.Revision == 0 || entry.Revision > held.token) {
		held.lose(ErrLost) // someone has changed the key by hand
	}
	if rest, ok := strings.CutPrefix(entry.Key, memberPrefix); ok {
		group, id, _ := strings.Cut(rest, ".")
		c.memberChanged(group, id, entry.Value != "")
	}
	c.wake(entry.Key)
}

func (c *Client) replicaChanged(id string, entry bucket.Entry) {
	_, wasLive := c.replicas[id]
	live := entry.Value != ""
	if live {
		beat := heartbeat{Replica: Replica{ID: id}, revision: entry.Revision, seenAt: time.Now()}
		_ = json.Unmarshal([]byte(entry.Value), &beat.Replica) // a value that cannot be read still expires, by this replica's duration
		beat.Duration = cmp.Or(beat.Duration, c.Duration())
		c.replicas[id] = beat
	} else {
		delete(c.replicas, id)
	}
	if !live && c.session != nil && c.session.id == id {
		c.session.end(ErrLost)
	}
	if live && !wasLive {
		for _, group := range c.groups {
			group.endMoved()
		}
	}
	if live != wasLive {
		c.wakeAll()
	}
}

// Replicas returns the replicas that have a heartbeat, as far as this one knows.
func (c *Client) Replicas() []Replica {
	c.mu.Lock()
	defer c.mu.Unlock()
	all := make([]Replica, 0, len(c.replicas))
	for id := range c.replicas {
		all = append(all, c.describe(id))
	}
	slices.SortFunc(all, func(a, b Replica) int {
		return cmp.Or(cmp.Compare(a.Host, b.Host), cmp.Compare(a.PID, b.PID), cmp.Compare(a.ID, b.ID))
	})
	return all
}

// Holder returns who has the lease of that name, and its token, as far as this replica knows.
func (c *Client) Holder(name string) (holder Replica, token uint64, held bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	claim := c.claims[leaseKey(name)]
	beat, live := c.replicas[claim.Value]
	if !live || time.Since(beat.seenAt) > expiry(beat.Duration) {
		return Replica{}, 0, false
	}
	return c.describe(claim.Value), claim.Revision, true
}

func (c *Client) describe(id string) Replica {
	r := c.replicas[id].Replica
	r.Self = c.session != nil && c.session.id == id
	return r
}

func leaseKey(name string) string { return leasePrefix + bucket.Escape(name) }
