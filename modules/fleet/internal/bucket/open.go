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

// codeMaxBytesRequired is the answer of an account that wants a size for each stream.
const codeMaxBytesRequired jetstream.ErrorCode = 10113

// clockStream exists for a moment, before a bucket is made, to learn the broker's time.
const clockStream = "KEELSON_CLOCK"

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
		c.subject(">"), "$JS.API.STREAM.*." + name, "$JS.API.STREAM.CREATE." + clockStream,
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

// create makes the bucket's stream itself, because the key-value API cannot set the first
// revision. That is the broker's time in microseconds, so revisions go on growing if the
// bucket is deleted and made again. Direct gets stay off, so that the leader answers each read.
func (c *Copy) create(ctx context.Context, js jetstream.JetStream) (jetstream.Stream, error) {
	clock, err := createStream(ctx, js, jetstream.StreamConfig{Name: clockStream}, 1024)
	if err != nil {
		return nil, fmt.Errorf("read the broker's time: %w", err)
	}
	now := clock.CachedInfo().TimeStamp
	_ = js.DeleteStream(ctx, clockStream) // another replica may have done so, and an empty stream does no harm

	return createStream(ctx, js, jetstream.StreamConfig{
		Name: c.streamName(), Subjects: []string{"$KV." + c.Bucket + ".>"}, FirstSeq: uint64(max(now.UnixMicro(), 1)),
		MaxMsgsPerSubject: 1, Discard: jetstream.DiscardNew, AllowRollup: true, DenyDelete: true, Replicas: c.nats.Replicas(),
	}, c.MaxBytes)
}

func createStream(ctx context.Context, js jetstream.JetStream, config jetstream.StreamConfig, maxBytes int64) (jetstream.Stream, error) {
	stream, err := js.CreateStream(ctx, config)
	if hasCode(err, codeMaxBytesRequired) {
		config.MaxBytes = maxBytes
		stream, err = js.CreateStream(ctx, config)
	}
	if errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) { // another replica was quicker
		return js.Stream(ctx, config.Name)
	}
	return stream, err
}

func hasCode(err error, code jetstream.ErrorCode) bool {
	apiErr, ok := errors.AsType[*jetstream.APIError](err)
	return ok && apiErr.ErrorCode == code
}
