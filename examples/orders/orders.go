package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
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

// orders places, fulfils and finds orders.
type orders struct {
	bus     *bus.Bus
	journal *journal
	log     kernel.Logger
}

func newOrders(b *bus.Bus, j *journal, log kernel.Logger) *orders { return &orders{b, j, log} }

// place stores an order, and returns the one that has its id.
func (o *orders) place(ctx context.Context, tenant, id, item string) (*orderspb.Order, error) {
	// A full store refuses a repeat too, whose caller must still hear that the order stands.
	refused := o.bus.Publish(ctx, placed(tenant, id), []byte(item), bus.WithID(id))
	if refused != nil && !errors.Is(refused, bus.ErrFull) {
		return nil, refused
	}
	order, err := o.find(ctx, tenant, id)
	switch {
	case order != nil || err != nil:
		return order, err
	case refused != nil:
		return nil, refused
	}
	// The answer came from a leader that has been deposed, and does not know yet.
	return nil, fmt.Errorf("the order is stored, and for now %w", lifecycle.ErrUnavailable)
}

// find returns an order, or nil if there is none.
func (o *orders) find(ctx context.Context, tenant, id string) (*orderspb.Order, error) {
	state := orderspb.Order_FULFILLED
	e, err := o.journal.first(ctx, fulfilledStream.Name, fulfilled(tenant, id))
	if e == nil && err == nil {
		state = orderspb.Order_PENDING
		e, err = o.journal.first(ctx, placedStream.Name, placed(tenant, id))
	}
	if e == nil {
		return nil, err
	}
	return &orderspb.Order{Tenant: tenant, Id: id, Item: string(e.Data), State: state}, nil
}

// fulfiller is a tenant's subscription. A message may be a repeat, so it says only which
// order to look at.
func (o *orders) fulfiller(tenant string) (subject string, h bus.Handler) {
	return placed(tenant, "*"), bus.HandlerFunc(func(ctx context.Context, m bus.Message) error {
		order, err := o.find(ctx, tenant, lastToken(m.Subject))
		switch {
		case err != nil:
			return err
		case order == nil:
			return fmt.Errorf("the order is %w", lifecycle.ErrUnavailable)
		case order.State == orderspb.Order_FULFILLED:
			o.log.Debug("already fulfilled", zap.String("tenant", tenant), zap.String("id", order.Id))
			return nil
		}
		// The real work would go here. A crash before the publish repeats it, so it
		// would give the tenant and the id to whoever ships, as an idempotency key.
		o.log.Debug("fulfilling", zap.String("tenant", tenant), zap.String("id", order.Id))
		return o.bus.Publish(ctx, fulfilled(tenant, order.Id), []byte(order.Item), bus.WithID(order.Id))
	})
}

// watch calls begun, and then send for each order of the tenant that is fulfilled after.
func (o *orders) watch(ctx context.Context, tenant string, begun func() error, send func(*orderspb.Order) error) error {
	return o.journal.follow(ctx, fulfilledStream.Name, fulfilled(tenant, "*"), jetstream.DeliverNewPolicy, begun, func(e entry) error {
		return send(&orderspb.Order{Tenant: tenant, Id: lastToken(e.Subject), Item: string(e.Data), State: orderspb.Order_FULFILLED})
	})
}
