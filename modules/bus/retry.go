package bus

import (
	"context"
	"errors"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

// try is one delivery of a durable message, from the moment that its turn comes until the
// backend is told to acknowledge it or to deliver it again. The handler runs between begin and end.
type try struct {
	generation *generation
	delivery   *delivery
	began      time.Time
	tries      Tries  // as last read or written
	recorded   bool   // the broker has a record of the tries
	release    func() // set for a suspect; it lets the next suspect run
}

// begin readies a durable message for its handler. It returns false if it has settled the
// message instead: postponed it, handed it back or made it a dead letter.
func (t *try) begin() bool {
	g, d := t.generation, t.delivery
	// The first calls after a start are recorded, in case one kills the process; see suspect.go.
	early := g.early.includes(d)
	if d.Attempt == 1 {
		g.fairness.reset()
		if !early { // the usual case: a new message has no tries, and costs no request
			return true
		}
	}
	// failedHere says that the delivery before this one ended in this process, with a retry.
	last, failedHere := g.recent.take(d)
	if delay := g.fairness.postponement(d, g.Concurrency); delay > 0 { // new messages go first
		if failedHere {
			g.recent.put(d, last.tries, last.recorded)
		}
		t.checkSettled(g.handlerCtx, d.claim.Retry(g.handlerCtx, delay))
		return false
	}
	if g.retry.Limit < 0 { // it is retried for ever, so there is nothing to count
		return true
	}
	if failedHere && !last.recorded { // the broker knows nothing that this process does not
		t.tries = last.tries
		return true
	}

	var err error
	t.tries, err = d.claim.Tries(g.handlerCtx)
	t.recorded = t.tries != Tries{}
	t.tries.Failed = max(t.tries.Failed, last.tries.Failed) // a write may have failed
	if err != nil {
		g.report(g.handlerCtx, d, "the message's earlier tries are not counted", err)
		return true
	}
	// If its last call returned here, it has killed no process.
	return failedHere || t.checkForCrashes(early)
}

// end settles the message by what its handler returned.
func (t *try) end(ctx context.Context, err error) {
	g := t.generation
	if t.release != nil {
		t.release()
	}
	switch {
	case lifecycle.Ended(g.ctx): // the handler was abandoned, and the message is someone else's by now
	case err == nil:
		t.checkSettled(ctx, t.delivery.claim.Ack(ctx))
		g.count(handled, 1)
	default:
		t.checkSettled(ctx, t.fail(ctx, err))
		g.count(failed, 1)
		if t.delivery.Attempt > 1 {
			g.fairness.charge(time.Since(t.began))
		}
	}
}

// fail has the message retried, or makes it a dead letter. It returns what went wrong in that.
func (t *try) fail(ctx context.Context, cause error) error {
	g, d := t.generation, t.delivery
	if IsPermanent(cause) {
		return t.giveUp(ctx, cause)
	}
	// The wait doubles with each failure that is counted. An excused one adds nothing to that
	// count, so then the wait doubles with the deliveries, or an outage would be retried at full speed.
	tries, step := Tries{Failed: t.tries.Failed}, d.Attempt
	if g.retry.Limit > 0 && t.spendsAttempt(ctx, cause) {
		tries.Failed++
		step = tries.Failed
		if tries.Failed >= g.retry.Limit {
			return t.giveUp(ctx, cause)
		}
	}
	g.report(ctx, d, "handler failed; the message will be retried", cause)
	delay := g.retry.Delay(step)
	if asked, ok := errors.AsType[retryAfterError](cause); ok {
		delay = asked.delay
	}
	return t.retry(ctx, tries, delay)
}

// spendsAttempt reports whether a failure is the message's own, and not that of a stop or an outage.
func (t *try) spendsAttempt(ctx context.Context, cause error) bool {
	if _, panicked := errors.AsType[*lifecycle.PanicError](cause); panicked {
		return true
	}
	if ctx.Err() != nil {
		return false
	}
	// A Consume outside any service may depend on whatever the other subscriptions may.
	if lifecycle.ProgramStopping(ctx) == nil {
		ctx = t.generation.bus.parent.Load().ctx
	}
	return !lifecycle.Excused(ctx, cause, t.began)
}

// retry records the tries, and has the message delivered again after the delay.
func (t *try) retry(ctx context.Context, tries Tries, delay time.Duration) error {
	if tries != t.tries {
		t.record(ctx, tries)
	}
	if t.generation.retry.Limit > 0 {
		t.generation.recent.put(t.delivery, tries, t.recorded)
	}
	return t.delivery.claim.Retry(ctx, delay)
}

const (
	problemDeadLetter = "dead letter"
	// deadLetterProblemLasts is added to the wait for the next try. Unless that try fails in this
	// process too, another process has dealt with the message.
	deadLetterProblemLasts = time.Minute
)

// giveUp stores the dead letter, and only then acknowledges the message. If the letter cannot
// be stored, the message stays in its stream and is tried again.
func (t *try) giveUp(ctx context.Context, cause error) error {
	g, d := t.generation, t.delivery
	g.report(ctx, d, "the message becomes a dead letter", cause)
	if err := d.claim.StoreDeadLetter(ctx, errorText(cause)); err != nil {
		delay := g.retry.Delay(d.Attempt)
		if ctx.Err() == nil {
			text := "a message is kept and retried, because it cannot become a dead letter: " + errorText(err)
			g.bus.warnings.problems.set(reasonKey{g.Name, problemDeadLetter}, text, delay+deadLetterProblemLasts)
		}
		if errors.Is(cause, errKillsProcess) { // its record must stay, or the handler would get it again
			return errors.Join(err, d.claim.Retry(ctx, delay))
		}
		return errors.Join(err, t.retry(ctx, Tries{Failed: t.tries.Failed}, delay))
	}
	g.bus.setProblem(g.Name, problemDeadLetter, "")
	g.bus.countLetter(g.Name, 1)
	defer g.count(deadLettered, 1)
	return d.claim.Ack(ctx)
}

// lateRecordLimit is how long a record may take once the handlers' context has ended.
const lateRecordLimit = time.Second

// record stores the tries on the broker, for whichever process gets the message next.
func (t *try) record(ctx context.Context, tries Tries) {
	if ctx.Err() != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), lateRecordLimit)
		defer cancel()
	}
	t.tries = tries
	if err := t.delivery.claim.Record(ctx, tries); err != nil {
		t.generation.report(ctx, t.delivery, "this try of the message is not recorded", err)
		return
	}
	t.recorded = true
}

// checkSettled reports a failure to tell the backend what is to become of the message.
func (t *try) checkSettled(ctx context.Context, err error) {
	if err != nil {
		t.generation.report(ctx, t.delivery, "the message will be delivered again", err)
	}
}
