// Orders is a multi-tenant service that takes orders over REST and gRPC, keeps them in
// JetStream, and fulfils them in the background. docs/orders.md is its manual.
package main

import (
	"go.uber.org/fx"

	"github.com/keelson/keelson/examples/orders/orderspb"
	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/fleet"
	"github.com/keelson/keelson/modules/gateway"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
	"github.com/keelson/keelson/modules/ops"
	"github.com/keelson/keelson/modules/systemd"
	"github.com/keelson/keelson/modules/tracing"
)

func main() { kernel.Main("orders", options) }

var options = fx.Options(
	ops.Module, tracing.Module, systemd.Module,
	httpserver.Module, grpcserver.Module, gateway.Module,
	natsserver.Module, natsclient.Module, natsbus.Module, fleet.Module,
	kernel.Default("nats.store-dir", "./orders-data"),
	kernel.Default("grpc.reflection", true),

	bus.Stream(tenantsStream), bus.Stream(placedStream), bus.Stream(fulfilledStream),
	fleet.KeySet("tenants"),
	fx.Provide(newOrders),
	kernel.Service("tenants", newTenants, lifecycle.InPhase(lifecycle.Workers)),
	grpcserver.Service(orderspb.RegisterOrdersServer, newAPI),
	gateway.Service(orderspb.RegisterOrdersHandlerClient, orderspb.NewOrdersClient),
	kernel.Service("hints", newHints, lifecycle.InPhase(lifecycle.Ingress), lifecycle.Task()),
)
