package natsbus

import (
	"context"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
)

// place tells a stored message from any other, even of a stream that was made again.
type place struct {
	sequence uint64
	stored   int64 // the time, in Unix nanoseconds
}

// claim is a message that a puller holds.
type claim struct {
	*puller
	place
	msg           *nats.Msg
	attempt       int
	extendedAt    time.Time // when its deadline was last extended
	began         time.Time
	triesSequence uint64 // where its tries are stored, if that is known
	triesRead     bool
	deleted       bool // see [puller.markDeleted]

	// Only a [sequencer] uses these.
	number        uint64 // of the delivery
	acknowledging bool
}

func (c *claim) Begin() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopped {
		return false
	}
	c.began = time.Now()
	c.working++
	c.lag.Add(-1)
	return true
}

func (c *claim) Backlog() (undelivered, unacknowledged int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.atLimit() {
		undelivered = int(c.pending)
	}
	return undelivered, c.away + len(c.held)
}

func (c *claim) Ack(ctx context.Context) error {
	if c.consumer.marksRetries() { // a kill in between must not leave tries that outlast their message
		c.deleteTries(ctx)
	}
	err := c.settle(ctx, nil)
	if err == nil {
		c.deleteTries(ctx)
	}
	return err
}

func (c *claim) Retry(ctx context.Context, delay time.Duration) error {
	c.follow(ctx, delay)
	return c.settle(ctx, fmt.Appendf(nil, `-NAK {"delay":%d}`, delay))
}

// settle lets go of the message, and sends the server its answer. An empty one acknowledges.
func (c *claim) settle(ctx context.Context, answer []byte) error {
	took := time.Since(c.began)
	c.mu.Lock()
	c.release()
	c.working--
	if answer == nil {
		c.lastAcked = c.msg.Reply
	} else {
		c.away++
		c.consumer.tracking.sentBack.Add(1)
	}
	c.fitWindow(took)
	err := c.nc.Publish(c.msg.Reply, answer)
	c.refill()
	c.mu.Unlock()
	if err != nil { // the next connection will do as well
		return c.conn.use(ctx, func(l *link) error { return l.NATS.Publish(c.msg.Reply, answer) })
	}
	return nil
}

// release needs the puller's lock.
func (c *claim) release() {
	delete(c.held, c.place)
	c.heldSize -= len(c.msg.Data)
}
