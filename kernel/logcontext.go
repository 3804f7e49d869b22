package kernel

import (
	"context"
	"log/slog"
	"slices"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/requestid"
)

// Slog provides a *slog.Logger that writes to the program's *zap.Logger, and adds the request id
// of a line's context. [Logging] includes it.
var Slog = fx.Provide(newSlogLogger)

// LogFromContext adds what attrs finds in a context to each line that the kernel's
// *slog.Logger writes with that context, as by InfoContext. The request id is always added.
func LogFromContext(attrs func(context.Context) []slog.Attr) fx.Option {
	return fx.Provide(fx.Annotated{Group: "kernel.logcontext", Target: func() contextAttrs { return attrs }})
}

type contextAttrs func(context.Context) []slog.Attr

type slogParams struct {
	fx.In
	Log     *zap.Logger
	Sources []contextAttrs `group:"kernel.logcontext"`
}

func newSlogLogger(p slogParams) *slog.Logger {
	return slog.New(contextHandler{slogHandler(p.Log), slices.Insert(p.Sources, 0, requestIDAttr)})
}

func requestIDAttr(ctx context.Context) []slog.Attr {
	if id := requestid.From(ctx); id != "" {
		return []slog.Attr{slog.String("request_id", id)}
	}
	return nil
}

type contextHandler struct {
	slog.Handler
	sources []contextAttrs
}

func (h contextHandler) Handle(ctx context.Context, record slog.Record) error {
	record = record.Clone()
	for _, attrs := range h.sources {
		record.AddAttrs(attrs(ctx)...)
	}
	return h.Handler.Handle(ctx, record)
}

func (h contextHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return contextHandler{h.Handler.WithAttrs(attrs), h.sources}
}

func (h contextHandler) WithGroup(name string) slog.Handler {
	return contextHandler{h.Handler.WithGroup(name), h.sources}
}
