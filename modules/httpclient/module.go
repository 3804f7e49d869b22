// Package httpclient calls other HTTP servers, with TLS, a default deadline, balancing over a
// name's addresses, retries, metrics, and the request's id and trace.
package httpclient

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/spans"
)

// Named is the name of a client: of its service, of its configuration section, and in its metrics.
type Named string

// Module runs the client. It provides it as a [*Client] and as an [*http.Client], both tagged name:"<name>".
func (n Named) Module() fx.Option {
	build := func(live *config.Live[Config], registerer prometheus.Registerer, tracer spans.Tracer) (*Client, error) {
		return New(live, Options{Registerer: registerer, Tracer: tracer})
	}
	tag := n.copy().Tag()
	return kernel.CopyModule(n.copy(), DefaultConfig(string(n)), fx.Annotate(build, fx.ParamTags("", `optional:"true"`, `optional:"true"`)),
		fx.Provide(fx.Annotate((*Client).HTTP, fx.ParamTags(tag), fx.ResultTags(tag))))
}

// Provide provides what newClient makes of n's client, so that its users need no fx tag:
//
//	httpclient.Provide(webhook, NewWebhook)
func Provide[C any](n Named, newClient func(*http.Client) C) fx.Option {
	return fx.Options(
		kernel.Needs("httpclient.Provide", n.copy().String()),
		fx.Provide(fx.Annotate(newClient, fx.ParamTags(n.copy().Tag()))),
	)
}

func (n Named) copy() kernel.Copy { return kernel.Copy{Package: "httpclient", Name: string(n)} }
