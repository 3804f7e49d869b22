package natsbus

import (
	"cmp"
	"context"
	"slices"
	"time"

	"go.uber.org/zap"
)

// Stop hands back the messages that have not begun. It withdraws the pulls first, or those
// messages would only come again.
func (p *puller) Stop(ctx context.Context) {
	p.stopPulling(ctx)
	p.conn.drain(ctx, p.nc, p.sub)
	p.conn.untrack(p.intake)
	p.conn.budget.pullers.Add(-1)

	p.mu.Lock()
	p.conn.budget.giveBack(&p.allowance, p.allowance.total())
	p.mu.Unlock()
	p.handBack(ctx)
}

func (p *puller) handBack(ctx context.Context) {
	if stopped := time.Now(); p.conn.client.Connected() { // if this fails, the last check has to do
		_ = p.conn.try(ctx, confirmLimit, func(ctx context.Context, l *link) error { return p.markDeleted(ctx, l, stopped) })
	}
	var notBegun []*claim
	var deleted removal
	p.mu.Lock()
	for _, c := range p.held {
		if c.began.IsZero() {
			notBegun = append(notBegun, c)
			c.release()
			p.away++
			if c.deleted {
				deleted.possible++
			}
		}
	}
	p.mu.Unlock()
	p.consumer.reportRemoved(deleted)
	slices.SortFunc(notBegun, func(a, b *claim) int { return cmp.Compare(a.sequence, b.sequence) })
	var replies []string
	for i, c := range notBegun {
		// It may have been removed while it was held, and the oldest go first.
		waiting, now := p.consumer.retryOf(c.place, 0)
		if !p.consumer.expiresBy(time.Unix(0, c.stored), now) && i == 0 {
			p.consumer.tracking.retries.add(waiting, now)
		}
		replies = append(replies, c.msg.Reply)
	}
	p.confirm(ctx, "-NAK", replies...)
}

// stopPulling gives the last pulls time to end. In a cluster, a message that is between
// servers when its pull is withdrawn reaches nobody, and comes again only after AckWait.
func (p *puller) stopPulling(ctx context.Context) {
	p.mu.Lock()
	p.stopped = true
	p.endPulling()
	if !p.clustered || p.wanted == 0 || !p.nc.IsConnected() {
		p.mu.Unlock()
		return
	}
	// An idle pull lasts too long to wait for, but what was just published can still arrive.
	limit := busyExpiry / 2
	if left := time.Until(p.pullsEnd); left <= busyExpiry+lostAfter {
		limit = left
	} else if time.Since(p.lastArrival) < 2*busyExpiry {
		limit = 2 * busyExpiry
	}
	noneWanted := make(chan struct{})
	p.noneWanted = noneWanted
	p.mu.Unlock()
	select {
	case <-noneWanted:
	case <-time.After(limit):
	case <-ctx.Done():
	}
}

func (p *puller) Close(ctx context.Context) error {
	p.refusals.stop()
	p.mu.Lock()
	p.closed = true
	p.timer.Stop()
	p.setBlocked(false)
	last, unsettled := p.lastAcked, p.away > 0
	p.mu.Unlock()
	if last != "" {
		p.confirm(ctx, "+ACK", last)
	}
	if p.order == nil { // an orderedFeed keeps its consumer from one puller to the next
		p.consumer.close(ctx, unsettled)
	}
	return nil
}

// confirm sends an answer for each message, and waits for the server's reply to the last.
// A consumer takes them in order, so that confirms all that went before. If it fails,
// nothing is lost: the messages come again after their AckWait.
func (p *puller) confirm(ctx context.Context, answer string, replies ...string) {
	// A connection that was closed, and is not merely down, has a successor on the way.
	down := !p.nc.IsClosed() && !p.nc.IsDraining() && !p.nc.IsConnected()
	if len(replies) == 0 || down {
		return
	}
	err := p.conn.try(ctx, tryLimit, func(ctx context.Context, l *link) error {
		for _, reply := range replies[:len(replies)-1] {
			if err := l.NATS.Publish(reply, []byte(answer)); err != nil {
				return err
			}
		}
		_, err := l.NATS.RequestWithContext(ctx, replies[len(replies)-1], []byte(answer))
		return err
	})
	if err != nil {
		p.conn.Log.Debug("the server did not confirm "+answer, zap.String("subscription", p.spec.Name), zap.Error(err))
	}
}
