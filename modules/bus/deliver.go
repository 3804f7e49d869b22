package bus

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/spans"
	"github.com/keelson/keelson/probes"
)

// deliver runs h for one message on w's goroutine, and settles the message however h ends.
func (r *run) deliver(d *delivery, h Handler, w *worker) {
	if !r.admit(d) {
		return
	}
	durable := d.claim != nil
	if durable {
		w.try = try{run: r, delivery: d, began: time.Now()}
		if !w.try.begin() {
			return
		}
	}
	ctx := r.work
	var span spans.Span
	if r.bus.tracer != nil {
		ctx, span = r.traceHandle(ctx, &d.Message)
	}
	r.stuck.begin(w)
	probes.Guard(func() error { return r.handle(ctx, h, d.Message) }, func(err error) {
		w.end()
		if span != nil {
			span.End(err)
		}
		if durable {
			w.try.end(ctx, err)
		} else {
			r.finish(ctx, d, err)
		}
	})
}

// handle calls h within the subscription's time limit, if it has one.
func (r *run) handle(ctx context.Context, h Handler, m Message) error {
	if r.handlerTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, r.handlerTimeout)
		defer cancel()
	}
	return h.Handle(ctx, m)
}

// finish counts the result of a message that is never retried, and tells a caller of Replay.
func (r *run) finish(ctx context.Context, d *delivery, err error) {
	switch {
	case d.replay != nil && lifecycle.Ended(r.ctx): // the handler was abandoned
		err = lifecycle.ErrGenerationEnded
	case err == nil:
		r.count(handled, 1)
	default:
		r.report(ctx, d, "handler failed", err)
		r.count(failed, 1)
	}
	if d.replay != nil {
		d.replay.result <- err
	}
}

// report records err as the subscription's last error, and logs it.
func (r *run) report(ctx context.Context, d *delivery, what string, err error) {
	r.noteError(errorText(err))
	log := r.logger()
	if log == nil {
		return
	}
	fields := []zap.Field{zap.String("subject", d.Subject), zap.Int("attempt", d.Attempt), zap.Error(err)}
	if d.ID != "" {
		fields = append(fields, zap.String("id", d.ID))
	}
	if r.bus.tracer != nil {
		fields = append(fields, r.bus.tracer.LogFields(ctx)...)
	}
	if panicked, is := errors.AsType[*lifecycle.PanicError](err); is {
		log.Error(what, append(fields, zap.String("stack", panicked.Stack))...)
		return
	}
	log.Warn(what, fields...)
}
