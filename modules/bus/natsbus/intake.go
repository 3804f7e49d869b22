package natsbus

import (
	"context"
	"fmt"

	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

// intake is what both kinds of feed have in common: an inbox, which it tells when the
// connection is lost and when it is back.
type intake struct {
	conn    *conn
	inbox   *bus.Inbox
	resumed func() // called after a reconnection, if set
	nc      *nats.Conn
	seen    <-chan struct{} // stands for the state of the connection that it last acted on
}

func (c *conn) Subscribe(ctx context.Context, spec bus.Spec, inbox *bus.Inbox) (bus.Feed, error) {
	if spec.OrderBy {
		return c.pullInOrder(ctx, spec, inbox)
	}
	if spec.Stream != "" {
		return c.pull(ctx, spec, inbox)
	}
	return c.joinTopic(ctx, spec, inbox)
}

// attach records the connection on which the feed is about to subscribe.
func (in *intake) attach(l *link) {
	in.nc = l.NATS
	state := in.conn.client.State()
	if state.Conn == l && state.Err == nil {
		in.seen = state.Changed()
	}
}

// follow acts on a change of the connection. However brief that was, messages may be missing.
func (in *intake) follow(state natsclient.State) {
	if in.seen == state.Changed() {
		return
	}
	in.seen = state.Changed()
	if state.Conn == nil || state.Conn.NATS != in.nc {
		in.inbox.Fail(fmt.Errorf("its connection was closed: %w", natsclient.ErrDisconnected))
		return
	}
	in.inbox.Interrupt()
	if state.Err != nil {
		return
	}
	in.inbox.Resume()
	if in.resumed != nil {
		in.resumed()
	}
}

// subscribe opens a NATS subscription for a function that never waits. nats.go is told to
// drop nothing, because the inbox is the bound that counts what it discards.
func subscribe(nc *nats.Conn, subject, group string, receive nats.MsgHandler) (*nats.Subscription, error) {
	sub, err := nc.QueueSubscribe(subject, group, receive)
	if err != nil {
		return nil, fmt.Errorf("subscribing: %w", classify(err))
	}
	_ = sub.SetPendingLimits(-1, -1) // it fails only if the connection has closed, which follow reports
	return sub, nil
}

// drain ends a NATS subscription, after taking in what the server has already sent.
func (c *conn) drain(ctx context.Context, nc *nats.Conn, sub *nats.Subscription) {
	defer sub.Unsubscribe() //nolint:errcheck // it fails only if the subscription is over already
	drained := make(chan struct{})
	sub.SetClosedHandler(func(string) { close(drained) })
	state := c.client.State()
	if !nc.IsConnected() {
		return
	}
	if err := sub.Drain(); err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, c.Timeout())
	defer cancel()
	select {
	case <-drained:
	case <-state.Changed():
	case <-ctx.Done():
	}
}
