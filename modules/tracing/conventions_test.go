package tracing_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace/noop"
	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/kernel/requestid"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/membus"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
	"github.com/keelson/keelson/modules/spans"
	"github.com/keelson/keelson/modules/tracing"
)

func TestADisabledSDKMakesNoSpansAndPassesTracesOn(t *testing.T) {
	setenv(t, "OTEL_SDK_DISABLED=TRUE", "OTEL_EXPORTER_OTLP_ENDPOINT="+httpCollector(t).url, "OTEL_PROPAGATORS=b3,tracecontext")
	var tracer spans.Tracer
	app := kerneltest.Start(t, tracing.Module, fx.Populate(&tracer))
	ctx, _ := tracer.Start(tracer.Extract(t.Context(), propagation.MapCarrier{"traceparent": traceparent}), "x", spans.Server)
	onward := propagation.MapCarrier{}
	tracer.Inject(ctx, onward)
	if services := app.Controller.Status().Services; onward["traceparent"] != traceparent || len(services) != 0 {
		t.Errorf("passed on %q, with the services %v", onward, services)
	}
}

func TestSpansOfFailuresFollowTheConventions(t *testing.T) {
	to := httpCollector(t)
	var server *grpcserver.Server
	var b *bus.Bus
	echo := &echotest.Echo{OnSay: func(context.Context, *echopb.Message) (*echopb.Message, error) {
		return nil, status.Error(codes.DataLoss, "gone")
	}}
	app := kerneltest.Start(t, exportingTo(to), httpserver.Module, grpcserver.Module, membus.Module, fx.Populate(&server, &b),
		grpcserver.Service(echopb.RegisterEchoServer, echotest.Value(echo)),
		httpserver.Route("/broken", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) }))
	req, _ := http.NewRequestWithContext(t.Context(), "PURGE", app.URL("http")+"/broken", nil)
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		t.Fatal(err)
	}
	resp.Body.Close()
	_, _ = echopb.NewEchoClient(server.Conn()).Say(t.Context(), &echopb.Message{}) // it fails
	_, _ = b.Request(t.Context(), "nobody", nil)                                   // and so does this
	app.Stop()

	for name, want := range map[string]map[string]string{
		"HTTP /broken":             {"http.request.method": "_OTHER", "http.request.method_original": "PURGE", "error.type": "502"},
		"keelson.echo.v1.Echo/Say": {"rpc.system.name": "grpc", "rpc.method": "keelson.echo.v1.Echo/Say", "rpc.status_code": "DATA_LOSS", "error.type": "DATA_LOSS"},
		"request":                  {"messaging.operation.name": "request", "error.type": "*fmt.wrapError"},
	} {
		for key, value := range want {
			if got := valueOf(to.span(t, name).Attributes, key); got != value {
				t.Errorf("%s: %s is %q, want %q", name, key, got, value)
			}
		}
	}
}

func TestAHandlersLogHasTheIdsOfTheRequestThatPublished(t *testing.T) {
	core, logs := observer.New(zap.InfoLevel)
	var b *bus.Bus
	app := kerneltest.Start(t, exportingTo(httpCollector(t)), membus.Module, fx.Decorate(func() *zap.Logger { return zap.New(core) }), fx.Populate(&b),
		bus.Subscription("mailer", "orders", func(log *slog.Logger) bus.HandlerFunc {
			return func(ctx context.Context, _ bus.Message) error {
				log.With("to", "acme").InfoContext(ctx, "mailing")
				return nil
			}
		}))
	if err := b.Publish(requestid.With(t.Context(), "r-1"), "orders", nil, bus.WithHeader("traceparent", traceparent)); err != nil {
		t.Fatal(err)
	}
	app.WaitFor("it is handled", func() bool { return logs.FilterMessage("mailing").Len() == 1 })
	if fields := logs.FilterMessage("mailing").All()[0].ContextMap(); fields["request_id"] != "r-1" || fields["trace_id"] != traceID || fields["to"] != "acme" {
		t.Errorf("the line has %v", fields)
	}
}

type ownFormat struct{ propagation.Baggage }

func (ownFormat) Fields() []string { return []string{"own-format"} }

// runProgramIfAsked turns the test binary into a program that prints OpenTelemetry's globals.
func runProgramIfAsked() {
	mode := os.Getenv("TRACING_TEST_PROGRAM")
	if mode == "" {
		return
	}
	kernel.Main("shop", tracing.Module,
		fx.Decorate(func() propagation.TextMapPropagator { return ownFormat{} }),
		fx.Invoke(func() {
			if mode == "sets its own provider" {
				otel.SetTracerProvider(noop.NewTracerProvider())
			}
		}),
		kernel.Service("print", lifecycle.Worker(func(context.Context) error {
			_, err := fmt.Printf("%T %v", otel.GetTracerProvider(), otel.GetTextMapPropagator().Fields())
			return err
		}), lifecycle.EndsProgram()))
}

func TestMainSetsTheGlobalsThatTheProgramHasNot(t *testing.T) {
	for mode, want := range map[string]string{
		"plain": "*trace.TracerProvider [own-format]", "sets its own provider": "noop.TracerProvider [own-format]", "--tracing.global=false": "*global.tracerProvider []",
	} {
		cmd := exec.CommandContext(t.Context(), os.Args[0])
		if strings.HasPrefix(mode, "--") {
			cmd.Args = append(cmd.Args, mode)
		}
		cmd.Env = append(os.Environ(), "TRACING_TEST_PROGRAM="+mode, "OTEL_TRACES_EXPORTER=none", "GORACE=atexit_sleep_ms=0")
		if out, err := cmd.Output(); err != nil || string(out) != want {
			t.Errorf("%s: %s, %v; want %s", mode, out, err, want)
		}
	}
}
