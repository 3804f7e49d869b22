package natsbus

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

const (
	// tryLimit bounds one try of a request that is safe to repeat. A cluster that is
	// electing a leader does not answer at all.
	tryLimit = 3 * time.Second
	// mostDeclaring bounds the consumers being declared at once: a server drops
	// requests when thousands queue.
	mostDeclaring = 16
)

type link = natsclient.Conn

// conn is one generation of the backend, which outlasts any one connection.
type conn struct {
	bus.Setup
	client      *natsclient.Client
	groupCommit bool
	streams     map[string]*stream // fixed once open
	turns       chan struct{}
	feedCount   atomic.Int64

	ctx        context.Context // ends at Close
	end        context.CancelFunc
	background sync.WaitGroup

	mu      sync.Mutex // guards intakes, and what each has seen of the link
	intakes map[*intake]bool
}

func (c *conn) Publish(ctx context.Context, m bus.Message) error {
	return c.use(ctx, func(l *link) error {
		if len(m.Header) == 0 && m.ID == "" {
			return explain(l, &nats.Msg{Data: m.Data}, l.NATS.Publish(m.Subject, m.Data))
		}
		msg := encode(m)
		return explain(l, msg, l.NATS.PublishMsg(msg))
	})
}

func (c *conn) Request(ctx context.Context, m bus.Message) (answer bus.Message, err error) {
	err = c.client.Use(ctx, func(l *link) error {
		msg := encode(m)
		reply, err := l.NATS.RequestMsgWithContext(ctx, msg)
		if err == nil {
			answer = decode(reply)
		}
		return explain(l, msg, err)
	})
	if errors.Is(err, nats.ErrNoResponders) {
		return answer, bus.ErrNoResponders
	}
	return answer, err
}

// explain puts the client's refusal of msg in the bus's terms.
func explain(l *link, msg *nats.Msg, err error) error {
	switch {
	case err == nil:
	case errors.Is(err, nats.ErrMaxPayload):
		return fmt.Errorf("%w: %d bytes with its headers, and the server's max_payload is %d", bus.ErrTooLarge, payloadSize(msg), l.NATS.MaxPayload())
	case disconnected(err):
		return fmt.Errorf("%w: %w", natsclient.ErrDisconnected, err)
	case refusal(err) != nil:
		return refusal(err) // without the second "nats:" that the client puts before it
	}
	return err
}

// Close leaves what is buffered to the client, whose stop sends or reports it.
func (c *conn) Close(context.Context) error {
	c.end()
	c.background.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	for in := range c.intakes {
		in.inbox.Fail(fmt.Errorf("the bus has stopped: %w", lifecycle.ErrUnavailable))
	}
	return nil
}

func (c *conn) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, limited := ctx.Deadline(); limited {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, c.Timeout)
}

// use calls f, which must not wait, with a connection that is up.
func (c *conn) use(ctx context.Context, f func(*link) error) error {
	if !c.client.Connected() {
		var cancel context.CancelFunc
		ctx, cancel = c.bounded(ctx)
		defer cancel()
	}
	return c.client.Use(ctx, f)
}

// try makes a request, which ends at the limit, if not zero, or when the link is lost.
func (c *conn) try(ctx context.Context, limit time.Duration, f func(context.Context, *link) error) error {
	if limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, limit)
		defer cancel()
	}
	return c.client.WhileConnected(ctx, f)
}

// call repeats a request for as long as its failure may pass, within ctx or else the timeout.
func (c *conn) call(ctx context.Context, f func(context.Context, *link) error) error {
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	for n := 1; ; n++ {
		err := c.try(ctx, tryLimit, f)
		if !temporary(err) {
			return err
		}
		if !pause(ctx, n) {
			return gaveUp(ctx, err)
		}
	}
}

// followLink tells the feeds of each outage.
func (c *conn) followLink() {
	for {
		c.mu.Lock()
		state := c.client.State()
		for in := range c.intakes {
			in.follow(state)
		}
		c.mu.Unlock()
		select {
		case <-state.Changed():
		case <-c.ctx.Done():
			return
		}
	}
}

func (c *conn) track(in *intake) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.intakes[in] = true
	c.feedCount.Store(int64(len(c.intakes)))
	in.follow(c.client.State())
}

func (c *conn) untrack(in *intake) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.intakes, in)
	c.feedCount.Store(int64(len(c.intakes)))
}
