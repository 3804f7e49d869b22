package tracing

import (
	"context"
	"sync"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

// backlog is a span processor that passes spans to the generation that is running. While there is
// none, as in a constructor or during a restart, it keeps as many as a queue holds by default.
type backlog struct {
	kept chan sdktrace.ReadOnlySpan // if it is nil, spans are dropped

	mu   sync.RWMutex // guards next
	next sdktrace.SpanProcessor
}

// passTo gives next the spans that were kept, and those that follow. With nil they are kept again.
func (b *backlog) passTo(next sdktrace.SpanProcessor) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.next = next
	for next != nil && len(b.kept) > 0 {
		next.OnEnd(<-b.kept)
	}
}

func (b *backlog) OnEnd(s sdktrace.ReadOnlySpan) {
	b.mu.RLock()
	defer b.mu.RUnlock()
	if b.next != nil {
		b.next.OnEnd(s)
		return
	}
	select {
	case b.kept <- s:
	default:
	}
}

func (b *backlog) ForceFlush(ctx context.Context) error {
	b.mu.RLock()
	next := b.next
	b.mu.RUnlock()
	if next == nil {
		return nil
	}
	return next.ForceFlush(ctx)
}

func (*backlog) OnStart(context.Context, sdktrace.ReadWriteSpan) {}
func (*backlog) Shutdown(context.Context) error                  { return nil }
