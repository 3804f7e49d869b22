package bus

import (
	"context"
	"errors"
	"runtime/debug"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/spans"
)

// deliver runs h for one message, and settles the message however h ends.
func (r *run) deliver(d *delivery, h Handler) {
	if !r.admit(d) {
		return
	}
	ctx := r.work
	var span spans.Span
	if r.bus.tracer != nil {
		ctx, span = r.traceHandle(ctx, &d.Message)
	}
	var err error
	returned := false
	defer func() {
		if !returned {
			err = &lifecycle.PanicError{Value: recover(), Stack: string(debug.Stack())}
		}
		if span != nil {
			span.End(err)
		}
		r.settle(ctx, d, err)
	}()
	err = h.Handle(ctx, d.Message)
	returned = true
}

func (r *run) settle(ctx context.Context, d *delivery, err error) {
	if replay, is := d.claim.(*replay); is {
		defer func() { replay.result <- err }()
	}
	if d.claim != nil && lifecycle.Ended(r.ctx) {
		err = lifecycle.ErrGenerationEnded
		return // the message is someone else's by now
	}
	var settling error
	switch {
	case err != nil:
		settling = r.reject(ctx, d, err)
	case d.claim != nil:
		settling = d.claim.Ack(ctx)
		fallthrough
	default:
		r.count(handled, 1)
	}
	if settling != nil {
		r.report(ctx, d, "the message will be delivered again", settling)
	}
}

// reject deals with a handler's failure, and returns what went wrong in doing so.
func (r *run) reject(ctx context.Context, d *delivery, err error) error {
	defer r.count(failed, 1)
	if _, isReplay := d.claim.(*replay); d.claim == nil || isReplay {
		r.report(ctx, d, "handler failed", err)
		return nil
	}
	// An outage or a stop is not the message's fault.
	excused := unavailable(err) || ctx.Err() != nil
	exhausted := r.retry.Limit > 0 && d.Attempt >= r.retry.Limit
	delay := r.retry.Delay(d.Attempt)
	if !IsPermanent(err) && (excused || !exhausted) {
		r.report(ctx, d, "handler failed; the message will be retried", err)
		return d.claim.Retry(ctx, delay)
	}
	r.report(ctx, d, "handler failed; the message becomes a dead letter", err)
	if err := d.claim.Bury(ctx, errorText(err)); err != nil {
		return errors.Join(err, d.claim.Retry(ctx, delay))
	}
	defer r.count(deadLettered, 1)
	return d.claim.Ack(ctx)
}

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
