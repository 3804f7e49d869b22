package bus

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/requestid"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/spans"
	"github.com/keelson/keelson/probes"
)

// deliver runs h for one message on w's goroutine, and settles the message however h ends.
func (g *generation) deliver(ctx context.Context, d *delivery, h Handler, w *worker) {
	if !g.admit(d) {
		return
	}
	durable := d.claim != nil
	if durable {
		w.try = try{generation: g, delivery: d, began: time.Now()}
		if !w.try.begin() {
			return
		}
	}
	if d.replay != nil {
		ctx = context.WithValue(ctx, replayKey{}, true)
	}
	ctx = requestContext(ctx, d.Header)
	var span spans.Span
	if g.bus.tracer != nil && !g.builtIn {
		ctx, span = g.traceHandle(ctx, &d.Message)
	}
	g.stuck.begin(w)
	probes.Guard(func() error { return g.handle(ctx, h, d.Message) }, func(err error) {
		g.stuck.end(w)
		if span != nil {
			span.End(err)
		}
		if durable {
			w.try.end(ctx, err)
		} else {
			g.endWithoutRetry(ctx, d, err)
		}
	})
}

// handle calls h within the subscription's time limit, if it has one.
func (g *generation) handle(ctx context.Context, h Handler, m Message) error {
	if g.handlerTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, g.handlerTimeout)
		defer cancel()
	}
	return h.Handle(ctx, m)
}

// endWithoutRetry does for an at-most-once message or a replayed dead letter what try.end does
// for a durable message. It counts the result, and tells a caller of Replay.
func (g *generation) endWithoutRetry(ctx context.Context, d *delivery, err error) {
	switch {
	case d.replay != nil && lifecycle.Ended(g.ctx): // the handler was abandoned
		err = lifecycle.ErrGenerationEnded
	case err == nil:
		g.count(handled, 1)
	default:
		g.report(ctx, d, "handler failed", err)
		g.count(failed, 1)
	}
	if d.replay != nil {
		d.replay.result <- err
	}
}

// report records err as the subscription's last error, and logs it.
func (g *generation) report(ctx context.Context, d *delivery, what string, err error) {
	g.noteError(errorText(err))
	log := g.logger()
	if log == nil {
		return
	}
	fields := []zap.Field{zap.String("subject", d.Subject), zap.Int("attempt", d.Attempt), zap.Error(err)}
	if d.ID != "" {
		fields = append(fields, zap.String("id", d.ID))
	}
	if id := requestid.From(ctx); id != "" {
		fields = append(fields, zap.String("request_id", id))
	}
	if g.bus.tracer != nil {
		fields = append(fields, g.bus.tracer.LogFields(ctx)...)
	}
	if panicked, is := errors.AsType[*lifecycle.PanicError](err); is {
		log.Error(what, append(fields, zap.String("stack", panicked.Stack))...)
		return
	}
	log.Warn(what, fields...)
}
