package tracing_test

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/spans"
	"github.com/keelson/keelson/modules/tracing"
	"github.com/keelson/keelson/probes"
)

// exportingTo gives the flush time enough for a busy machine.
func exportingTo(c *collector) fx.Option {
	return fx.Options(tracing.Module, kernel.Set("tracing.endpoint", c.url), kernel.Set("tracing.flush-timeout", "15s"))
}

func hooks(name string, start, stop func(context.Context) error) fx.Option {
	return kernel.Service(name, func() lifecycle.Service { return lifecycle.Hooks(start, stop) })
}

func emit(provider trace.TracerProvider, name string) {
	_, span := provider.Tracer("test").Start(context.Background(), name)
	span.End()
}

func TestNothingHappensUnlessAsked(t *testing.T) {
	for name, env := range map[string][]string{
		"no variable": nil,
		"only a name": {"OTEL_SERVICE_NAME=shop", "OTEL_PROPAGATORS=b3", "OTEL_EXPORTER_OTLP_ENDPOINT= "},
	} {
		t.Run(name, func(t *testing.T) {
			setenv(t, env...)
			var tracer spans.Tracer
			var provider trace.TracerProvider
			app := kerneltest.New(t, tracing.Module, fx.Populate(&tracer, &provider))
			_, span := provider.Tracer("test").Start(t.Context(), "x")
			if services := app.Controller.Status().Services; len(services) != 0 || tracer != nil || span.IsRecording() {
				t.Errorf("got the services %v, the tracer %v and the span %v", services, tracer, span)
			}
		})
	}
}

