package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/spans"
)

const (
	service              = "bus"
	subscriptionsService = "bus.subscriptions"
)

// Bus publishes and subscribes through a [Backend]. Constructors can be given it
// before it runs, and its callers wait through a restart. It is safe for concurrent use.
type Bus struct {
	backend  Backend
	streams  streams
	config   *config.Live[Config]
	log      *zap.Logger
	tracer   spans.Tracer // may be nil
	conn     lifecycle.Handle[Conn]
	spares   sync.Pool // of *batch, for the inboxes
	warnings warnings
	letters  letterCounts
	suspect  chan struct{} // is held by the one suspect that may run; see suspect.go

	opening       atomic.Bool  // the bus is up, and has yet to reach its optional broker
	stuckHandlers atomic.Int64 // subscriptions that are degraded by a handler that runs too long
	replaying     sync.Map     // holds the numbers of the dead letters that are being replayed

	published, publishFailed atomic.Int64
	disagreements            sync.Map // from disagreementKey to its text

	controller *lifecycle.Controller
	children   *lifecycle.Supervisor
	table      table
	parent     atomic.Pointer[parent] // the latest generation of bus.subscriptions

	mu         sync.Mutex // guards middleware
	middleware []Middleware
}

// Settings is what [New] needs besides a backend. The zero value works.
type Settings struct {
	Config
	Streams []StreamConfig
	Log     *zap.Logger
	Metrics prometheus.Registerer
}

// New returns a bus for use without fx. [Bus.Register] puts it on a controller.
func New(backend Backend, s Settings) (*Bus, error) {
	s.Timeout = cmp.Or(s.Timeout, defaultTimeout)
	if err := s.Validate(); err != nil {
		return nil, err
	}
	return newBus(backend, config.Fixed(s.Config), s)
}

// newBus takes its configuration from live, and not from s.
func newBus(backend Backend, live *config.Live[Config], s Settings) (*Bus, error) {
	declared, err := newStreams(s.Streams)
	if err != nil {
		return nil, err
	}
	if len(declared) > 0 && !backend.Durable() {
		return nil, fmt.Errorf("stream %s needs a backend that stores messages, such as natsbus: %w", declared[0].Name, errors.ErrUnsupported)
	}
	b := &Bus{
		backend: backend, streams: declared, config: live,
		log: cmp.Or(s.Log, zap.NewNop()).Named(service), children: lifecycle.NewSupervisor(), suspect: make(chan struct{}, 1),
	}
	b.spares.New = func() any { return new(batch) }
	if s.Metrics != nil {
		if err := s.Metrics.Register(newCollector(b)); err != nil {
			return nil, fmt.Errorf("registering metrics: %w", err)
		}
	}
	return b, nil
}

// Register adds the services "bus", with opts, and "bus.subscriptions" to c, and the
// section "subscriptions" to its status.
func (b *Bus) Register(c *lifecycle.Controller, opts ...lifecycle.Option) error {
	if err := c.Register(service, b, opts...); err != nil {
		return err
	}
	return b.join(c)
}

// join does all that Register does, except add the service "bus".
func (b *Bus) join(c *lifecycle.Controller) error {
	b.controller = c
	if len(b.streams) > 0 {
		if err := errors.Join(b.addLetterCheck(c.Probes()), b.addControls(c.Probes())); err != nil {
			return err
		}
	}
	return errors.Join(
		c.Register(subscriptionsService, lifecycle.Func(b.supervise), lifecycle.InPhase(lifecycle.Workers), lifecycle.PartOf(service)),
		c.Probes().Section("subscriptions", func() any { return b.Status() }),
		b.addStatusTable(c.Probes()),
		b.warnings.join(c.Probes()),
	)
}

// LifecycleOptions makes the bus a [lifecycle.Configured].
func (b *Bus) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{lifecycle.Provides(&b.conn)}
}

// Run is the service "bus". It is up once the streams exist, and stops once the
// publishes under way have finished.
func (b *Bus) Run(ctx context.Context, ready func()) error {
	if b.controller == nil {
		return errors.New("a bus is two services: add it to a controller with Bus.Register")
	}
	if remote, ok := b.backend.(Remote); ok && remote.Optional() {
		b.opening.Store(true)
		b.expectSubscriptions(ctx)
		ready()
		ready = func() { b.opening.Store(false) }
	}
	conn, err := b.backend.Open(ctx, Setup{
		Streams: b.streams, Timeout: b.timeout, Log: b.log,
		Warn: b.warn, Problem: b.setProblem, Missed: b.noteMissed, Disagree: b.disagree, Relay: b.relay,
	})
	if err != nil {
		return err
	}
	var counting sync.WaitGroup
	if store, ok := conn.(Store); ok && len(b.streams) > 0 {
		b.recountLetters(ctx, store)
		counting.Go(func() { b.keepLetterCounts(ctx, store) })
	}
	b.expectSubscriptions(ctx)
	b.conn.Publish(ctx, conn)
	ready()
	<-ctx.Done()
	counting.Wait()
	stop := lifecycle.StopContext(ctx)
	return errors.Join(b.conn.Withdraw(stop), conn.Close(stop))
}

// Use wraps the handlers of all subscriptions that start from now on. The first
// middleware is the outermost.
func (b *Bus) Use(middleware ...Middleware) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.middleware = append(b.middleware, middleware...)
}

func (b *Bus) wrap(h Handler, own []Middleware) Handler {
	b.mu.Lock()
	all := slices.Concat(b.middleware, own)
	b.mu.Unlock()
	for _, m := range slices.Backward(all) {
		h = m(h)
	}
	return h
}

func (b *Bus) timeout() time.Duration { return b.config.Current().Timeout }

// bounded gives ctx the bus's timeout, unless it has a deadline.
func (b *Bus) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, limited := ctx.Deadline(); limited {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, b.timeout())
}
