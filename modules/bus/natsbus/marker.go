package natsbus

import (
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"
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
