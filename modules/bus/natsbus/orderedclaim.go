package natsbus

import (
	"context"
	"fmt"
	"time"
)

// confirmLimit bounds one try of an acknowledgement.
const confirmLimit = time.Second

// orderedClaim is a [bus.OrderedClaim].
type orderedClaim struct{ *claim }

func (c orderedClaim) Contexts() (begin, run context.Context) { return c.order.begin, c.order.run }

func (c orderedClaim) Begin() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.order.enter() {
		return false
	}
	c.began = time.Now()
	c.working++
	c.lag.Add(-1)
	return true
}

func (c orderedClaim) Keep() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.began = time.Time{}
	c.attempt++
	c.working--
	c.lag.Add(1)
	c.order.leave()
}

// Ack waits for the server's answer. If the key's next message began sooner and this
// acknowledgement were lost, the next owner would handle this message after that one.
func (c orderedClaim) Ack(ctx context.Context) error {
	c.mu.Lock()
	c.acknowledging = true
	c.mu.Unlock()
	err := c.confirmAck(ctx)
	if err != nil {
		c.order.end()
	}
	c.mu.Lock()
	c.release()
	c.working--
	c.order.leave()
	c.refill()
	c.mu.Unlock()
	if err == nil && c.record != 0 {
		c.dropRecord(ctx)
	}
	return err
}

func (c orderedClaim) confirmAck(ctx context.Context) error {
	for n := 1; ; n++ {
		// Once the lease is lost, the next owner counts on the message staying unacknowledged.
		if c.order.run.Err() != nil {
			return context.Cause(c.order.run)
		}
		isLastTry := c.order.begin.Err() != nil
		err := c.conn.try(ctx, confirmLimit, func(ctx context.Context, l *link) error {
			_, err := l.NATS.RequestWithContext(ctx, c.msg.Reply, nil)
			return err
		})
		if err == nil {
			return nil
		}
		if isLastTry || !backOff(ctx, n) {
			return fmt.Errorf("the broker did not confirm its acknowledgement: %w", classify(err))
		}
	}
}
