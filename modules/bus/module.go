package bus

import (
	"context"
	"fmt"
	"reflect"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/spans"
)

// On provides a [*Bus] on the [Backend] that constructor returns, and registers its
// services. A backend's Module includes it, so programs have no need to.
func On(constructor any) fx.Option {
	return fx.Options(
		kernel.Config("bus", Config{Timeout: defaultTimeout}),
		fx.Provide(fx.Annotate(constructor, fx.As(new(Backend)))),
		kernel.Service(service, provide),
	)
}

type params struct {
	fx.In
	Backend    Backend
	Config     Config
	Controller *lifecycle.Controller
	Log        kernel.Logger
	Streams    []StreamConfig        `group:"bus.streams"`
	Metrics    prometheus.Registerer `optional:"true"`
	Tracer     spans.Tracer          `optional:"true"`
}

func provide(p params) (*Bus, error) {
	b, err := New(p.Backend, Settings{Config: p.Config, Streams: p.Streams, Log: p.Log.Logger, Metrics: p.Metrics})
	if err != nil {
		return nil, err
	}
	b.tracer = p.Tracer
	return b, b.join(p.Controller)
}

// Subscription subscribes, for the life of the program, the handler that constructor
// builds: a [Handler], or a func(context.Context, Message) error. See [Bus.Subscribe].
func Subscription(name, subject string, constructor any, opts ...Option) fx.Option {
	return kernel.Contribute(fmt.Sprintf("bus.Subscription(%q)", name), constructor, func(b *Bus, built any) error {
		h, ok := built.(Handler)
		if v, want := reflect.ValueOf(built), reflect.TypeFor[HandlerFunc](); !ok && v.CanConvert(want) {
			h, ok = v.Convert(want).Interface().(Handler)
		}
		if !ok {
			return fmt.Errorf("%T is not a func(context.Context, bus.Message) error, and has no such Handle method", built)
		}
		return b.Subscribe(context.Background(), name, subject, h, opts...)
	})
}

// Stream declares a stream, which the bus creates or updates as it starts.
func Stream(config StreamConfig) fx.Option {
	return StreamFrom(func() StreamConfig { return config })
}

// StreamFrom is [Stream] for a constructor that returns the [StreamConfig], such as
// one that reads the program's configuration.
func StreamFrom(constructor any) fx.Option {
	return fx.Provide(fx.Annotate(constructor, fx.ResultTags(`group:"bus.streams"`)))
}

// Use wraps every handler in the [Middleware] that constructor builds. The first one
// written is the outermost.
func Use(constructor any) fx.Option {
	return kernel.Contribute("bus.Use", constructor, func(b *Bus, m Middleware) error {
		b.Use(m)
		return nil
	})
}
