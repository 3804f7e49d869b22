// Package fleet supervises work across the replicas of a program, on the NATS broker that
// they share. A [Singleton] runs on one replica at a time. A [KeySet] is a stored set of names
// that every replica follows, and [Spread] runs a service for each name, on exactly one replica.
package fleet

import (
	"cmp"
	"fmt"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/probes"
)

// Module runs a [*Fleet] as the service "fleet", from the section "fleet". It needs [natsclient.Module].
var Module = fx.Module("fleet",
	kernel.Once("fleet.Module"),
	kernel.Needs("fleet", "natsclient.Module"),
	kernel.Config("fleet", DefaultConfig()),
	kernel.Service("fleet", provide),
)

type params struct {
	fx.In
	Config     *config.Live[Config]
	NATS       *natsclient.Client
	Probes     *probes.Registry
	Logger     kernel.Logger
	Program    kernel.Name           `optional:"true"`
	Registerer prometheus.Registerer `optional:"true"`
}

func provide(p params) (*Fleet, error) {
	named := config.Derive(p.Config, func(cfg Config) Config {
		cfg.Name = cmp.Or(cfg.Name, string(p.Program))
		return cfg
	})
	return New(named, p.NATS, Options{Logger: p.Logger.Named("fleet"), Probes: p.Probes, Registerer: p.Registerer})
}

// Singleton is [kernel.Service] for a service that runs on one replica at a time. On the
// others it is ready, and shows as standby. See [Fleet.Singleton].
func Singleton(name string, constructor any, opts ...lifecycle.Option) fx.Option {
	wrap := func(f *Fleet, svc lifecycle.Service) (lifecycle.Service, error) { return f.Singleton(name, svc), nil }
	return fx.Options(
		kernel.Needs(fmt.Sprintf("fleet.Singleton(%q)", name), "fleet.Module"),
		kernel.WrappedService(name, constructor, wrap, opts...),
	)
}

// KeySet provides the [*Keys] of that name, tagged name:"<name>", and follows them in the
// service "keys.<name>".
func KeySet(name string) fx.Option {
	build := func(f *Fleet) (*Keys, error) { return f.KeySet(name) }
	return fx.Options(
		kernel.Once(keySetOption(name)),
		kernel.Needs(keySetOption(name), "fleet.Module"),
		kernel.Service("keys."+name, fx.Annotate(build, fx.ResultTags(nameTag(name)))),
	)
}

// Spread runs a child for each name in the [KeySet] keys, on exactly one replica. The
// constructor gives a func(key string) lifecycle.Service, and opts apply to each child. The
// children belong to a service that has the key set's name, in the Workers phase.
func Spread(keys string, constructor any, opts ...lifecycle.Option) fx.Option {
	type builder struct {
		build func(string) lifecycle.Service
	}
	label := fmt.Sprintf("fleet.Spread(%q)", keys)
	spread := func(k *Keys, b *builder) lifecycle.Service { return k.Spread(b.build, opts...) }
	return fx.Module(label,
		kernel.Once(label),
		kernel.Needs(label, keySetOption(keys)),
		fx.Provide(func() *builder { return &builder{} }, fx.Private),
		kernel.Contribute(label, constructor, func(b *builder, build func(string) lifecycle.Service) error {
			b.build = build
			return nil
		}),
		kernel.Service(keys, fx.Annotate(spread, fx.ParamTags(nameTag(keys)))),
	)
}

func keySetOption(name string) string { return fmt.Sprintf("fleet.KeySet(%q)", name) }

func nameTag(name string) string { return "name:" + strconv.Quote(name) }
