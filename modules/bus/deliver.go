package bus

import (
	"context"
	"errors"
	"runtime/debug"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/spans"
)

// deliver runs h for one message, and settles the message however h ends.
func (r *run) deliver(d *delivery, h Handler) {
	if !r.admit(d) {
		return
	}
	var past history
	if _, isReplay := d.claim.(*replay); d.claim != nil && !isReplay {
		var proceed bool
		if past, proceed = r.recall(d); !proceed {
			return
		}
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
		if past.endTurn != nil {
			past.endTurn()
		}
		if span != nil {
			span.End(err)
		}
		r.settle(ctx, d, past, err)
	}()
	if err = h.Handle(ctx, d.Message); err != nil {
		_ = err.Error() // a nil pointer in an error panics here, where that is contained
	}
	returned = true
}

func (r *run) settle(ctx context.Context, d *delivery, past history, err error) {
	replay, isReplay := d.claim.(*replay)
	switch {
	case d.claim != nil && lifecycle.Ended(r.ctx): // the message is someone else's by now
		err = lifecycle.ErrGenerationEnded
	case err == nil:
		if d.claim != nil && !isReplay {
			r.settled(ctx, d, d.claim.Ack(ctx))
		}
		r.count(handled, 1)
	case d.claim == nil, isReplay:
		r.report(ctx, d, "handler failed", err)
		r.count(failed, 1)
	default:
		r.settled(ctx, d, r.reject(ctx, d, past, err))
		r.count(failed, 1)
	}
	if isReplay {
		replay.result <- err
	}
}

// settled reports what went wrong in telling the backend of a message's fate.
func (r *run) settled(ctx context.Context, d *delivery, err error) {
	if err != nil {
		r.report(ctx, d, "the message will be delivered again", err)
	}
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
