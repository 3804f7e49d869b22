package chain

import (
	"fmt"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// Module runs a chain as the service "chain", with the configuration section of that
// name. The source is a [Source] of T and each plugin a [Plugin] of T, or else a
// constructor of one, whose dependencies are injected.
func Module[T any](source any, plugins ...any) fx.Option {
	return fx.Options(kernel.Once("chain.Module"), Named[T]("chain", source, plugins...))
}

// Named is [Module] for a program with several chains. The name is that of the
// service, of its checks and of its configuration section.
func Named[T any](name string, source any, plugins ...any) fx.Option {
	build := func(live *config.Live[Config], registerer prometheus.Registerer, registry *probes.Registry, p *parts[T]) (lifecycle.Service, error) {
		c, err := newChain(name, live, registry, p.source, p.plugins)
		if err == nil && registerer != nil {
			err = c.RegisterMetrics(registerer)
		}
		return c, err
	}
	options := []fx.Option{
		kernel.NamedConfig(name, Config{Retry: Retry{Initial: defaultInitial, Max: defaultMax}, section: name}),
		fx.Provide(func() *parts[T] { return &parts[T]{} }, fx.Private),
		part(name+": the source", source, func(p *parts[T], s Source[T]) { p.source = s }),
	}
	for i, plugin := range plugins {
		label := fmt.Sprintf("%s: plugin %d", name, i+1)
		options = append(options, part(label, plugin, func(p *parts[T], built Plugin[T]) { p.plugins = append(p.plugins, built) }))
	}
	service := kernel.Service(name, fx.Annotate(build, fx.ParamTags("name:"+strconv.Quote(name), `optional:"true"`)))
	return fx.Module(name, append(options, service)...)
}

// parts collects a chain's source and plugins, in the order listed.
type parts[T any] struct {
	source  Source[T]
	plugins []Plugin[T]
}

// part contributes a P, given as itself or as its constructor.
func part[T, P any](label string, given any, add func(*parts[T], P)) fx.Option {
	return kernel.Contribute(label, given, func(p *parts[T], built P) error {
		add(p, built)
		return nil
	})
}
