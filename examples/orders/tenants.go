package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
)

// A tenant exists while the last message on orders.tenant.<tenant> says "added".
var tenantsStream = bus.StreamConfig{Name: "TENANTS", Subjects: []string{tenantSubject("*")}}

const added, removed = "added", "removed"

// fulfillers names the set of the tenants' subscriptions.
const fulfillers = "fulfil"

func tenantSubject(tenant string) string { return "orders.tenant." + tenant }

// tenants stores the tenants. As a service it follows them, whichever replica changes
// them, and keeps a durable subscription for each.
type tenants struct {
	bus           *bus.Bus
	journal       *journal
	log           kernel.Logger
	subscriptions *bus.Set
	progress      atomic.Pointer[progress]
}

// progress is how much of the stream the subscriptions reflect.
type progress struct {
	sequence uint64
	passed   chan struct{}
}

func newTenants(b *bus.Bus, j *journal, o *orders, log kernel.Logger) *tenants {
	t := &tenants{bus: b, journal: j, log: log, subscriptions: b.Set(fulfillers, o.fulfiller,
		bus.Concurrency(128), // so that fulfilments share their syncs
		bus.AckWait(5*time.Second),
		// An order that was acknowledged is never given up on.
		bus.Retry(-1, 100*time.Millisecond, 5*time.Second),
		bus.Restart(lifecycle.Policy{Max: 2 * time.Second, Limit: -1}),
	)}
	t.progress.Store(&progress{passed: make(chan struct{})})
	return t
}

// Run is up once the stored tenants have their subscriptions. It rides out the loss of a
// broker by itself, since that is no reason to fail a start or to turn orders away.
func (t *tenants) Run(ctx context.Context, ready func()) error {
	for {
		err := t.follow(ctx, ready)
		if ctx.Err() != nil {
			return nil
		}
		if !errors.Is(err, lifecycle.ErrUnavailable) {
			return err
		}
		t.log.Warn("reading the tenants again", zap.Error(err))
		select {
		case <-time.After(250 * time.Millisecond):
		case <-ctx.Done():
		}
	}
}

func (t *tenants) follow(ctx context.Context, ready func()) error {
	var sequence uint64
	stored := map[string]bool{} // nil once the stored tenants have been read
	advance := func(err error) error {
		if err == nil {
			close(t.progress.Swap(&progress{sequence, make(chan struct{})}).passed)
		}
		return err
	}
	current := func() error {
		err := advance(t.subscriptions.Sync(ctx, slices.Collect(maps.Keys(stored))))
		stored = nil
		if err == nil {
			ready()
		}
		return err
	}
	// It reads every change and not only each tenant's last, since the broker leaves out of
	// those an entry that it fails to read.
	return t.journal.follow(ctx, tenantsStream.Name, tenantSubject("*"), jetstream.DeliverAllPolicy, current, func(e entry) error {
		tenant, exists := lastToken(e.Subject), string(e.Data) == added
		sequence = e.Sequence
		switch {
		case !namePattern.MatchString(tenant): // not written by this program
		case stored != nil && exists:
			stored[tenant] = true
		case stored != nil:
			delete(stored, tenant)
		case exists:
			return advance(t.subscriptions.Add(ctx, tenant))
		default:
			return advance(t.subscriptions.Remove(ctx, tenant))
		}
		return nil
	})
}

// exists asks the store, since this replica may not yet have heard of a change.
func (t *tenants) exists(ctx context.Context, tenant string) (bool, error) {
	e, err := t.journal.last(ctx, tenantsStream.Name, tenantSubject(tenant))
	return e != nil && string(e.Data) == added, err
}

// removal returns a channel that is closed if the tenant is removed before ctx ends.
func (t *tenants) removal(ctx context.Context, tenant string) <-chan struct{} {
	gone := make(chan struct{})
	go func() {
		for ctx.Err() == nil {
			p := t.progress.Load()
			// No subscription may also mean that this replica has yet to hear of the tenant.
			if _, attached := t.bus.StatusOf(fulfillers + "/" + tenant); !attached {
				if exists, err := t.exists(ctx, tenant); !exists && err == nil {
					close(gone)
					return
				}
			}
			select {
			case <-p.passed:
			case <-ctx.Done():
			}
		}
	}()
	return gone
}

// change stores that a tenant is added or removed, and returns once this replica has
// attached or detached its subscription.
func (t *tenants) change(ctx context.Context, tenant, what string) error {
	ctx, cancel := context.WithTimeout(ctx, 2*requestTimeout)
	defer cancel()
	receipt, err := t.bus.PublishMessage(ctx, bus.Message{Subject: tenantSubject(tenant), Data: []byte(what)})
	if err != nil {
		return err
	}
	for p := t.progress.Load(); p.sequence < receipt.Sequence; p = t.progress.Load() {
		select {
		case <-p.passed:
		case <-ctx.Done():
			return fmt.Errorf("the tenant is %s, and its subscription is for now %w", what, lifecycle.ErrUnavailable)
		}
	}
	return nil
}
