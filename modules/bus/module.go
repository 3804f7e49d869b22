package bus

import (
	"context"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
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
	Config     *config.Live[Config]
	Controller *lifecycle.Controller
	Log        kernel.Logger
	Streams    []StreamConfig        `group:"bus.streams"`
	Metrics    prometheus.Registerer `optional:"true"`
	Tracer     spans.Tracer          `optional:"true"`
}

func provide(p params) (*Bus, error) {
	b, err := newBus(p.Backend, p.Config, Settings{Streams: p.Streams, Log: p.Log.Logger, Metrics: p.Metrics})
	if err != nil {
		return nil, err
	}
	b.tracer = p.Tracer
	return b, b.join(p.Controller)
}

// Subscription subscribes a handler for the life of the program. It is a [Handler] or a
// func(context.Context, Message) error, or a constructor that returns either. See
// [Bus.Subscribe].
func Subscription(name, subject string, handler any, opts ...Option) fx.Option {
	return kernel.Contribute(fmt.Sprintf("bus.Subscription(%q)", name), handler, func(b *Bus, h Handler) error {
		return b.Subscribe(context.Background(), name, subject, h, opts...)
	}, Handler(HandlerFunc(nil)))
}

// Subscriber is the arguments of [Bus.Subscribe], for [SubscriptionFrom].
type Subscriber struct {
	Name    string
	Subject string
	Handler Handler
	Options []Option
}

// SubscriptionFrom is [Subscription] for a constructor that returns a [Subscriber], such as
// one that reads the program's configuration. See [Configured].
func SubscriptionFrom(constructor any) fx.Option {
	return kernel.Contribute("bus.SubscriptionFrom", constructor, func(b *Bus, s Subscriber) error {
		return b.Subscribe(context.Background(), s.Name, s.Subject, s.Handler, s.Options...)
	})
}

// Stream declares a stream, which the bus creates or updates as it starts.
func Stream(stream StreamConfig) fx.Option {
	return StreamFrom(func() StreamConfig { return stream })
}

// StreamFrom is [Stream] for a constructor that returns the [StreamConfig], such as
// one that reads the program's configuration.
func StreamFrom(constructor any) fx.Option {
	return fx.Provide(fx.Annotate(constructor, fx.ResultTags(`group:"bus.streams"`)))
}

// Use wraps every handler in a [Middleware], given as itself or as a constructor that
// returns it. The first one written is the outermost.
func Use(middleware any) fx.Option {
	return kernel.Contribute("bus.Use", middleware, func(b *Bus, m Middleware) error {
		b.Use(m)
		return nil
	})
}
