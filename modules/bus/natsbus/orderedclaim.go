package natsbus

import (
	"context"
	"fmt"
	"strconv"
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
	c.order.width.retriedAt = time.Now()
	c.working--
	c.lag.Add(1)
	c.order.leave()
}

// Ack waits for the server's answer. If the key's next message began sooner and this
// acknowledgement were lost, the next owner would handle this message after that one.
func (c orderedClaim) Ack(ctx context.Context) error {
	var err error
	if !c.ackOnInbox() {
		err = c.ackByRequest(ctx)
	}
	if err != nil {
		c.order.end()
	}
	c.mu.Lock()
	c.release()
	c.working--
	c.order.leave()
	// Without retries, a handler is idle here only until the key's next message begins.
	if time.Since(c.order.width.retriedAt) < wideLasts {
		c.order.fitOrderedWindow(widenPerAck)
	}
	c.refill()
	c.mu.Unlock()
	if err == nil {
		c.deleteTries(ctx)
	}
	return err
}

// ackOnInbox has the answer sent to the puller's own inbox, which costs less than a request.
// It reports whether the answer came in time.
func (c orderedClaim) ackOnInbox() bool {
	s, confirmed := c.order, make(chan struct{})
	reply := c.replyPrefix + "ack" + strconv.FormatUint(c.sequence, 10)
	c.mu.Lock()
	c.acknowledging = true
	s.unconfirmed[reply] = confirmed
	c.mu.Unlock()
	if s.begin.Err() != nil || c.nc.PublishRequest(c.msg.Reply, reply, nil) != nil {
		return false
	}
	limit := time.NewTimer(confirmLimit)
	defer limit.Stop()
	select {
	case <-confirmed:
		return true
	case <-limit.C:
	case <-s.begin.Done(): // the inbox is being closed
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(s.unconfirmed, reply)
	return false
}

// noteConfirmed takes the server's answer to an acknowledgement.
func (s *sequencer) noteConfirmed(reply string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if confirmed := s.unconfirmed[reply]; confirmed != nil {
		delete(s.unconfirmed, reply)
		close(confirmed)
	}
}

func (c orderedClaim) ackByRequest(ctx context.Context) error {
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
