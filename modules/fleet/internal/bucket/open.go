package bucket

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/natsclient"
)

// opened is the bucket on one connection.
type opened struct {
	conn   *natsclient.Conn
	kv     jetstream.KeyValue
	stream jetstream.Stream
}

func (c *Copy) streamName() string { return "KV_" + c.Bucket }

func (c *Copy) needs() natsclient.Needs {
	name := c.streamName()
	return natsclient.Needs{Publish: []string{
		c.subject(">"), "$JS.API.STREAM.*." + name, "$JS.API.STREAM.*." + clockStream,
		"$JS.API.STREAM.MSG.GET." + name, "$JS.API.CONSUMER.CREATE." + name + ".>",
	}}
}

// use calls f with the bucket, which it makes if there is none.
func (c *Copy) use(ctx context.Context, f func(context.Context, *opened) error) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return c.describe(c.nats.Use(ctx, func(conn *natsclient.Conn) error {
		return conn.WhilePermitted(ctx, c.needs(), func(ctx context.Context) (err error) {
			o := c.opened.Load()
			if o == nil || o.conn != conn {
				o, err = c.open(ctx, conn)
			}
			if err != nil {
				return err
			}
			return f(ctx, o)
		})
	}))
}

// describe names the bucket, and marks the errors that waiting can mend.
func (c *Copy) describe(err error) error {
	if err == nil {
		return nil
	}
	passing := errors.Is(err, context.DeadlineExceeded) || errors.Is(err, nats.ErrTimeout) ||
		errors.Is(err, nats.ErrNoResponders) || errors.Is(err, jetstream.ErrNoStreamResponse) ||
		natsclient.IsNotReady(err)
	if passing && !errors.Is(err, lifecycle.ErrUnavailable) {
		return fmt.Errorf("bucket %s is %w: %w", c.Bucket, lifecycle.ErrUnavailable, err)
	}
	return fmt.Errorf("bucket %s: %w", c.Bucket, err)
}

func (c *Copy) open(ctx context.Context, conn *natsclient.Conn) (*opened, error) {
	stream, err := conn.JetStream.Stream(ctx, c.streamName())
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		stream, err = c.create(ctx, conn.JetStream)
	}
	if err != nil {
		return nil, err
	}
	kv, err := conn.JetStream.KeyValue(ctx, c.Bucket)
	if err != nil {
		return nil, err
	}
	o := &opened{conn, kv, stream}
	c.opened.Store(o)
	return o, nil
}
