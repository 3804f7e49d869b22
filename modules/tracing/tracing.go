package tracing

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// scope is the instrumentation scope of Keelson's own spans.
const scope = "github.com/keelson/keelson"

// Options are what a [Tracing] takes from its program. Each may be left out.
type Options struct {
	// Program is the service.name, unless a variable gives one.
	Program string
	Logger  *zap.Logger
}

// Tracing is a [lifecycle.Service] that exports a program's spans, and adds those of its
// controller's start, restarts and stop. Its provider outlives its generations.
type Tracing struct {
	environment
	config     *config.Live[Config]
	controller *lifecycle.Controller
	log        *zap.Logger
	provider   *sdktrace.TracerProvider // nil unless enabled
	backlog    backlog                  // the provider's processor
	setGlobals func()                   // nil without the kernel

	exportErr atomic.Pointer[error] // of the latest export
	changed   chan struct{}         // wakes the check
}

// New reads the OTEL_* variables. It connects to nothing. If nothing asks for traces now,
// the section keeps its values until the program restarts.
func New(live *config.Live[Config], controller *lifecycle.Controller, opts Options) (*Tracing, error) {
	cfg := live.Current()
	p, err := readEnvironment(cfg)
	if err := cmp.Or(cfg.Validate(), err); err != nil {
		return nil, err
	}
	t := &Tracing{environment: p, config: live, controller: controller, log: cmp.Or(opts.Logger, zap.NewNop()).Named("tracing"), changed: make(chan struct{}, 1)}
	if len(p.unknownPropagators) > 0 {
		t.log.Warn("OTEL_PROPAGATORS names propagators that are not built in; add them with fx.Decorate", zap.Strings("ignored", p.unknownPropagators))
	}
	if !t.enabled {
		live.Freeze() // the other modules are built with no tracer at all
		return t, nil
	}
	name := resource.WithService()
	if opts.Program != "" {
		name = resource.WithAttributes(attribute.String("service.name", opts.Program))
	}
	res, err := resource.New(context.Background(), name, resource.WithTelemetrySDK(), resource.WithFromEnv())
	if err != nil {
		return nil, fmt.Errorf("OTEL_RESOURCE_ATTRIBUTES: %w", err)
	}
	t.backlog.kept = make(chan sdktrace.ReadOnlySpan, sdktrace.DefaultMaxQueueSize)
	t.provider = sdktrace.NewTracerProvider(sdktrace.WithResource(res), sdktrace.WithSpanProcessor(&t.backlog))
	return t, nil
}

// Enabled reports whether anything has asked for traces.
func (t *Tracing) Enabled() bool { return t.enabled }

// Provider returns the source of tracers. Unless [Tracing.Enabled], they do nothing.
func (t *Tracing) Provider() trace.TracerProvider {
	if !t.enabled {
		return noop.NewTracerProvider()
	}
	return t.provider
}

// Propagator returns what OTEL_PROPAGATORS names. While nothing asks for traces, it does nothing.
func (t *Tracing) Propagator() propagation.TextMapPropagator { return t.propagator }

// LifecycleOptions puts the service in the Ops phase, so that it flushes after every
// other phase has stopped. Its check is degraded, never down, while exports fail.
func (t *Tracing) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{
		lifecycle.InPhase(lifecycle.Ops),
		lifecycle.Checks(probes.Check{Wake: t.changed, Run: func(context.Context) error {
			if err := t.exportErr.Load(); err != nil {
				return fmt.Errorf("%w: cannot export spans: %w", probes.ErrDegraded, *err)
			}
			return nil
		}}),
	}
}

// Run exports until ctx ends, and then flushes for at most tracing.flush-timeout. Spans
// that could not be exported are logged by number, and are no error.
func (t *Tracing) Run(ctx context.Context, ready func()) error {
	cfg := t.config.Get(ctx)
	env, err := readEnvironment(cfg)
	if err != nil {
		return err
	}
	if t.setGlobals != nil {
		t.setGlobals()
	}
	if !t.enabled || env.protocol == "" {
		t.exportErr.Store(nil)         // it was about an endpoint that has been removed
		t.backlog.passTo(new(backlog)) // which drops them
		defer t.backlog.passTo(nil)
		ready()
		<-ctx.Done()
		return nil
	}

	exporting, giveUp := context.WithCancel(lifecycle.StopContext(ctx))
	defer giveUp()
	out, err := t.openQueue(exporting, env.protocol, string(cfg.Endpoint))
	if err != nil {
		return err
	}
	t.backlog.passTo(out)

	events := t.controller.Events(ctx)
	recorder := newLifecycleSpans(t.provider.Tracer(scope), t.controller)
	ready()
	for e := range events {
		recorder.record(e)
	}
	recorder.end()

	defer time.AfterFunc(cfg.FlushTimeout, giveUp).Stop()
	// Shutdown flushes too, but the spans that end meanwhile would need another generation.
	_ = out.ForceFlush(exporting) // the queue counts what is lost
	t.backlog.passTo(nil)
	_ = out.Shutdown(context.Background()) // it ends with exporting
	if lost := out.lost(); lost > 0 {
		t.log.Warn("some spans were not exported", zap.Int64("lost", lost))
	}
	return nil
}

// exported notes the result of an export, and logs the beginning and end of an outage.
func (t *Tracing) exported(err error) {
	var exportErr *error
	if err != nil {
		exportErr = &err
	}
	switch before := t.exportErr.Swap(exportErr); {
	case before == nil && err != nil:
		t.log.Warn("cannot export spans", zap.Error(err))
	case before != nil && err == nil:
		t.log.Info("exporting spans again")
	default:
		return
	}
	select {
	case t.changed <- struct{}{}:
	default:
	}
}