func setenv(t *testing.T, entries ...string) {
	for _, entry := range entries {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
}

func TestTheVariablesChooseTheCollector(t *testing.T) {
	for name, c := range map[string]struct {
		open    func(*testing.T) *collector
		env     string
		program string
	}{
		"http":            {httpCollector, "OTEL_EXPORTER_OTLP_ENDPOINT=URL", "shop"},
		"traces endpoint": {httpCollector, "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=URL/v1/traces OTEL_SERVICE_NAME=till", "till"},
		"grpc":            {grpcCollector, "OTEL_EXPORTER_OTLP_ENDPOINT=URL OTEL_EXPORTER_OTLP_PROTOCOL=grpc OTEL_RESOURCE_ATTRIBUTES=service.name=desk", "desk"},
	} {
		t.Run(name, func(t *testing.T) {
			to := c.open(t)
			setenv(t, strings.Fields(strings.ReplaceAll(c.env, "URL", to.url))...)
			before := otel.GetTracerProvider()
			kerneltest.Start(t, tracing.Module, fx.Supply(kernel.Name("shop")), kernel.Set("tracing.global", false), kernel.Set("tracing.flush-timeout", "15s")).Stop()
			to.span(t, "start")
			if got := valueOf(to.resource, "service.name"); got != c.program {
				t.Errorf("service.name is %q", got)
			}
			if otel.GetTracerProvider() != before {
				t.Error("the global provider was set")
			}
		})
	}
}

func TestABadVariableIsNamed(t *testing.T) {
	good := "OTEL_EXPORTER_OTLP_ENDPOINT=" + httpCollector(t).url
	for _, bad := range []string{
		"OTEL_EXPORTER_OTLP_ENDPOINT=collector:4317", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=http://", "OTEL_TRACES_EXPORTER=zipkin",
		"OTEL_EXPORTER_OTLP_PROTOCOL=udp", "OTEL_RESOURCE_ATTRIBUTES=novalue",
	} {
		name, _, _ := strings.Cut(bad, "=")
		t.Run(name, func(t *testing.T) {
			setenv(t, good, bad)
			if _, err := tracing.New(config.Fixed(tracing.DefaultConfig()), lifecycle.NewController(), tracing.Options{}); err == nil || !strings.Contains(err.Error(), name) {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestWithNoExporterTracesStillPassThrough(t *testing.T) {
	to := httpCollector(t)
	setenv(t, "OTEL_TRACES_EXPORTER=none", "OTEL_EXPORTER_OTLP_ENDPOINT="+to.url)
	var tracer spans.Tracer
	app := kerneltest.Start(t, tracing.Module, fx.Populate(&tracer))
	ctx, span := tracer.Start(tracer.Extract(t.Context(), propagation.MapCarrier{"traceparent": traceparent}), "x", spans.Server)
	span.End(nil)
	onward := propagation.MapCarrier{}
	tracer.Inject(ctx, onward)
	app.Stop()
	if got := onward["traceparent"]; !strings.Contains(got, traceID) || got == traceparent || len(to.all()) != 0 {
		t.Errorf("passed on %q, and exported %v", got, to.all())
	}
}

const (
	traceID     = "4bf92f3577b34da6a3ce929d0e0e4736"
	callerID    = "00f067aa0ba902b7"
	traceparent = "00-" + traceID + "-" + callerID + "-01"
)

func TestGlobalsAreSetOnRequest(t *testing.T) {
	to := httpCollector(t)
	app := kerneltest.Start(t, exportingTo(to), kernel.Set("tracing.global", true))
	emit(otel.GetTracerProvider(), "library")
	app.Stop()
	to.span(t, "library")
}

func TestTheStartRestartsAndTheStopAreTraced(t *testing.T) {
	t.Parallel()
	to, tenants := httpCollector(t), lifecycle.NewSupervisor()
	var provider trace.TracerProvider
	app := kerneltest.Start(t,
		hooks("db", nil, func(context.Context) error { emit(provider, "last words"); return nil }),
		hooks("cache", nil, nil), hooks("disk", nil, func(context.Context) error { return errors.New("cannot sync") }),
		kernel.Service("tenants", func() *lifecycle.Supervisor { return tenants }),
		exportingTo(to), fx.Populate(&provider))
	app.Restart("cache")
	app.Fail("db", errors.New("lost"))
	app.WaitReady()
	if err := tenants.Attach("a", lifecycle.Worker(func(context.Context) error { return errors.New("bad tenant") }), lifecycle.NoRestart()); err != nil {
		t.Fatal(err)
	}
	app.WaitEvent("tenants/a", lifecycle.EventGaveUp)
	app.Stop()

	for _, verb := range []string{"start", "stop"} {
		whole, part := to.span(t, verb), to.span(t, verb+" db")
		if !bytes.Equal(part.ParentSpanId, whole.SpanId) || part.StartTimeUnixNano < whole.StartTimeUnixNano || part.EndTimeUnixNano > whole.EndTimeUnixNano {
			t.Errorf("%v is not within %v", part, whole)
		}
	}
	for name, want := range map[string]string{
		"start": "", "last words": "", "restart cache": "", "stop db": "",
		"restart db": "made to fail: lost", "fail tenants": "bad tenant", "stop disk": "cannot sync", "stop": "cannot sync",
	} {
		if got := to.span(t, name).Status.GetMessage(); got != want {
			t.Errorf("%s has the error %q, want %q", name, got, want)
		}
	}
}

func TestAFailedStartIsTraced(t *testing.T) {
	t.Parallel()
	to := httpCollector(t)
	if kerneltest.New(t, exportingTo(to), hooks("db", func(context.Context) error { return errors.New("refused") }, nil)).Start() == nil {
		t.Fatal("it started")
	}
	for name, failed := range map[string]bool{"start": true, "start db": true, "start tracing": false} {
		if got := to.span(t, name).Status.GetMessage(); strings.Contains(got, "refused") != failed {
			t.Errorf("%s has the error %q", name, got)
		}
	}
}

func TestASilentCollectorNeitherFailsNorHoldsTheStop(t *testing.T) {
	for _, protocol := range []string{"http/protobuf", "grpc"} {
		t.Run(protocol, func(t *testing.T) {
			// Left to themselves, the exports would outlast stop.timeout.
			setenv(t, "OTEL_EXPORTER_OTLP_PROTOCOL="+protocol, "OTEL_EXPORTER_OTLP_TIMEOUT=600000", "OTEL_BSP_EXPORT_TIMEOUT=600000")
			core, logs := observer.New(zap.WarnLevel)
			var provider trace.TracerProvider
			app := kerneltest.Start(t, tracing.Module, fx.Supply(zap.New(core)), fx.Populate(&provider),
				kernel.Set("tracing.endpoint", "http://"+listen(t).Addr().String()), kernel.Set("tracing.flush-timeout", "50ms"))
			for range 3000 { // more than the queue holds
				emit(provider, "work")
			}
			if outcome := app.Stop(); outcome.Err() != nil || outcome.Duration > lifecycle.DefaultStopLimit/2 {
				t.Errorf("the stop took %v: %v", outcome.Duration, outcome.Err())
			}
			// The start, its one service and the stop have a span each.
			if logs.FilterField(zap.Int64("lost", 3003)).Len() != 1 {
				t.Errorf("the log is %v", logs.All())
			}
		})
	}
}

func TestAReloadMovesTheExportsButCannotTurnTracingOn(t *testing.T) {
	first, second := httpCollector(t), httpCollector(t)
	var provider trace.TracerProvider
	app := kerneltest.Start(t, exportingTo(first), fx.Populate(&provider))
	emit(provider, "before")
	app.Set("tracing.endpoint", second.url)
	emit(provider, "after")
	app.Stop()
	first.span(t, "before")
	second.span(t, "after")

	var reloader *kernel.Reloader
	off := kerneltest.Start(t, tracing.Module, fx.Populate(&reloader))
	if err := off.TrySet("tracing.endpoint", second.url); err != nil || len(reloader.Status().NeedRestart) != 1 {
		t.Errorf("got %v, and %+v", err, reloader.Status())
	}
}

func TestFailingExportsOnlyDegrade(t *testing.T) {
	t.Setenv("OTEL_BSP_SCHEDULE_DELAY", "5")
	to := httpCollector(t)
	to.refusing.Store(true)
	var provider trace.TracerProvider
	app := kerneltest.Start(t, exportingTo(to), fx.Populate(&provider))
	is := func(status probes.Status) func() bool {
		return func() bool { return app.Controller.Probes().Report(probes.Readiness).Status == status }
	}
	app.WaitFor("the check to degrade", is(probes.Degraded))
	to.refusing.Store(false)
	emit(provider, "again")
	app.WaitFor("the check to recover", is(probes.OK))
}

func TestOddTextDoesNotCostTheBatch(t *testing.T) {
	t.Parallel()
	to := httpCollector(t)
	var tracer spans.Tracer
	app := kerneltest.Start(t, exportingTo(to), fx.Populate(&tracer))
	_, span := tracer.Start(t.Context(), "GET \xff", spans.Server)
	span.SetString("url.path", "/\xff"+strings.Repeat("é", 1<<20))
	span.End(errors.New("\xfe"))
	app.Stop()
	if got := valueOf(to.span(t, "GET \uFFFD").Attributes, "url.path"); len(got) > 5000 || !strings.HasPrefix(got, "/\uFFFDé") {
		t.Errorf("got %d bytes: %.20q", len(got), got)
	}
}

func TestASpanThatEndsInAConstructorIsExported(t *testing.T) {
	t.Parallel()
	to := httpCollector(t)
	kerneltest.Start(t, exportingTo(to), fx.Invoke(func(provider trace.TracerProvider) { emit(provider, "early") })).Stop()
	to.span(t, "early")
}

func TestTracingIsRestartable(t *testing.T) {
	t.Parallel()
	to := httpCollector(t)
	var provider trace.TracerProvider
	app := kerneltest.Start(t, exportingTo(to), fx.Populate(&provider))
	app.Restartable("tracing", kerneltest.Exercise(func(context.Context) error { emit(provider, "work"); return nil }))
	app.Stop()
	arrived := 0
	for _, s := range to.all() {
		if s.Name == "work" {
			arrived++
		}
	}
	if arrived != 4 {
		t.Errorf("%d spans arrived from 4 generations", arrived)
	}
}

func TestTheExportersOwnVariablesApply(t *testing.T) {
	headers := make(chan http.Header, 8)
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { headers <- r.Header }))
	defer server.Close()
	setenv(t, "OTEL_EXPORTER_OTLP_PROTOCOL=http/json", "OTEL_EXPORTER_OTLP_HEADERS=x-team=shop")
	kerneltest.Start(t, exportingTo(&collector{url: server.URL})).Stop()
	if len(headers) == 0 {
		t.Fatal("nothing arrived")
	}
	if got := <-headers; got.Get("Content-Type") != "application/json" || got.Get("X-Team") != "shop" {
		t.Errorf("got %v", got)
	}
}
