package natsbus

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/keelson/keelson/modules/natsclient"
)

// A server sends a connection one copy of a message for each topic that matches it, and cuts
// the connection if more than its max_pending is waiting. These keep well below the default
// of 64 MiB, beside what the pulls may bring.
const (
	// maxCopyBytes bounds the copies of one message on one connection.
	maxCopyBytes = 16 << 20
	maxCopies    = 16
	// maxUnreadBytes is how far this process's publishes may get ahead of its own reading.
	maxUnreadBytes = 8 << 20
)

// router holds the topics of one connection of the client. In the rare program where more
// than maxCopies topics could match one message, it puts the others on extra connections.
type router struct {
	conn *conn
	link *link

	copies   atomic.Int64  // the most copies of one message that any of the connections can get
	unread   atomic.Int64  // the bytes that publishes may have caused since the last flush
	flushing chan struct{} // is held by the one publish that flushes

	mu          sync.Mutex // guards the rest
	topics      map[topicKey]*topic
	ranks       map[rankKey]bool
	slots       map[slot]*slotUse
	connections []*connection // the first is the program's own connection
}

// slot stands for a set of topics of which at most one matches any message. They have
// different subjects, with their wildcards in the same places. Thousands of tenants thus
// take one slot, and several groups on one subject take a slot each.
type slot struct {
	wildcards string // the subject, less its literal tokens
	rank      int    // tells apart the topics that have the same subject
}

type rankKey struct {
	subject string
	rank    int
}

type slotUse struct {
	connection *connection
	topics     map[*topic]bool
}

// connection is a NATS connection with the number of slots that it carries.
type connection struct {
	nc    *nats.Conn
	slots int
}

// routerOf returns the router of l, and makes one when the client has a new connection.
func (c *conn) routerOf(l *link) *router {
	for {
		old := c.router.Load()
		if old != nil && old.link == l {
			return old
		}
		fresh := &router{
			conn: c, link: l, flushing: make(chan struct{}, 1), connections: []*connection{{nc: l.NATS}},
			topics: map[topicKey]*topic{}, ranks: map[rankKey]bool{}, slots: map[slot]*slotUse{},
		}
		if c.router.CompareAndSwap(old, fresh) {
			c.reportRefusedPublishes(l)
		}
	}
}

func wildcardsOf(subject string) string {
	tokens := strings.Split(subject, ".")
	for i, token := range tokens {
		if token != "*" && token != ">" {
			tokens[i] = ""
		}
	}
	wildcards := strings.Join(tokens, ".")
	if strings.Trim(wildcards, ".") == "" {
		return "" // literal subjects never overlap, whatever their lengths
	}
	return wildcards
}

// acquire adds a user to the topic for key, and opens the topic if there is none.
func (r *router) acquire(key topicKey) (t *topic, created bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	t = r.topics[key]
	if t != nil && t.failure() == nil {
		t.users++
		return t, false, nil
	}
	t = &topic{topicKey: key, users: 1}
	r.takeSlot(t)
	t.refusals = watchRefusals(r.link, t.nc, key.subject, nil, t.fail)
	t.sub, err = subscribe(t.nc, key.subject, key.group, t.receive)
	if err != nil {
		t.refusals.stop()
		r.freeSlot(t)
		return nil, false, err
	}
	r.topics[key] = t
	return t, true, nil
}

// release removes a user of t. If that was the last, the caller drains t and then calls dispose.
func (r *router) release(t *topic) (last bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	t.users--
	if t.users == 0 && r.topics[t.topicKey] == t {
		delete(r.topics, t.topicKey)
	}
	return t.users == 0
}

func (r *router) dispose(t *topic) {
	t.refusals.stop()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.freeSlot(t)
}

