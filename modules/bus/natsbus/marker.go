package natsbus

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"
	"go.uber.org/zap"
)

// markerConfig describes a consumer that only exists to be seen, and that the server
// deletes when it has not been used for a time.
func markerConfig(name string, lasts time.Duration, key, value string) jetstream.ConsumerConfig {
	return jetstream.ConsumerConfig{
		Durable: name, FilterSubject: markerSubject, InactiveThreshold: lasts, Metadata: map[string]string{key: value},
		AckPolicy: jetstream.AckExplicitPolicy, MaxAckPending: 1,
	}
}

// takeMarker waits until this call has created the marker of that name, which lasts for lockLasts.
// The server's timer started no sooner than began.
func (c *conn) takeMarker(ctx context.Context, name string) (began time.Time, err error) {
	config := markerConfig(name, lockLasts, metadataHolder, nuid.Next())
	config.MemoryStorage = true
	create := func(ctx context.Context, l *link) error {
		_, err := createConsumer(ctx, l, triesStream, config)
		return err
	}
	for {
		// A request that got no answer may have created it. Repeating that request then succeeds.
		began = time.Now()
		err = c.call(ctx, create)
		if err != nil && errors.Is(ctx.Err(), context.Canceled) && c.client.Connected() { // else a stop would have to wait for it to expire
			undoing, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
			if c.try(undoing, tryLimit, create) == nil {
				c.deleteMarker(undoing, name)
			}
			cancel()
		}
		if !errors.Is(err, jetstream.ErrConsumerExists) {
			return began, err
		}
		if !sleep(ctx, rand.N(lockPoll)) {
			return began, fmt.Errorf("another replica holds consumer %s of stream %s: %w", name, triesStream, ctx.Err())
		}
	}
}

// deleteMarker does not wait for a broker that is away, since a marker expires by itself.
func (c *conn) deleteMarker(ctx context.Context, name string) {
	if !c.client.Connected() {
		return
	}
	err := c.try(ctx, tryLimit, func(ctx context.Context, l *link) error { return deleteConsumer(ctx, l, triesStream, name) })
	if err != nil {
		c.Log.Debug("a consumer is left to expire", zap.String("consumer", name), zap.Error(err))
	}
}
