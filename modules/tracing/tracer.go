package tracing

import (
	"context"
	"fmt"
	"log/slog"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"go.uber.org/zap"

	"github.com/keelson/keelson/modules/spans"
)

// LogFields returns trace_id and span_id for a log line, or nothing if ctx has no trace.
func LogFields(ctx context.Context) []zap.Field {
	current := trace.SpanContextFromContext(ctx)
	if !current.IsValid() {
		return nil
	}
	return []zap.Field{zap.String("trace_id", current.TraceID().String()), zap.String("span_id", current.SpanID().String())}
}

func logAttrs(ctx context.Context) (attrs []slog.Attr) {
	for _, field := range LogFields(ctx) {
		attrs = append(attrs, slog.String(field.Key, field.String))
	}
	return attrs
}

// tracer is OpenTelemetry as the other modules see it.
type tracer struct {
	otel       trace.Tracer
	propagator propagation.TextMapPropagator
}

func (t tracer) Extract(ctx context.Context, from spans.Carrier) context.Context {
	return t.propagator.Extract(ctx, from)
}

func (t tracer) Inject(ctx context.Context, into spans.Carrier) { t.propagator.Inject(ctx, into) }

func (tracer) LogFields(ctx context.Context) []zap.Field { return LogFields(ctx) }

var kinds = [...]trace.SpanKind{
	spans.Server: trace.SpanKindServer, spans.Client: trace.SpanKindClient,
	spans.Producer: trace.SpanKindProducer, spans.Consumer: trace.SpanKindConsumer,
}

func (t tracer) Start(ctx context.Context, name string, kind spans.Kind) (context.Context, spans.Span) {
	ctx, s := t.otel.Start(ctx, text(name), trace.WithSpanKind(kinds[kind]))
	if !s.IsRecording() {
		return ctx, unsampled{}
	}
	return ctx, &span{otel: s}
}

type span struct {
	otel         trace.Span
	hasErrorType bool
}

func (s *span) SetName(name string)          { s.otel.SetName(text(name)) }
func (s *span) SetInt(key string, value int) { s.otel.SetAttributes(attribute.Int(key, value)) }

func (s *span) SetString(key, value string) {
	s.hasErrorType = s.hasErrorType || key == spans.ErrorType
	s.otel.SetAttributes(attribute.String(key, text(value)))
}

func (s *span) End(err error) {
	if err != nil && !s.hasErrorType {
		s.SetString(spans.ErrorType, fmt.Sprintf("%T", err))
	}
	finish(s.otel, err)
}

// unsampled is a span that will not be exported, so it does not build its attributes.
type unsampled struct{}

func (unsampled) SetName(string)           {}
func (unsampled) SetString(string, string) {}
func (unsampled) SetInt(string, int)       {}
func (unsampled) End(error)                {}

func finish(s trace.Span, err error, opts ...trace.SpanEndOption) {
	fail(s, err)
	s.End(opts...)
}

func fail(s trace.Span, err error) {
	if err != nil {
		s.SetStatus(codes.Error, text(err.Error()))
	}
}

// maxText bounds what one request can make the queue hold.
const maxText = 4096

// text makes s fit to export. One string that is not UTF-8, such as a client can put in
// a path, would cost its whole batch.
func text(s string) string {
	if len(s) > maxText {
		s = s[:maxText] + "…"
	}
	return strings.ToValidUTF8(s, "\uFFFD")
}
