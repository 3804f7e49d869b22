package natsbus

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
)

// extendEvery is how often the puller looks for held messages whose deadline to extend.
func (p *puller) extendEvery() time.Duration { return min(p.spec.AckWait/4, time.Second) }

// tickBy has tick run at t at the latest. It needs the lock.
func (p *puller) tickBy(t time.Time) {
	if !p.closed && t.Before(p.tickAt) {
		p.tickAt = t
		p.timer.Reset(time.Until(t))
	}
}

// tick extends the deadlines of the held messages. It asks the server about the consumer
// when a pull has gone unanswered, or when the counts behind Lag are old.
func (p *puller) tick() {
	now := time.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || lifecycle.Ended(p.owner) {
		return
	}
	p.extendDeadlines(now)
	if p.order != nil {
		p.order.fitOrderedWindow(p.spec.Prefetch)
		p.refill()
	}

	expiry := p.idleExpiry()
	pullsLost := p.wanted > 0 && !now.Before(p.pullsEnd)
	pendingIsOld := p.wanted == 0 && now.Sub(p.pendingKnownAt) > expiry/2
	awayIsOld := (p.away > 0 || p.blocked) && now.Sub(p.awayKnownAt) > expiry/2
	if (pullsLost || pendingIsOld || awayIsOld) && !p.checking && !p.stopped && p.nc.IsConnected() {
		p.checking = true
		go p.check(pullsLost)
	}

	p.tickAt = now.Add(expiry)
	p.timer.Reset(expiry)
	if len(p.held) > 0 || pullsLost {
		p.tickBy(now.Add(p.extendEvery()))
	} else if p.wanted > 0 {
		p.tickBy(p.pullsEnd)
	}
}

func (p *puller) extendDeadlines(now time.Time) {
	state := p.conn.client.State() // perhaps a later connection than the puller's
	if state.Err != nil {
		return
	}
	for _, c := range p.held {
		if now.Sub(c.extendedAt) < p.spec.AckWait/4 {
			continue
		}
		if err := state.Conn.NATS.Publish(c.msg.Reply, []byte("+WPI")); err == nil {
			c.extendedAt = now
		}
	}
}

// check asks the server whether the consumer is still there, and how far behind it is.
func (p *puller) check(pullsLost bool) {
	var info *jetstream.ConsumerInfo
	err := p.conn.try(p.owner, tryLimit, func(ctx context.Context, l *link) (err error) {
		info, err = consumerInfo(ctx, l, p.spec.Stream, p.consumer.name)
		return err
	})
	if gone(err) {
		p.inbox.Fail(errDeleted)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.checking = false
	now := time.Now()
	if err == nil {
		p.limits = limitsOf(info.Config)
		p.pending, p.pendingKnownAt = info.NumPending, now
		p.away, p.awayKnownAt = max(info.NumAckPending-len(p.held), 0), now
		// With a limit of one, messages are meant to wait for each other.
		starved := p.wanted > 0 && p.pending > 0 && now.Sub(p.lastFirst) > blockedAfter
		p.setBlocked(starved && p.atLimit() && p.limits.unacknowledged > 1 && !p.closed)
	}
	// The answer follows whatever the pulls have brought. Without one, that may still be on its way.
	if pullsLost && !now.Before(p.pullsEnd) && !errors.Is(err, context.DeadlineExceeded) {
		p.wanted = 0
	}
	p.refill()
}

// blockedAfter is how long new messages may wait for the consumer's limit before health says so.
const blockedAfter = 2 * time.Second

// setBlocked reports in health that new messages cannot be delivered. It needs the lock.
func (p *puller) setBlocked(blocked bool) {
	if blocked == p.blocked {
		return
	}
	p.blocked = blocked
	var text string
	if blocked {
		text = fmt.Sprintf("new messages are held back, because %d others await a retry or are being handled, "+
			"which is all that the broker allows (max_ack_pending)", p.limits.unacknowledged)
	}
	p.conn.Problem(p.spec.Name, "blocked", text)
}
