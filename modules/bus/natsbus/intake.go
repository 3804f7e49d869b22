package natsbus

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

// intake is a NATS subscription that fills an inbox. By itself it is the feed of an
// at-most-once subscription.
type intake struct {
	conn    *conn
	inbox   *bus.Inbox
	resumed func() // called after a reconnection, if set
	nc      *nats.Conn
	sub     *nats.Subscription
	seen    <-chan struct{} // stands for the state of the link that it last acted on
}

func (c *conn) Subscribe(ctx context.Context, spec bus.Spec, inbox *bus.Inbox) (bus.Feed, error) {
	if spec.Stream != "" {
		return c.pull(ctx, spec, inbox)
	}
	in := &intake{conn: c, inbox: inbox}
	receive := func(msg *nats.Msg) {
		if msg.Header[headerResent] == nil {
			inbox.Put(decode(msg), nil)
		}
	}
	err := c.try(ctx, c.Timeout, func(ctx context.Context, l *link) error {
		before := l.NATS.LastError()
		if err := in.open(l, spec.Subject, spec.Group, receive); err != nil {
			return err
		}
		// A server that refuses a subscription says so before it answers the flush.
		err := l.NATS.FlushWithContext(ctx)
		if after := l.NATS.LastError(); err == nil && !errors.Is(after, before) && refuses(after, spec.Subject) {
			err = after
		}
		if err != nil {
			in.close()
		}
		return err
	})
	if err != nil {
		return nil, classify(err)
	}
	c.track(in)
	return in, nil
}

func refuses(err error, subject string) bool {
	return errors.Is(err, nats.ErrMaxSubscriptionsExceeded) ||
		errors.Is(err, nats.ErrPermissionViolation) && strings.Contains(err.Error(), "Subscription to "+strconv.Quote(subject))
}

func (in *intake) open(l *link, subject, group string, receive nats.MsgHandler) (err error) {
	if state := in.conn.client.State(); state.Conn == l && state.Err == nil {
		in.seen = state.Changed()
	}
	in.nc = l.NATS
	if in.sub, err = l.NATS.QueueSubscribe(subject, group, receive); err != nil {
		return fmt.Errorf("subscribing: %w", classify(err))
	}
	// receive never waits, and the inbox is the bound that counts its discards.
	_ = in.sub.SetPendingLimits(-1, -1) // it fails only if the connection has closed, which track reports
	return nil
}

// follow acts on a change of the link. However brief that was, messages may be missing.
func (in *intake) follow(state natsclient.State) {
	if in.seen == state.Changed() {
		return
	}
	if in.seen = state.Changed(); state.Conn == nil || state.Conn.NATS != in.nc {
		in.inbox.Fail(fmt.Errorf("its connection was closed: %w", natsclient.ErrDisconnected))
		return
	}
	if in.inbox.Interrupt(); state.Err == nil {
		in.inbox.Resume()
		if in.resumed != nil {
			in.resumed()
		}
	}
}

// Stop takes in what the server has already sent.
func (in *intake) Stop(ctx context.Context) {
	defer in.close()
	drained := make(chan struct{})
	in.sub.SetClosedHandler(func(string) { close(drained) })
	state := in.conn.client.State()
	if !in.nc.IsConnected() || in.sub.Drain() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, in.conn.Timeout)
	defer cancel()
	select {
	case <-drained:
	case <-state.Changed():
	case <-ctx.Done():
	}
}

func (in *intake) close() {
	in.conn.untrack(in)
	_ = in.sub.Unsubscribe() // it fails only if the subscription is over already
}

func (*intake) Lag() int64                  { return 0 }
func (*intake) Close(context.Context) error { return nil }
