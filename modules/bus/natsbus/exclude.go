package natsbus

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
)

// This file lets a dead letter be replayed with no handler of an ordered subscription running in
// another replica. Replays take turns by a lock of the subscription's own. Unless this replica is
// the only one that gets messages, it also pauses the consumer and waits for what was delivered.
// The lock and the pause are renewed meanwhile, and run out if this replica dies.

// replayPause is how far ahead a replay's pause is set. A longer pause is an operator's.
const replayPause = lockLasts

func (p *puller) Exclude(ctx context.Context) (end func(), err error) {
	if !p.spec.InOrder {
		return func() {}, nil
	}
	return p.consumer.exclude(ctx, true)
}

func (f *orderedFeed) Exclude(ctx context.Context) (end func(), err error) {
	p := f.puller.Load()
	if p == nil || p.order.lease == nil || f.consumer.mode.Load().oneAtATime {
		return f.consumer.exclude(ctx, true)
	}
	p.mu.Lock()
	owns := p.order.enter() // which keeps the lease here
	p.mu.Unlock()
	if !owns {
		return f.consumer.exclude(ctx, true)
	}
	leave := func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.order.leave()
	}
	unlock, err := f.consumer.exclude(ctx, false)
	if err != nil {
		leave()
		return nil, err
	}
	return func() {
		unlock()
		leave()
	}, nil
}

func (m *consumer) exclude(ctx context.Context, pause bool) (end func(), err error) {
	c := m.conn
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	view, err := c.roster.readSince(ctx, time.Now())
	if err != nil {
		return nil, classify(err)
	}
	if view.err == nil && len(view.limitsFor(m.spec.Stream)) == 0 {
		return func() {}, nil // there is no other replica
	}
	lock := replayLockPrefix + digestOf(m.spec.Stream+"."+m.name)
	// Where the broker does not allow the lock, the pause still keeps out all but other replays.
	_, err = c.takeMarker(ctx, lock)
	if temporary(err) {
		return nil, classify(err)
	}
	locked := err == nil

	renewing, stop := context.WithCancel(c.ctx)
	var renewer sync.WaitGroup
	renewer.Go(func() {
		for sleep(renewing, lockLasts/4) {
			// A failure is tried again in the next round.
			if locked {
				_ = c.try(renewing, tryLimit, func(ctx context.Context, l *link) error { return keepConsumer(ctx, l, triesStream, lock) })
			}
			if pause {
				_ = m.pauseFor(renewing, replayPause)
			}
		}
	})
	end = func() {
		stop()
		renewer.Wait()
		ctx, cancel := context.WithTimeout(context.Background(), tryLimit)
		defer cancel()
		if pause && c.client.Connected() {
			_ = m.pauseFor(ctx, 0) // it runs out in any case
		}
		if locked {
			c.deleteMarker(ctx, lock)
		}
	}
	if pause {
		if err := m.pauseAndWait(ctx); err != nil {
			end()
			return nil, err
		}
	}
	return end, nil
}

func (m *consumer) pauseAndWait(ctx context.Context) error {
	if err := m.pauseFor(ctx, replayPause); err != nil {
		return fmt.Errorf("pausing the other replicas, which needs nats-server 2.11: %w", err)
	}
	for n := 1; ; n++ {
		var info *jetstream.ConsumerInfo
		err := m.conn.call(ctx, func(ctx context.Context, l *link) (err error) {
			info, err = consumerInfo(ctx, l, m.spec.Stream, m.name)
			return err
		})
		if err != nil || info.NumAckPending == 0 {
			return err
		}
		if !sleep(ctx, lifecycle.Policy{Initial: time.Millisecond, Max: 100 * time.Millisecond}.Delay(n)) {
			return fmt.Errorf("it would break the order, since %d messages are still being handled or await a retry: %w", info.NumAckPending, ctx.Err())
		}
	}
}

// pauseFor pauses the consumer for d by the server's clock, or resumes it if d is zero. It leaves
// an operator's pause as it is.
func (m *consumer) pauseFor(ctx context.Context, d time.Duration) error {
	return m.conn.call(ctx, func(ctx context.Context, l *link) error {
		info, err := consumerInfo(ctx, l, m.spec.Stream, m.name)
		if err != nil || pausedByOperator(info) {
			return err
		}
		_, err = request(ctx, l, func(ctx context.Context) (*jetstream.ConsumerPauseResponse, error) {
			if d == 0 {
				return l.JetStream.ResumeConsumer(ctx, m.spec.Stream, m.name)
			}
			return l.JetStream.PauseConsumer(ctx, m.spec.Stream, m.name, info.TimeStamp.Add(d))
		}, "CONSUMER.PAUSE."+m.spec.Stream+"."+m.name)
		return err
	})
}

func pausedByOperator(info *jetstream.ConsumerInfo) bool {
	return info.Paused && info.PauseRemaining > replayPause
}
