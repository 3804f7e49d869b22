package bus

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/keelson/keelson/modules/spans"
)

// traceSend starts a span, and returns a copy of the header that carries it. A span
// is not named for its subject, of which there may be any number.
func (b *Bus) traceSend(ctx context.Context, operation string, m Message) (context.Context, spans.Span, Header) {
	kind := spans.Producer
	if operation == "request" {
		kind = spans.Client
	}
	if b.tracer.LogFields(ctx) == nil { // a message that was kept for a while, as in an outbox, brings its own trace
		ctx = b.tracer.Extract(ctx, carrier(m.Header))
	}
	ctx, span := b.tracer.Start(ctx, operation, kind)
	describe(span, operation, "send", &m)
	header := make(Header, len(m.Header)+1)
	maps.Copy(header, m.Header)
	b.tracer.Inject(ctx, carrier(header))
	return ctx, span, header
}

func (s *subscription) traceHandle(ctx context.Context, m *Message) (context.Context, spans.Span) {
	ctx, span := s.bus.tracer.Start(s.bus.tracer.Extract(ctx, carrier(m.Header)), "process "+s.setOrName(), spans.Consumer)
	describe(span, "process", "process", m)
	span.SetString("messaging.destination.subscription.name", s.Name)
	return ctx, span
}

func describe(span spans.Span, operation, operationType string, m *Message) {
	span.SetString("messaging.system", "keelson")
	span.SetString("messaging.operation.name", operation)
	span.SetString("messaging.operation.type", operationType)
	span.SetString("messaging.destination.name", m.Subject)
	span.SetInt("messaging.message.body.size", len(m.Data))
	if m.ID != "" {
		span.SetString("messaging.message.id", m.ID)
	}
}

// carrier ignores the case of keys, since other clients may write Traceparent.
type carrier Header

func (c carrier) Get(key string) string {
	for own := range c {
		if strings.EqualFold(own, key) {
			return Header(c).Get(own)
		}
	}
	return ""
}

func (c carrier) Set(key, value string) {
	maps.DeleteFunc(c, func(own string, _ []string) bool { return strings.EqualFold(own, key) })
	c[key] = []string{value}
}

func (c carrier) Keys() []string { return slices.Collect(maps.Keys(c)) }
