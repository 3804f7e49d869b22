package natsbus

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

const (
	reviewEvery = 500 * time.Millisecond
	// A consumer is read every checkEvery, or less often if that would exceed checksPerSecond
	// for all of them together.
	checkEvery      = 3 * time.Second
	checksPerSecond = 100
)

// The kinds of lasting problem that a consumer reports.
const (
	problemUpdate   = "update"
	problemSubjects = "subjects"
	problemRewind   = "rewind"
	problemPaused   = "paused"
)

// keepConsumers follows the open consumers until the bus stops. It finds what others have
// changed, takes out what nobody needs any longer, and counts what MaxAge removes.
func (c *conn) keepConsumers() {
	for sleep(c.ctx, reviewEvery) {
		consumers := c.openConsumers()
		every := max(checkEvery, time.Duration(len(consumers))*time.Second/checksPerSecond)
		var checks sync.WaitGroup
		for _, m := range consumers {
			if !m.isDue(every) || !c.client.Connected() {
				continue
			}
			select {
			case c.consumerRequests <- struct{}{}:
				checks.Go(func() {
					defer func() { <-c.consumerRequests }()
					m.check()
				})
			case <-c.ctx.Done():
			}
		}
		checks.Wait()
	}
}

// isDue reviews the consumer, and reports whether it should be read from the server now.
func (m *consumer) isDue(every time.Duration) bool {
	if !m.mu.TryLock() { // it is opening or closing
		return false
	}
	defer m.mu.Unlock()
	if m.open.Err() != nil {
		return false
	}
	m.reportPassedOver()
	m.notePace()
	m.reviewDoubt()
	view, before := m.conn.roster.view.Load(), m.agreement.text
	if view != m.agreement.reviewed && (m.asks.Load() || view.asksAbout(m.given.declarationKey)) {
		m.review(view)
		if m.agreement.text != before || !m.agreement.unclaimedSince.IsZero() && !m.target(view).equal(m.currentTerms()) {
			return true
		}
	}
	if maxAge := m.stream.maxAge(); maxAge > 0 {
		if m.expiry.last.Created.IsZero() { // nothing has been counted yet
			return true
		}
		every = min(every, maxAge/3)
	}
	return m.checkSoon.Load() || time.Since(m.checked) >= every
}

// check reads the consumer and acts on what it finds. It leaves an outage, and a consumer that
// is gone, to the puller.
func (m *consumer) check() {
	if !m.mu.TryLock() {
		return
	}
	defer m.mu.Unlock()
	if m.open.Err() != nil {
		return
	}
	ctx := m.open
	m.checked = time.Now()
	m.checkSoon.Store(false)

	err := m.conn.try(ctx, tryLimit, func(ctx context.Context, l *link) error { return m.inspect(ctx, l, m.checked.Add(-reviewEvery)) })
	if view := m.conn.roster.view.Load(); err == nil && m.needsUpdate(view) {
		limited, cancel := m.conn.bounded(ctx)
		defer cancel()
		err = m.conn.lock.change(limited, m.update)
	}
	m.review(m.conn.roster.view.Load())
	switch {
	case err == nil:
		m.conn.Problem(m.spec.Name, problemUpdate, "")
	case !temporary(err) && !gone(err) && !errors.Is(err, errUnreadable):
		m.conn.Problem(m.spec.Name, problemUpdate, "its consumer cannot be checked or updated: "+err.Error())
		m.agreement.unclaimedSince = time.Time{} // spaces the tries
	}
}

// inspect goes by the stream as it was at since, or later.
func (m *consumer) inspect(ctx context.Context, l *link, since time.Time) error {
	r, err := m.read(ctx, l, since)
	if err != nil {
		return err
	}
	info := r.info
	m.latest.Store(info)
	m.conn.Problem(m.spec.Name, problemPaused, describePause(info))
	if m.stream.isWorkQueue() {
		m.checkWorkQueue(ctx, l, info, r.streamInfo.State.LastSeq)
	}
	return m.checkPosition(ctx, l, r)
}

func describePause(info *jetstream.ConsumerInfo) string {
	if !pausedByOperator(info) || info.Config.PauseUntil == nil {
		return ""
	}
	if time.Until(*info.Config.PauseUntil) > 365*24*time.Hour { // as Bus.Pause has it
		return "it is paused on every replica, until it is resumed"
	}
	return "its consumer is paused on the server until " + info.Config.PauseUntil.Format(time.RFC3339)
}