// takeSlot gives t a slot, and with it a connection. It needs the lock.
func (r *router) takeSlot(t *topic) {
	t.slot = slot{wildcards: wildcardsOf(t.subject)}
	for r.ranks[rankKey{t.subject, t.slot.rank}] {
		t.slot.rank++
	}
	r.ranks[rankKey{t.subject, t.slot.rank}] = true
	use := r.slots[t.slot]
	if use == nil {
		use = &slotUse{connection: r.connectionWithRoom(), topics: map[*topic]bool{}}
		use.connection.slots++
		r.slots[t.slot] = use
		r.countCopies()
	}
	use.topics[t] = true
	t.nc = use.connection.nc
}

// freeSlot undoes takeSlot, and closes an extra connection that has no topic left.
func (r *router) freeSlot(t *topic) {
	delete(r.ranks, rankKey{t.subject, t.slot.rank})
	use := r.slots[t.slot]
	if use == nil || !use.topics[t] { // its connection was lost
		return
	}
	delete(use.topics, t)
	if len(use.topics) > 0 {
		return
	}
	delete(r.slots, t.slot)
	use.connection.slots--
	if use.connection.slots == 0 && use.connection != r.connections[0] {
		r.dropConnection(use.connection)
		use.connection.nc.Close()
	}
	r.countCopies()
}

func (r *router) countCopies() {
	most := 0
	for _, l := range r.connections {
		most = max(most, l.slots)
	}
	r.copies.Store(int64(most))
}

// connectionWithRoom needs the lock.
func (r *router) connectionWithRoom() *connection {
	own := r.link.NATS
	room := int(min(max(maxCopyBytes/max(own.MaxPayload(), 1), 1), maxCopies))
	for _, l := range r.connections {
		if l.slots < room {
			return l
		}
	}
	// An extra connection does not reconnect. Its subscriptions restart instead.
	extra, options := &connection{}, own.Opts
	options.AllowReconnect = false
	options.DisconnectedErrCB, options.ReconnectedCB, options.ReconnectErrCB = nil, nil, nil
	options.ClosedCB = func(*nats.Conn) { r.connectionClosed(extra) }
	var err error
	extra.nc, err = options.Connect()
	if err != nil {
		r.conn.Log.Warn("many at-most-once subscriptions overlap, and an extra connection for them failed, so a large message could cut the shared one", zap.Error(err))
		return r.connections[0]
	}
	r.connections = append(r.connections, extra)
	return extra
}

func (r *router) dropConnection(dropped *connection) {
	r.connections = slices.DeleteFunc(slices.Clone(r.connections), func(l *connection) bool { return l == dropped })
}

// connectionClosed fails the topics of an extra connection, if it still had any.
func (r *router) connectionClosed(closed *connection) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.dropConnection(closed)
	for s, use := range r.slots {
		if use.connection != closed {
			continue
		}
		delete(r.slots, s)
		for t := range use.topics {
			t.fail(fmt.Errorf("its connection was closed: %w", natsclient.ErrDisconnected))
		}
	}
}

// pace holds back a publish of size bytes until this process has read the copies that its
// earlier publishes may have caused. A server slows a publisher down only a little before it
// cuts the subscriber, and here they are the same program.
func (r *router) pace(ctx context.Context, size int) {
	cost := int64(size) * r.copies.Load()
	for cost > 0 {
		unread := r.unread.Add(cost)
		if unread <= maxUnreadBytes || unread == cost {
			return
		}
		select {
		case r.flushing <- struct{}{}:
			r.flush(ctx)
			<-r.flushing
		case <-ctx.Done():
			return
		}
	}
}

// flush makes a round trip on each connection, unless another publish has just done so. The
// answer comes behind all that the server had for that connection.
func (r *router) flush(ctx context.Context) {
	if r.unread.Load() <= maxUnreadBytes {
		return
	}
	r.mu.Lock()
	connections := r.connections
	r.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, tryLimit)
	defer cancel()
	for _, l := range connections {
		if l.nc.IsConnected() {
			_ = l.nc.FlushWithContext(ctx) // the publish itself reports a connection that is lost
		}
	}
	r.unread.Store(0)
}
