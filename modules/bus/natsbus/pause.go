package natsbus

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// pauseYears stands for "until it is resumed", since the server needs a time.
const pauseYears = 100

func (c *conn) SetPaused(ctx context.Context, stream, subscription string, paused bool) (found bool, err error) {
	name := consumerName(subscription)
	var until time.Time
	if paused {
		until = time.Now().AddDate(pauseYears, 0, 0)
	}
	err = c.call(ctx, func(ctx context.Context, l *link) error {
		if _, err := consumerInfo(ctx, l, stream, name); err != nil {
			return err
		}
		_, err := request(ctx, l, func(ctx context.Context) (*jetstream.ConsumerPauseResponse, error) {
			if !paused {
				return l.JetStream.ResumeConsumer(ctx, stream, name)
			}
			return l.JetStream.PauseConsumer(ctx, stream, name, until)
		}, "CONSUMER.PAUSE."+stream+"."+name)
		if noResponders(err) { // the same server has just answered about the consumer
			return fmt.Errorf("pausing needs nats-server 2.11: %w", errors.ErrUnsupported)
		}
		return err
	})
	if gone(err) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	// Other replicas see the change at their next check. This one shows it at once.
	for _, m := range c.openConsumers() {
		if m.spec.Stream == stream && m.name == name {
			m.checkSoon.Store(true)
			m.check()
		}
	}
	return true, nil
}

func (p *puller) Paused() bool { return pausedByOperator(p.consumer.latest.Load()) }

// Lag is counted from what the deliveries say, so during a pause it must come from the consumer.
func (p *puller) Lag() int64 {
	if info := p.consumer.latest.Load(); info.Paused {
		return int64(info.NumPending) + int64(info.NumAckPending)
	}
	return p.lag.Load()
}
