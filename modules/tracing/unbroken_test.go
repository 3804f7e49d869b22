package tracing_test

import (
	"context"
	"encoding/hex"
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"

	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/gateway"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
	"github.com/keelson/keelson/modules/tracing"
)

// publisher puts what it is told on the bus.
type publisher struct {
	echopb.UnimplementedEchoServer
	bus *bus.Bus
}

func (p *publisher) Say(ctx context.Context, m *echopb.Message) (*echopb.Message, error) {
	grpcserver.Logger(ctx).Info("in the method")
	return m, p.bus.Publish(ctx, "said.hello", []byte(m.Text))
}

func TestOneTraceRunsFromRESTToTheHandler(t *testing.T) {
	t.Parallel()
	to, handled := httpCollector(t), make(chan struct{}, 1)
	core, logs := observer.New(zap.InfoLevel)
	app := kerneltest.Start(t, fx.Supply(zap.New(core)),
		httpserver.Module, grpcserver.Module, gateway.Module, natsserver.Module, natsclient.Module, natsbus.Module,
		kernel.Set("http.access-log", true),
		grpcserver.Service(echopb.RegisterEchoServer, func(b *bus.Bus) *publisher { return &publisher{bus: b} }),
		gateway.Service(echopb.RegisterEchoHandlerClient, echopb.NewEchoClient),
		bus.Stream(bus.StreamConfig{Name: "SAID", Subjects: []string{"said.*"}}),
		bus.Subscription("listener", "said.*", func(log *zap.Logger) bus.HandlerFunc {
			return func(ctx context.Context, m bus.Message) error {
				if m.Attempt == 1 {
					return errors.New("not yet")
				}
				log.Info("in the handler", tracing.LogFields(ctx)...)
				handled <- struct{}{}
				return nil
			}
		}),
		exportingTo(to),
	)

	request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, app.URL("http")+"/v1/say", strings.NewReader(`{"text":"hello"}`))
	request.Header.Set("traceparent", traceparent)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	response.Body.Close()
	if response.StatusCode != http.StatusOK {
		t.Fatal(response.Status)
	}
	app.WaitFor("the handler", func() bool { return len(handled) > 0 })
	if err := app.Stop().Err(); err != nil {
		t.Fatal(err)
	}

	// From the span that the handler logged, parents must lead all the way back to the caller.
	byID := map[string]*tracepb.Span{}
	for _, s := range to.all() {
		if hex.EncodeToString(s.TraceId) == traceID {
			byID[hex.EncodeToString(s.SpanId)] = s
		}
	}
	var kinds []tracepb.Span_SpanKind
	var names []string
	for id, _ := logs.FilterMessage("in the handler").All()[0].ContextMap()["span_id"].(string); id != callerID; {
		s := byID[id]
		if s == nil {
			t.Fatalf("the trace breaks above %q; it has %v", names, byID)
		}
		kinds, names, id = append(kinds, s.Kind), append(names, s.Name), hex.EncodeToString(s.ParentSpanId)
	}
	t.Logf("from the handler back to the caller: %q", names)
	if want := []tracepb.Span_SpanKind{
		tracepb.Span_SPAN_KIND_CONSUMER, tracepb.Span_SPAN_KIND_PRODUCER,
		tracepb.Span_SPAN_KIND_SERVER, tracepb.Span_SPAN_KIND_CLIENT, tracepb.Span_SPAN_KIND_SERVER,
	}; !slices.Equal(kinds, want) {
		t.Errorf("the spans %q are %v, want %v", names, kinds, want)
	}

	var loggers []string
	for _, entry := range logs.All() {
		if fields := entry.ContextMap(); fields["trace_id"] == traceID {
			id, _ := fields["span_id"].(string)
			loggers = append(loggers, byID[id].GetName())
		}
	}
	for _, name := range []string{names[0], names[2], names[len(names)-1]} {
		if !slices.Contains(loggers, name) {
			t.Errorf("no log line has the ids of %q; lines have those of %q", name, loggers)
		}
	}
}
