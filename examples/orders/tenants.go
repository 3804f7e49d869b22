package main

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/fleet"
)

// A tenant exists while the last message on orders.tenant.<tenant> says "added". That
// stream is the record. The key set "tenants" is kept equal to it, and is what every
// replica follows and asks.
var tenantsStream = bus.StreamConfig{Name: "TENANTS", Subjects: []string{tenantSubject("*")}}

const added, removed = "added", "removed"

// fulfillers names the set of the tenants' subscriptions.
const fulfillers = "fulfil"

func tenantSubject(tenant string) string { return "orders.tenant." + tenant }

// neverGiveUp is for work that was acknowledged, and so must be done however long that takes.
var neverGiveUp = []bus.Option{
	bus.AckWait(5 * time.Second),
	bus.Retry(-1, 100*time.Millisecond, 5*time.Second),
	bus.Restart(lifecycle.Policy{Max: 2 * time.Second, Limit: -1}),
}

// tenants stores the tenants. As a service it keeps a durable subscription for each,
// whichever replica added it.
type tenants struct {
	bus           *bus.Bus
	keys          *fleet.Keys
	orders        *orders
	subscriptions *bus.Set

	syncing sync.Mutex                    // keeps an older list of tenants from undoing a newer one
	synced  atomic.Pointer[chan struct{}] // closed after the next change of the subscriptions
}

type tenantKeys struct {
	fx.In
	Keys *fleet.Keys `name:"tenants"`
}

func newTenants(b *bus.Bus, k tenantKeys, o *orders) (*tenants, error) {
	t := &tenants{bus: b, keys: k.Keys, orders: o}
	// So many at once that the fulfilments share their syncs.
	t.subscriptions = b.Set(fulfillers, o.fulfiller, append([]bus.Option{bus.Concurrency(256)}, neverGiveUp...)...)
	t.synced.Store(new(make(chan struct{})))
	// This finishes a change whose replica died halfway. It also brings in the tenants of a
	// release that had only the stream, be that an old store or a replica that still runs.
	index := bus.HandlerFunc(func(ctx context.Context, m bus.Message) error { return t.index(ctx, lastToken(m.Subject)) })
	return t, b.Subscribe(context.Background(), "index-tenants", tenantSubject("*"), index, neverGiveUp...)
}

// Run is up once the tenants of the key set have their subscriptions.
func (t *tenants) Run(ctx context.Context, ready func()) error {
	t.orders.noteStart(ctx)
	up := sync.OnceFunc(ready)
	return t.keys.Follow(ctx, func(ctx context.Context, _ []string) error {
		if err := t.sync(ctx); err != nil {
			return err
		}
		up()
		return nil
	})
}

// sync makes this replica's subscriptions match its copy of the key set.
func (t *tenants) sync(ctx context.Context) error {
	t.syncing.Lock()
	defer t.syncing.Unlock()
	err := t.subscriptions.Sync(ctx, t.keys.List())
	close(*t.synced.Swap(new(make(chan struct{}))))
	return err
}

// change stores that a tenant is added or removed, and returns once this replica has
// attached or detached its subscription.
func (t *tenants) change(ctx context.Context, tenant, what string) error {
	if err := t.bus.Publish(ctx, tenantSubject(tenant), []byte(what)); err != nil {
		return err
	}
	if err := t.index(ctx, tenant); err != nil {
		return err
	}
	return t.sync(ctx)
}

// index makes the key set agree with the stream about a tenant. It looks again after each
// write, since another change may have come between its read and that write.
func (t *tenants) index(ctx context.Context, tenant string) error {
	if !namePattern.MatchString(tenant) {
		return nil // not written by this program
	}
	for {
		recorded, err := t.isRecorded(ctx, tenant)
		if err != nil {
			return err
		}
		indexed, err := t.keys.Has(ctx, tenant)
		if err != nil || indexed == recorded {
			return err
		}
		write := t.keys.Remove
		if recorded {
			write = t.keys.Add
		}
		if err := write(ctx, tenant); err != nil {
			return err
		}
	}
}

func (t *tenants) isRecorded(ctx context.Context, tenant string) (bool, error) {
	m, _, err := t.bus.Last(ctx, tenantSubject(tenant))
	return string(m.Data) == added, err
}

// exists counts every change that any replica has finished. A tenant that exists costs one
// read, which concurrent callers share.
func (t *tenants) exists(ctx context.Context, tenant string) (bool, error) {
	if indexed, err := t.keys.Has(ctx, tenant); indexed || err != nil {
		return indexed, err
	}
	return t.isRecorded(ctx, tenant) // the key set may not have it yet
}

// removal returns a channel that is closed if the tenant is removed before ctx ends.
func (t *tenants) removal(ctx context.Context, tenant string) <-chan struct{} {
	gone := make(chan struct{})
	go func() {
		for ctx.Err() == nil {
			synced := *t.synced.Load()
			// No subscription may also mean that this replica has yet to hear of the tenant.
			if _, attached := t.bus.StatusOf(fulfillers + "/" + tenant); !attached {
				if exists, err := t.exists(ctx, tenant); !exists && err == nil {
					close(gone)
					return
				}
			}
			select {
			case <-synced:
			case <-ctx.Done():
			}
		}
	}()
	return gone
}
