package natsbus

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/fleet/lease"
)

const (
	leaseScope = "keelson-bus"
	// leasesFailAfter is for how many seconds in a row the broker must refuse the leases before
	// the bus does without them.
	leasesFailAfter = 2
)

// leases runs a lease client for as long as any subscription has OrderBy.
type leases struct {
	conn *conn
	// refused says that the broker does not allow leases, as at a full quota. Subscriptions with
	// OrderBy then declare InOrder, which needs none and writes nothing. A work queue could
	// otherwise never make room.
	refused atomic.Bool

	mu     sync.Mutex // guards the rest
	users  int
	client *lease.Client
	stop   context.CancelFunc
}

// use returns the client, which runs until every caller has called done.
func (s *leases) use() (client *lease.Client, done func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users == 0 {
		if err := s.start(); err != nil {
			return nil, nil, err
		}
	}
	s.users++
	return s.client, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.users--
		if s.users == 0 {
			s.stop()
		}
	}, nil
}

func (s *leases) start() error {
	client, err := lease.New(lease.Config{Scope: leaseScope}, s.conn.client, lease.Options{Logger: s.conn.Log})
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(s.conn.ctx)
	s.client, s.stop = client, stop
	s.conn.background.Go(func() {
		for ctx.Err() == nil {
			if err := client.Run(ctx, func() {}); err != nil { // watch reports it
				sleep(ctx, forbiddenRetry)
			}
		}
	})
	s.conn.background.Go(func() { s.watch(ctx, client) })
	return nil
}

func (s *leases) watch(ctx context.Context, client *lease.Client) {
	defer s.setRefused(nil)
	for failures := 0; sleep(ctx, time.Second); {
		switch err := client.Err(); {
		case err == nil:
			failures = 0
			s.setRefused(nil)
		case !errors.Is(err, lifecycle.ErrUnavailable) && !temporary(err):
			failures++
			if failures >= leasesFailAfter {
				s.setRefused(err)
			}
		}
	}
}

func (s *leases) setRefused(err error) {
	text := ""
	if err != nil {
		text = "they handle one message at a time, because the broker refuses their leases: " + err.Error()
	}
	s.conn.Problem("subscriptions with OrderBy", "leases", text)
	if s.refused.Swap(err != nil) == (err != nil) {
		return
	}
	for _, m := range s.conn.openConsumers() {
		if m.spec.OrderBy {
			m.checkSoon.Store(true)
		}
	}
}
