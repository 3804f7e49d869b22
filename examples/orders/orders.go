package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/keelson/keelson/examples/orders/orderspb"
	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
)

// An order is the first message on orders.placed.<tenant>.<id>, and is fulfilled once
// there is one on orders.fulfilled.<tenant>.<id>. The data of both is the item. Each step
// is one publish, so no crash can come between the halves of one; and nothing is ever
// overwritten, so no repeat, however late, can undo one.
var (
	placedStream    = bus.StreamConfig{Name: "ORDERS", Subjects: []string{placed("*", "*")}}
	fulfilledStream = bus.StreamConfig{Name: "FULFILMENTS", Subjects: []string{fulfilled("*", "*")}}
)

func placed(tenant, id string) string    { return "orders.placed." + tenant + "." + id }
func fulfilled(tenant, id string) string { return "orders.fulfilled." + tenant + "." + id }

func lastToken(subject string) string { return subject[strings.LastIndexByte(subject, '.')+1:] }

// firstHeader marks a message that was stored only because its subject had none. An earlier
// release also stored repeats of an order, behind the order itself.
const firstHeader = "Order-First"

// orders places, fulfils and finds orders.
type orders struct {
	bus *bus.Bus
	log kernel.Logger
	// lastAtStart is the last sequence of the orders that were stored before this process
	// started, and the largest number until that is known.
	lastAtStart atomic.Uint64
}

func newOrders(b *bus.Bus, log kernel.Logger) *orders {
	o := &orders{bus: b, log: log}
	o.lastAtStart.Store(math.MaxUint64)
	return o
}

// noteStart learns which orders are older than this process. Failing to only costs speed.
func (o *orders) noteStart(ctx context.Context) {
	last, _, err := o.bus.Last(ctx, placed("*", "*"))
	if err != nil {
		o.log.Warn("every order will be looked up before it is fulfilled", zap.Error(err))
		return
	}
	o.lastAtStart.Store(last.Sequence)
}

// place stores an order, and returns the one that has its id.
func (o *orders) place(ctx context.Context, tenant, id, item string) (*orderspb.Order, error) {
	receipt, refused := o.bus.PublishMessage(ctx, bus.Message{
		Subject: placed(tenant, id), Data: []byte(item), Header: bus.Header{firstHeader: {"1"}}, ID: id, IfFirst: true,
	})
	if refused == nil && !receipt.Duplicate {
		return &orderspb.Order{Tenant: tenant, Id: id, Item: item, State: orderspb.Order_PENDING}, nil
	}
	// A full store may refuse a repeat too, whose caller must still hear that the order stands.
	if refused != nil && !errors.Is(refused, bus.ErrExists) && !errors.Is(refused, bus.ErrFull) {
		return nil, refused
	}
	order, err := o.find(ctx, tenant, id)
	switch {
	case order != nil || err != nil:
		return order, err
	case errors.Is(refused, bus.ErrFull):
		return nil, refused
	}
	// The answer came from a leader that has been deposed, and does not know yet.
	return nil, fmt.Errorf("the order is stored, and for now %w", lifecycle.ErrUnavailable)
}

// find returns an order, or nil if there is none.
func (o *orders) find(ctx context.Context, tenant, id string) (*orderspb.Order, error) {
	state := orderspb.Order_FULFILLED
	m, found, err := o.bus.First(ctx, fulfilled(tenant, id))
	if !found && err == nil {
		state = orderspb.Order_PENDING
		m, found, err = o.bus.First(ctx, placed(tenant, id))
	}
	if !found {
		return nil, err
	}
	return &orderspb.Order{Tenant: tenant, Id: id, Item: string(m.Data), State: state}, nil
}

// fulfiller is a tenant's subscription.
func (o *orders) fulfiller(tenant string) (subject string, h bus.Handler) {
	return placed(tenant, "*"), bus.HandlerFunc(func(ctx context.Context, m bus.Message) error {
		id, item := lastToken(m.Subject), m.Data
		if !o.isNew(m) {
			order, err := o.find(ctx, tenant, id)
			switch {
			case err != nil:
				return err
			case order == nil:
				return fmt.Errorf("the order is %w", lifecycle.ErrUnavailable)
			case order.State == orderspb.Order_FULFILLED:
				o.log.Debug("already fulfilled", zap.String("tenant", tenant), zap.String("id", id))
				return nil
			}
			item = []byte(order.Item)
		}
		// The real work would go here. A crash before the publish repeats it, so it
		// would give the tenant and the id to whoever ships, as an idempotency key.
		o.log.Debug("fulfilling", zap.String("tenant", tenant), zap.String("id", id))
		err := o.bus.Publish(ctx, fulfilled(tenant, id), item, bus.WithID(id), bus.IfFirst())
		if errors.Is(err, bus.ErrExists) {
			return nil
		}
		return err
	})
}

// isNew reports whether m is an order itself, on which nobody has worked. A server that is
// killed forgets its latest deliveries, so an order from before the start never counts.
func (o *orders) isNew(m bus.Message) bool {
	return m.Attempt == 1 && m.Header.Get(firstHeader) != "" && m.Sequence > o.lastAtStart.Load()
}

// watch calls begun, and then send for each order of the tenant that is fulfilled after.
func (o *orders) watch(ctx context.Context, tenant string, begun func() error, send func(*orderspb.Order) error) error {
	fulfilments, err := o.bus.Follow(ctx, fulfilled(tenant, "*"))
	if err != nil {
		return err
	}
	if err := begun(); err != nil {
		return err
	}
	for m, err := range fulfilments {
		if err == nil {
			err = send(&orderspb.Order{Tenant: tenant, Id: lastToken(m.Subject), Item: string(m.Data), State: orderspb.Order_FULFILLED})
		}
		if err != nil {
			return err
		}
	}
	return nil
}
