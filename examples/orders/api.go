package main

import (
	"context"
	"errors"
	"regexp"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/examples/orders/orderspb"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/natsclient"
)

// namePattern keeps a tenant or an id to one plain token of a subject.
var namePattern = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)

const maxItem = 64 << 10

// api is the gRPC service orders.v1.Orders, which the gateway serves as REST too.
type api struct {
	orderspb.UnimplementedOrdersServer
	tenants *tenants
	orders  *orders
}

func newAPI(t *tenants, o *orders) orderspb.OrdersServer { return &api{tenants: t, orders: o} }

func (a *api) PutTenant(ctx context.Context, r *orderspb.Tenant) (*orderspb.Tenant, error) {
	if err := checkName("tenant", r.Tenant); err != nil {
		return nil, err
	}
	return r, toStatus(a.tenants.change(ctx, r.Tenant, added))
}

func (a *api) DeleteTenant(ctx context.Context, r *orderspb.Tenant) (*orderspb.Tenant, error) {
	if err := a.checkTenant(ctx, r.Tenant); err != nil {
		return nil, err
	}
	return r, toStatus(a.tenants.change(ctx, r.Tenant, removed))
}

func (a *api) PlaceOrder(ctx context.Context, r *orderspb.PlaceOrderRequest) (*orderspb.Order, error) {
	if err := checkName("id", r.Id); err != nil {
		return nil, err
	}
	if r.Item == "" || len(r.Item) > maxItem {
		return nil, status.Errorf(codes.InvalidArgument, "item must be 1 to %d bytes", maxItem)
	}
	if err := a.checkTenant(ctx, r.Tenant); err != nil {
		return nil, err
	}
	order, err := a.orders.place(ctx, r.Tenant, r.Id, r.Item)
	return order, toStatus(err)
}

func (a *api) GetOrder(ctx context.Context, r *orderspb.GetOrderRequest) (*orderspb.Order, error) {
	if err := checkName("id", r.Id); err != nil {
		return nil, err
	}
	if err := a.checkTenant(ctx, r.Tenant); err != nil {
		return nil, err
	}
	order, err := a.orders.find(ctx, r.Tenant, r.Id)
	if order == nil && err == nil {
		return nil, status.Errorf(codes.NotFound, "tenant %s has no order %s", r.Tenant, r.Id)
	}
	return order, toStatus(err)
}

func (a *api) Watch(r *orderspb.Tenant, stream grpc.ServerStreamingServer[orderspb.Order]) error {
	if err := a.checkTenant(stream.Context(), r.Tenant); err != nil {
		return err
	}
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	go func() {
		select {
		case <-grpcserver.Draining(ctx):
			end(status.Error(codes.Unavailable, "the server is stopping"))
		case <-a.tenants.removal(ctx, r.Tenant):
			end(status.Errorf(codes.NotFound, "tenant %s was deleted", r.Tenant))
		case <-ctx.Done():
		}
	}()
	err := a.orders.watch(ctx, r.Tenant, func() error { return stream.SendHeader(nil) }, stream.Send)
	if ctx.Err() != nil && stream.Context().Err() == nil {
		return context.Cause(ctx)
	}
	return toStatus(err)
}

func (a *api) checkTenant(ctx context.Context, tenant string) error {
	if err := checkName("tenant", tenant); err != nil {
		return err
	}
	exists, err := a.tenants.exists(ctx, tenant)
	if !exists && err == nil {
		return status.Errorf(codes.NotFound, "there is no tenant %s", tenant)
	}
	return toStatus(err)
}

func checkName(field, value string) error {
	if !namePattern.MatchString(value) {
		return status.Errorf(codes.InvalidArgument, `%s must be 1 to 64 letters, digits, "-" and "_"`, field)
	}
	return nil
}

// toStatus tells the caller that the store failed. Every call is safe to make again.
func toStatus(err error) error {
	_, refused := errors.AsType[*natsclient.Refusal](err)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, context.Canceled):
		return status.FromContextError(err).Err()
	case errors.Is(err, bus.ErrFull):
		return status.Error(codes.ResourceExhausted, "the store is full, so nothing was changed")
	case refused: // the program's own permissions are wrong, and not the caller's
		return status.Error(codes.Internal, err.Error())
	}
	return status.Error(codes.Unavailable, err.Error())
}
