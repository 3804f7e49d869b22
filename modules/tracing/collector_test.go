package tracing_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	collectorpb "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// TestMain keeps the tests from any collector that their environment names.
func TestMain(m *testing.M) {
	runProgramIfAsked()
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "OTEL_") {
			os.Unsetenv(name)
		}
	}
	m.Run()
}

// collector is an OTLP receiver on loopback.
type collector struct {
	collectorpb.UnimplementedTraceServiceServer
	url      string
	refusing atomic.Bool

	mu       sync.Mutex // guards the rest
	spans    []*tracepb.Span
	resource []*commonpb.KeyValue
}

func (c *collector) Export(_ context.Context, r *collectorpb.ExportTraceServiceRequest) (*collectorpb.ExportTraceServiceResponse, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, batch := range r.ResourceSpans {
		c.resource = batch.Resource.Attributes
		for _, scope := range batch.ScopeSpans {
			c.spans = append(c.spans, scope.Spans...)
		}
	}
	return &collectorpb.ExportTraceServiceResponse{}, nil
}

func httpCollector(t *testing.T) *collector {
	c := &collector{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var request collectorpb.ExportTraceServiceRequest
		body, _ := io.ReadAll(r.Body)
		if r.URL.Path != "/v1/traces" || proto.Unmarshal(body, &request) != nil || c.refusing.Load() {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		_, _ = c.Export(r.Context(), &request)
	}))
	t.Cleanup(server.Close)
	c.url = server.URL
	return c
}

func listen(t *testing.T) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	return l
}

func grpcCollector(t *testing.T) *collector {
	l, server := listen(t), grpc.NewServer()
	c := &collector{url: "http://" + l.Addr().String()}
	collectorpb.RegisterTraceServiceServer(server, c)
	go func() { _ = server.Serve(l) }()
	t.Cleanup(server.Stop)
	return c
}

func (c *collector) all() []*tracepb.Span {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.spans)
}

func (c *collector) span(t *testing.T, name string) *tracepb.Span {
	t.Helper()
	var names []string
	for _, s := range c.all() {
		names = append(names, s.Name)
		if s.Name == name {
			return s
		}
	}
	t.Fatalf("no span %q among %q", name, names)
	return nil
}

func valueOf(attributes []*commonpb.KeyValue, key string) string {
	for _, a := range attributes {
		if a.Key == key {
			return a.Value.GetStringValue()
		}
	}
	return ""
}
