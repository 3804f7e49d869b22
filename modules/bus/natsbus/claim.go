package natsbus

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"
)

// place tells a stored message from any other, even of a stream that was made again.
type place struct {
	sequence uint64
	stored   int64
}

// claim is a message that a puller holds.
type claim struct {
	*puller
	place
	msg     *nats.Msg
	attempt int
	touched time.Time // when its deadline was last extended
	began   time.Time
	record  uint64 // where its tries are stored, if they are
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

func (c *claim) Ack(ctx context.Context) error {
	err := c.end(ctx, nil)
	if err == nil && c.record != 0 {
		c.dropRecord(ctx)
	}
	return err
}

func (c *claim) Retry(ctx context.Context, delay time.Duration) error {
	return c.end(ctx, fmt.Appendf(nil, `-NAK {"delay":%d}`, delay))
}

// end settles the message, and fits the window to the time that it took. The window
// grows by one a message, so that one quick message does not start a hoard.
func (c *claim) end(ctx context.Context, verdict []byte) error {
	took := time.Since(c.began)
	c.mu.Lock()
	c.release()
	c.working--
	if verdict == nil {
		c.lastAcked = c.msg.Reply
	} else {
		c.away++
	}
	c.pace += (took - c.pace) / 4
	soonReached := c.spec.Concurrency * int(min(lookAhead/max(c.pace, 1), time.Duration(c.spec.Prefetch)))
	c.window = max(min(c.window+1, soonReached, c.spec.Prefetch), c.leastWindow())
	err := c.nc.Publish(c.msg.Reply, verdict) // an empty one acknowledges
	c.refill()
	c.mu.Unlock()
	if err != nil { // the next connection will do as well
		return c.conn.use(ctx, func(l *link) error { return l.NATS.Publish(c.msg.Reply, verdict) })
	}
	return nil
}

func (c *claim) release() {
	delete(c.held, c.place)
	c.heldBytes -= len(c.msg.Data)
}

// Stop withdraws the pulls first, or what it hands back would only come again.
func (p *puller) Stop(ctx context.Context) {
	p.stopPulling(ctx)
	p.intake.Stop(ctx)

	var back []*claim
	p.mu.Lock()
	for _, c := range p.held {
		if c.began.IsZero() {
			back = append(back, c)
			c.release()
		}
	}
	p.mu.Unlock()
	slices.SortFunc(back, func(a, b *claim) int { return cmp.Compare(a.sequence, b.sequence) })
	var replies []string
	for _, c := range back {
		replies = append(replies, c.msg.Reply)
	}
	p.confirm(ctx, "-NAK", replies...)
}

// stopPulling gives the last pulls time to end. In a cluster, a message that is between
// servers when its pull is withdrawn reaches nobody, and comes again only after AckWait.
func (p *puller) stopPulling(ctx context.Context) {
	p.mu.Lock()
	p.stopped = true
	if !p.clustered || p.wanted == 0 || !p.nc.IsConnected() {
		p.mu.Unlock()
		return
	}
	// An idle pull lasts too long to wait out, but what was just published can still land.
	limit := busyExpiry / 2
	if left := time.Until(p.lapse); left <= busyExpiry+lapseMargin {
		limit = left
	} else if time.Since(p.lastCame) < 2*busyExpiry {
		limit = 2 * busyExpiry
	}
	unwanted := make(chan struct{})
	p.unwanted = unwanted
	p.mu.Unlock()
	select {
	case <-unwanted:
	case <-time.After(limit):
	case <-ctx.Done():
	}
}

func (p *puller) Close(ctx context.Context) error {
	p.mu.Lock()
	p.closed = true
	p.timer.Stop()
	last := p.lastAcked
	p.mu.Unlock()
	if last != "" {
		p.confirm(ctx, "+ACK", last)
	}
	return nil
}

// confirm sends a verdict for each message, and awaits the server's answer to the last.
// A consumer takes them in order, so that confirms all that went before. If it fails,
// nothing is lost: the messages come again after their AckWait.
func (p *puller) confirm(ctx context.Context, verdict string, replies ...string) {
	// A connection that was closed, and is not merely down, has a successor on the way.
	if len(replies) == 0 || !p.nc.IsClosed() && !p.nc.IsDraining() && !p.nc.IsConnected() {
		return
	}
	err := p.conn.try(ctx, tryLimit, func(ctx context.Context, l *link) error {
		for _, reply := range replies[:len(replies)-1] {
			if err := l.NATS.Publish(reply, []byte(verdict)); err != nil {
				return err
			}
		}
		_, err := l.NATS.RequestWithContext(ctx, replies[len(replies)-1], []byte(verdict))
		return err
	})
	if err != nil {
		p.conn.Log.Debug("the server did not confirm "+verdict, zap.String("subscription", p.spec.Name), zap.Error(err))
	}
}
