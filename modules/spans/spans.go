// Package spans is what the servers and the bus need of a tracer, so that they can
// be traced without linking OpenTelemetry. Package tracing provides the [Tracer];
// the others take it as an optional dependency and skip all of this when it is nil.
package spans

import (
	"context"

	"go.uber.org/zap"
)

// Kind is a span's part in an exchange.
type Kind uint8

// The kinds.
const (
	Server Kind = iota
	Client
	Producer
	Consumer
)

// Carrier is the headers in which a trace crosses from one process to the next.
// Keys are passed in lower case.
type Carrier interface {
	Get(key string) string
	Set(key, value string)
	Keys() []string
}

// Tracer starts spans and carries traces.
type Tracer interface {
	// Extract returns ctx with the trace that the carrier holds, if it holds one.
	Extract(ctx context.Context, from Carrier) context.Context
	// Inject writes the trace of ctx to the carrier.
	Inject(ctx context.Context, into Carrier)
	// Start begins a child of the span of ctx.
	Start(ctx context.Context, name string, kind Kind) (context.Context, Span)
	// LogFields returns trace_id and span_id, or nothing if ctx has no trace.
	LogFields(ctx context.Context) []zap.Field
}

// ErrorType is the attribute that names the kind of a span's failure, such as a status code.
// Unless it is set, [Span.End] gives it the error's Go type.
const ErrorType = "error.type"

// Span is one traced operation. Attribute keys follow OpenTelemetry's semantic
// conventions.
type Span interface {
	SetName(name string)
	SetString(key, value string)
	SetInt(key string, value int)
	// End finishes the span, as failed if err is not nil.
	End(err error)
}
