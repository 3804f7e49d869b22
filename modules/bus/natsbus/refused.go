package natsbus

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/modules/natsclient"
)

// permitted calls f, which makes a request to subject. If the server forbids that, f is
// cancelled at once and the error says so.
func permitted(ctx context.Context, l *link, subject string, f func(context.Context) error) error {
	return l.WhilePermitted(ctx, natsclient.Needs{Publish: []string{subject}}, f)
}

// refusalDelay is how long nats.go gets to pass on a refusal that it has already read.
const refusalDelay = 250 * time.Millisecond

// refusalWatch fails a feed when the server refuses something that the feed needs. The server
// says so on the connection, and not in an answer.
type refusalWatch struct {
	nc          *nats.Conn
	errorBefore error // the connection's last error when the watch began
	stop        func()
	// confirmedAt is the number of reconnections that the connection had made when the server
	// was last seen to accept the feed's subscription, or -1.
	confirmedAt atomic.Int64
	refused     chan *natsclient.Refusal
}

// watchRefusals is called before the feed subscribes on nc. fail must not block.
func watchRefusals(l *link, nc *nats.Conn, subscription string, publishes []string, fail func(error)) *refusalWatch {
	w := &refusalWatch{nc: nc, errorBefore: nc.LastError(), refused: make(chan *natsclient.Refusal, 1)}
	w.confirmedAt.Store(-1)
	w.stop = l.OnRefusal(func(r *natsclient.Refusal) {
		var affected bool
		switch {
		case !r.Subscription:
			affected = r.Affects(natsclient.Needs{Publish: publishes})
		case r.Subject == "":
			// At max_subscriptions the server names no subject, so any may be meant that it
			// has not been seen to accept since the last reconnection.
			affected = w.confirmedAt.Load() != w.reconnects()
		default:
			affected = r.Subject == subscription
		}
		if !affected {
			return
		}
		fail(r)
		select {
		case w.refused <- r:
		default:
		}
	})
	return w
}

func (w *refusalWatch) reconnects() int64 { return int64(w.nc.Stats().Reconnects) }

// confirm returns once the server has taken all that was sent so far, or with its refusal.
// ctx needs a deadline.
func (w *refusalWatch) confirm(ctx context.Context) error {
	reconnects := w.reconnects()
	if err := w.nc.FlushWithContext(ctx); err != nil {
		return err
	}
	// A refusal comes before the answer to the flush, but is passed on by another goroutine.
	// Every one for max_subscriptions is the same error, so an old one looks like a new one.
	last := w.nc.LastError()
	mayBeRefused := errors.Is(last, nats.ErrMaxSubscriptionsExceeded) ||
		errors.Is(last, nats.ErrPermissionViolation) && !errors.Is(last, w.errorBefore)
	if mayBeRefused && w.confirmedAt.Load() != reconnects {
		select {
		case r := <-w.refused:
			return r
		case <-time.After(refusalDelay):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	w.confirmedAt.Store(reconnects)
	return nil
}

// reportRefusedPublishes degrades the bus when the server refuses a publish on l, until the
// bus closes. An at-most-once publish has returned by then, so there is no caller to tell.
func (c *conn) reportRefusedPublishes(l *link) {
	stop := l.OnRefusal(func(r *natsclient.Refusal) {
		if !r.Subscription && !strings.HasPrefix(r.Subject, "$") && !c.stores(r.Subject) {
			c.Missed("publishing", 0, r.Error())
		}
	})
	context.AfterFunc(c.ctx, stop)
}

// stores reports whether one of the bus's streams has the subject.
func (c *conn) stores(subject string) bool {
	for _, s := range c.streams {
		if covered(s.Subjects, subject) {
			return true
		}
	}
	return false
}
