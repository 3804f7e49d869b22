package natsbus

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/modules/bus"
)

// topic is one subscription on the server, which all of this process's at-most-once
// subscriptions with the same subject and group share. The server then sends a message
// once, however many of them there are.
type topic struct {
	topicKey
	slot     slot
	nc       *nats.Conn // the program's connection, or an extra one
	sub      *nats.Subscription
	refusals *refusalWatch
	users    int // members, and those about to be; the router's lock guards it

	mu      sync.Mutex // guards the rest
	inboxes []*bus.Inbox
	turn    int   // which member of a group got the last message
	err     error // why it has failed, if it has
}

type topicKey struct{ subject, group string }

func (t *topic) receive(msg *nats.Msg) {
	if msg.Header[headerResent] != nil {
		return
	}
	m := decode(msg)
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case len(t.inboxes) == 0:
	case len(t.inboxes) == 1, t.group != "":
		t.turn = (t.turn + 1) % len(t.inboxes)
		t.inboxes[t.turn].Put(m, nil)
	default:
		for _, inbox := range t.inboxes {
			inbox.PutShared(m)
		}
	}
}

func (t *topic) add(inbox *bus.Inbox) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.inboxes = append(t.inboxes, inbox)
	if t.err != nil {
		inbox.Fail(t.err)
	}
}

func (t *topic) remove(inbox *bus.Inbox) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.inboxes = slices.DeleteFunc(t.inboxes, func(other *bus.Inbox) bool { return other == inbox })
}

// fail tells the members that the topic gets no more messages.
func (t *topic) fail(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.err = err
	for _, inbox := range t.inboxes {
		inbox.Fail(err)
	}
}

func (t *topic) failure() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.err
}

// catchUp returns once the messages that have arrived so far have been put in the inboxes.
// It polls, because nats.go can signal that only for all of a connection's subscriptions.
func (t *topic) catchUp(ctx context.Context) {
	var target int64
	for ctx.Err() == nil {
		queued, _, queuedErr := t.sub.Pending()
		delivered, deliveredErr := t.sub.Delivered()
		if target == 0 {
			target = delivered + int64(queued)
		}
		if queuedErr != nil || deliveredErr != nil || queued == 0 || delivered > target {
			return
		}
		time.Sleep(100 * time.Microsecond)
	}
}

// member is the feed of an at-most-once subscription.
type member struct {
	*intake
	router *router
	topic  *topic
}

func (c *conn) joinTopic(ctx context.Context, spec bus.Spec, inbox *bus.Inbox) (bus.Feed, error) {
	m := &member{intake: &intake{conn: c, inbox: inbox}}
	err := c.try(ctx, c.Timeout(), func(ctx context.Context, l *link) error {
		m.attach(l)
		m.router = c.routerOf(l)
		return m.join(ctx, topicKey{spec.Subject, spec.Group})
	})
	if err != nil {
		return nil, classify(err)
	}
	c.track(m.intake)
	return m, nil
}

func (m *member) join(ctx context.Context, key topicKey) (err error) {
	var created bool
	m.topic, created, err = m.router.acquire(key)
	if err != nil {
		return err
	}
	// Messages from before this call may still be on their way to a topic that was open
	// already, and are not for this member. Those of a group are for any member.
	joinsLate := !created && key.group == ""
	if !joinsLate {
		m.topic.add(m.inbox)
	}
	if err := cmp.Or(m.topic.refusals.confirm(ctx), m.topic.failure()); err != nil {
		m.leave(ctx)
		return err
	}
	if joinsLate {
		m.topic.catchUp(ctx)
		m.topic.add(m.inbox)
	}
	return nil
}

// Stop takes in what the server has already sent.
func (m *member) Stop(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, m.conn.Timeout())
	defer cancel()
	m.leave(ctx)
	m.conn.untrack(m.intake)
}

func (m *member) leave(ctx context.Context) {
	t := m.topic
	defer t.remove(m.inbox)
	last := m.router.release(t)
	if last {
		m.conn.drain(ctx, t.nc, t.sub)
		m.router.dispose(t)
	} else if t.nc.IsConnected() {
		_ = t.nc.FlushWithContext(ctx) // if it fails, there is nothing more to take in
		t.catchUp(ctx)
	}
}

func (*member) Paused() bool                { return false }
func (*member) Lag() int64                  { return 0 }
func (*member) Close(context.Context) error { return nil }
