package tracing

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"sync/atomic"

	"go.opentelemetry.io/otel/exporters/otlp/otlptrace"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

// exportQueue is one generation's queue and exporter.
type exportQueue struct {
	sdktrace.SpanProcessor
	exporter *exporter
	ended    atomic.Int64
}

// openQueue does not wait for the collector. Every export ends when exportCtx does.
func (t *Tracing) openQueue(exportCtx context.Context, protocol, endpoint string) (*exportQueue, error) {
	client, err := newClient(protocol, endpoint)
	if err != nil {
		return nil, err
	}
	otlp, err := otlptrace.New(exportCtx, client)
	if err != nil {
		return nil, fmt.Errorf("OTLP exporter: %w", err)
	}
	e := &exporter{otlp: otlp, exportCtx: exportCtx, report: t.exported}
	return &exportQueue{SpanProcessor: sdktrace.NewBatchSpanProcessor(e), exporter: e}, nil
}

// newClient returns a client that reads the OTEL_EXPORTER_OTLP_* variables itself.
func newClient(protocol, endpoint string) (otlptrace.Client, error) {
	if protocol == protocolGRPC {
		if endpoint == "" {
			return otlptracegrpc.NewClient(), nil
		}
		return otlptracegrpc.NewClient(otlptracegrpc.WithEndpointURL(endpoint)), nil
	}
	// Naming the usual proxy gets the client a transport that no other shares.
	opts := []otlptracehttp.Option{otlptracehttp.WithProxy(http.ProxyFromEnvironment)}
	if endpoint == "" {
		return otlptracehttp.NewClient(opts...), nil
	}
	endpoint, err := url.JoinPath(endpoint, "v1/traces")
	return otlptracehttp.NewClient(append(opts, otlptracehttp.WithEndpointURL(endpoint))...), err
}

func (p *exportQueue) OnEnd(s sdktrace.ReadOnlySpan) {
	if s.SpanContext().IsSampled() {
		p.ended.Add(1)
	}
	p.SpanProcessor.OnEnd(s)
}

// lost counts the spans that a full queue or a failed export has dropped, once the
// exportQueue has been shut down.
func (p *exportQueue) lost() int64 { return p.ended.Load() - p.exporter.sent.Load() }

// exporter keeps failures from OpenTelemetry's global handler, and ends an export that
// the SDK would wait for without limit.
type exporter struct {
	otlp      *otlptrace.Exporter
	exportCtx context.Context
	report    func(error)
	sent      atomic.Int64
	conn      atomic.Pointer[net.Conn] // the latest; exports go one at a time
}

func (e *exporter) ExportSpans(ctx context.Context, batch []sdktrace.ReadOnlySpan) error {
	if e.exportCtx.Err() != nil {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(e.exportCtx, cancel)()
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) { e.conn.Store(&got.Conn) }})

	err := e.otlp.ExportSpans(ctx, batch)
	if err == nil {
		e.sent.Add(int64(len(batch)))
	}
	e.report(err)
	return nil
}

// Shutdown also closes the connection that the HTTP client would leave idle.
func (e *exporter) Shutdown(context.Context) error {
	_ = e.otlp.Shutdown(e.exportCtx) // it fails only for the end of exportCtx, and closes all the same
	if conn := e.conn.Load(); conn != nil {
		_ = (*conn).Close() // the collector may have closed it first
	}
	return nil
}
