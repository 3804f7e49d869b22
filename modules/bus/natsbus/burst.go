package natsbus

import (
	"context"
	"encoding/json"
	"errors"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// This file is group commit for a replicated stream, whose leader writes the messages that reach it
// together as one entry of its log. A burst is ordinary publishes, sent back to back, and each has its
// own answer. So no setting, quota or second stream can tell them from lone ones.

// maxBurstWait is how long a burst that lacks an answer holds up the next. Each publish's own try
// is running meanwhile, so it is far below tryLimit.
const maxBurstWait = 50 * time.Millisecond

// publishInBurst is [publishAlone], except that the message may wait for others.
func (c *committer) publishInBurst(ctx context.Context, l *link, msg *nats.Msg) (*jetstream.PubAck, error) {
	if end := c.beginDirect(); end != nil {
		ack, err := publishAlone(ctx, l, msg)
		end(err == nil && !ack.Duplicate)
		return ack, err
	}
	r := c.await(ctx, l, msg)
	switch {
	case r.goAlone:
		return publishAlone(ctx, l, msg)
	case r.err != nil:
		return nil, r.err
	}
	return readAck(r.answer)
}

// readAck gives the results that nats.go does for a lone publish.
func readAck(answer *nats.Msg) (*jetstream.PubAck, error) {
	if len(answer.Data) == 0 && answer.Header.Get("Status") == "503" {
		return nil, jetstream.ErrNoStreamResponse
	}
	var body struct {
		jetstream.PubAck
		Error *jetstream.APIError
	}
	switch err := json.Unmarshal(answer.Data, &body); {
	case err == nil && body.Error != nil:
		return nil, body.Error
	case err != nil || body.Stream == "":
		return nil, jetstream.ErrInvalidJSAck
	}
	return &body.PubAck, nil
}

// sendBurst returns once every caller has left, with its answer or without.
func (c *committer) sendBurst(inbox *burstInbox, burst []*waiter, began time.Time) {
	first := inbox.expect(burst)
	defer inbox.forget(first, len(burst))
	for i, w := range burst {
		w.msg.Reply = inbox.prefix + strconv.FormatUint(first+uint64(i), 10)
		if w.link != inbox.link || w.ctx.Err() != nil { // the connection has changed meanwhile
			inbox.settle(first+uint64(i), result{goAlone: true})
		} else if err := w.link.NATS.PublishMsg(w.msg); err != nil {
			inbox.settle(first+uint64(i), result{err: err})
		}
	}
	for _, w := range burst {
		select {
		case <-w.ctx.Done():
		case <-c.stream.conn.ctx.Done():
		}
	}
	c.score(len(burst), time.Since(began), nil)
}

// burstInbox gets the answers to all the bursts on one connection.
type burstInbox struct {
	link     *link
	prefix   string // with a publish's number, it makes the reply subject
	refusals *refusalWatch
	refused  atomic.Bool

	mu      sync.Mutex // guards the rest
	next    uint64
	waiters map[uint64]*waiter
}

var errInboxRefused = errors.New("the broker refused the subscription for answers")

// confirmedBurstInbox returns the inbox of the present connection, once the server has accepted it.
func (c *conn) confirmedBurstInbox() (inbox *burstInbox, err error) {
	c.burstInboxMu.Lock()
	defer c.burstInboxMu.Unlock()
	err = c.try(c.ctx, tryLimit, func(ctx context.Context, l *link) error {
		if c.burstInbox == nil || c.burstInbox.link != l {
			opened, err := c.openBurstInbox(l)
			if err != nil {
				return err
			}
			c.burstInbox = opened
		}
		inbox = c.burstInbox
		switch {
		case inbox.refused.Load():
			return errInboxRefused
		case inbox.refusals.confirmedAt.Load() == inbox.refusals.reconnects():
			return nil
		}
		return inbox.refusals.confirm(ctx)
	})
	return inbox, err
}

// openBurstInbox subscribes until the connection or the bus closes.
func (c *conn) openBurstInbox(l *link) (*burstInbox, error) {
	in := &burstInbox{link: l, prefix: l.NATS.NewInbox() + ".", waiters: map[uint64]*waiter{}}
	in.refusals = watchRefusals(l, l.NATS, in.prefix+"*", nil, func(error) { in.refused.Store(true) })
	sub, err := subscribe(l.NATS, in.prefix+"*", "", in.receive)
	if err != nil {
		in.refusals.stop()
		return nil, err
	}
	stop := context.AfterFunc(c.ctx, func() {
		in.refusals.stop()
		_ = sub.Unsubscribe() // it fails only if the connection has closed
	})
	sub.SetClosedHandler(func(string) { stop() })
	return in, nil
}

// expect numbers the publishes of a burst, and returns the first number.
func (in *burstInbox) expect(burst []*waiter) (first uint64) {
	in.mu.Lock()
	defer in.mu.Unlock()
	first = in.next
	for _, w := range burst {
		in.waiters[in.next] = w
		in.next++
	}
	return first
}

func (in *burstInbox) forget(first uint64, count int) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for i := range uint64(count) {
		delete(in.waiters, first+i)
	}
}

func (in *burstInbox) receive(answer *nats.Msg) {
	if number, err := strconv.ParseUint(strings.TrimPrefix(answer.Subject, in.prefix), 10, 64); err == nil {
		in.settle(number, result{answer: answer})
	}
}

// settle gives a publish its result. If two streams answer, the first counts, as for a lone publish.
func (in *burstInbox) settle(number uint64, r result) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if w := in.waiters[number]; w != nil {
		delete(in.waiters, number)
		w.result <- r
	}
}
