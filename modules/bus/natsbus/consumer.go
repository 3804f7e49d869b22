package natsbus

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
)

// mostUnacknowledged bounds a consumer's messages that are held or await a retry, in all
// processes together.
const mostUnacknowledged = 20_000

// declareConsumer makes the consumer of a durable subscription exist, and keeps its position.
func (c *conn) declareConsumer(ctx context.Context, spec bus.Spec) (info *jetstream.ConsumerInfo, err error) {
	select {
	case c.turns <- struct{}{}:
		defer func() { <-c.turns }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	warned := !spec.Reopened
	declare := func(ctx context.Context, l *link) error {
		consumer, err := l.JetStream.Consumer(ctx, spec.Stream, consumerName(spec.Name))
		switch {
		case err == nil:
			have := consumer.CachedInfo().Config
			if have.AckPolicy != jetstream.AckExplicitPolicy {
				return fmt.Errorf("it exists with the policy %v, which would lose messages: use another name", have.AckPolicy)
			}
			if want := consumerConfig(have, spec); !reflect.DeepEqual(want, have) {
				consumer, err = l.JetStream.UpdateConsumer(ctx, spec.Stream, want)
			}
		case errors.Is(err, jetstream.ErrConsumerNotFound):
			if !warned {
				warned = true
				c.Warn(spec.Name, "its consumer was deleted on the server; it is being recreated, and may replay messages that were handled")
			}
			consumer, err = l.JetStream.CreateOrUpdateConsumer(ctx, spec.Stream, consumerConfig(jetstream.ConsumerConfig{}, spec))
		}
		if err == nil {
			info = consumer.CachedInfo()
		}
		return err
	}
	if err = c.call(ctx, declare); errors.Is(err, jetstream.ErrStreamNotFound) {
		c.streams[spec.Stream].repair(ctx)
		err = c.call(ctx, declare)
	}
	if err != nil {
		return nil, fmt.Errorf("consumer %s of stream %s: %w", consumerName(spec.Name), spec.Stream, err)
	}
	return info, nil
}

// consumerConfig sets what the bus relies on. It counts deliveries and spaces retries
// itself, since the server drops a message that has reached MaxDeliver.
func consumerConfig(config jetstream.ConsumerConfig, spec bus.Spec) jetstream.ConsumerConfig {
	config.Durable, config.FilterSubject, config.FilterSubjects = consumerName(spec.Name), spec.Subject, nil
	config.AckPolicy, config.AckWait = jetstream.AckExplicitPolicy, spec.AckWait
	config.MaxDeliver, config.BackOff, config.MaxAckPending = -1, nil, mostUnacknowledged
	if spec.InOrder {
		config.MaxAckPending = 1
	}
	return config
}

func (c *conn) Forget(ctx context.Context, stream, subscription string) error {
	err := c.call(ctx, func(ctx context.Context, l *link) error {
		return l.JetStream.DeleteConsumer(ctx, stream, consumerName(subscription))
	})
	if gone(err) {
		return nil
	}
	return err
}

func gone(err error) bool {
	return errors.Is(err, jetstream.ErrConsumerNotFound) || errors.Is(err, jetstream.ErrStreamNotFound)
}
