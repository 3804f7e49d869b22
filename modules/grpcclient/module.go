// Package grpcclient calls other gRPC servers, with TLS, a default deadline, balancing over a
// name's addresses, retries, metrics, and the request's id and trace. With no address, it calls
// the program's own server in process, so configuration alone can split one binary into two.
package grpcclient

import (
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"
	"google.golang.org/grpc"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/spans"
)

// Named is the name of a client: of its service, of its configuration section, and in its metrics.
type Named string

// Module runs the client, and provides it as a [*Client] tagged name:"<name>".
func (n Named) Module() fx.Option {
	build := func(live *config.Live[Config], local grpc.ClientConnInterface, registerer prometheus.Registerer, tracer spans.Tracer) (*Client, error) {
		return New(live, Options{Local: local, Registerer: registerer, Tracer: tracer})
	}
	tags := fx.ParamTags("", `name:"grpcserver.local" optional:"true"`, `optional:"true"`, `optional:"true"`)
	return kernel.CopyModule(n.copy(), DefaultConfig(string(n)), fx.Annotate(build, tags))
}

// Provide provides a generated client that calls through n:
//
//	grpcclient.Provide(ledger, ledgerpb.NewLedgerClient)
func Provide[C any](n Named, newClient func(grpc.ClientConnInterface) C) fx.Option {
	return fx.Options(
		kernel.Needs("grpcclient.Provide", n.copy().String()),
		fx.Provide(fx.Annotate(func(c *Client) C { return newClient(c) }, fx.ParamTags(n.copy().Tag()))),
	)
}

// UnaryInterceptor adds a [grpc.UnaryClientInterceptor], or the one that a constructor returns.
// See [Client.InterceptUnary].
func (n Named) UnaryInterceptor(interceptor any) fx.Option {
	return kernel.ContributeTo(n.copy(), "UnaryInterceptor", interceptor, func(c *Client, i grpc.UnaryClientInterceptor) error {
		c.InterceptUnary(i)
		return nil
	})
}

// StreamInterceptor is [Named.UnaryInterceptor] for streams.
func (n Named) StreamInterceptor(interceptor any) fx.Option {
	return kernel.ContributeTo(n.copy(), "StreamInterceptor", interceptor, func(c *Client, i grpc.StreamClientInterceptor) error {
		c.InterceptStream(i)
		return nil
	})
}

func (n Named) copy() kernel.Copy { return kernel.Copy{Package: "grpcclient", Name: string(n)} }
