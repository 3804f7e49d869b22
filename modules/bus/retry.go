package bus

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

const (
	// Once this many of a message's deliveries have ended in no failure of its own, each
	// call of its handler is recorded before it begins.
	unexplainedDeliveries = 2
	// mostUnfinished recorded calls that never return make a dead letter.
	mostUnfinished = 5
	watchFor       = 250 * time.Millisecond
	// longestTurn keeps a suspect that hangs from holding up the others for ever.
	longestTurn = time.Minute
	// lastWord is how long a record may take once the handlers' context has ended.
	lastWord = time.Second
)

var errDeadly = fmt.Errorf("the process died or gave up on the handler %d times in a row while it had this message", mostUnfinished)

// history is what is known of a durable message as its handler begins.
type history struct {
	Tries
	endTurn func() // set if it holds Bus.suspect
}

// watch picks the deliveries to record because they are among a run's first. An embedded
// server stores its count of deliveries up to 100 ms late, so a message that kills it
// sooner would come again with the same count. Either that message is recorded, or the
// count is stored and it is nearer the front the next time.
type watch struct {
	fresh atomic.Int64              // how many more first deliveries
	until atomic.Pointer[time.Time] // for redeliveries, from the first
}

func (w *watch) picks(d *delivery) bool {
	if d.Attempt == 1 {
		return w.fresh.Load() > 0 && w.fresh.Add(-1) >= 0
	}
	now := time.Now()
	w.until.CompareAndSwap(nil, new(now.Add(watchFor)))
	return now.Before(*w.until.Load())
}

// recall readies a durable message for its handler, or else settles it.
func (r *run) recall(d *delivery) (past history, proceed bool) {
	watched := r.watch.picks(d)
	if r.retry.Limit < 0 || d.Attempt == 1 && !watched {
		return past, true
	}
	ctx := r.work
	var err error
	if past.Tries, err = d.claim.Tries(ctx); err != nil {
		r.report(ctx, d, "the message's earlier tries are not counted", err)
		return past, true
	}
	switch {
	case past.Unfinished >= mostUnfinished:
		r.settled(ctx, d, r.bury(ctx, d, errDeadly))
		return past, false
	case past.Unfinished > 0:
		// All that were running at a crash are suspects. They take turns, so that the next
		// crash is laid to only one of them.
		select {
		case r.bus.suspect <- struct{}{}:
			past.endTurn = r.bus.suspectTurn()
		case <-r.ctx.Done():
			r.settled(ctx, d, d.claim.Retry(ctx, 0))
			return past, false
		}
	case !watched && d.Attempt-1-past.Failed < unexplainedDeliveries:
		return past, true
	}
	past.Unfinished++
	r.record(ctx, d, past.Tries)
	return past, true
}

func (b *Bus) suspectTurn() (end func()) {
	release := func() { <-b.suspect }
	limit := time.AfterFunc(longestTurn, release)
	return func() {
		if limit.Stop() {
			release()
		}
	}
}

// reject deals with a handler's failure, and returns what went wrong in doing so.
func (r *run) reject(ctx context.Context, d *delivery, past history, err error) error {
	tries, waits := Tries{Failed: past.Failed}, d.Attempt
	// An outage or a stop is not the message's fault.
	counts := r.retry.Limit > 0 && !unavailable(err) && ctx.Err() == nil
	if counts {
		tries.Failed++
		waits = tries.Failed
	}
	if IsPermanent(err) || counts && tries.Failed >= r.retry.Limit {
		return r.bury(ctx, d, err)
	}
	r.report(ctx, d, "handler failed; the message will be retried", err)
	if tries != past.Tries {
		r.record(ctx, d, tries)
	}
	return d.claim.Retry(ctx, r.retry.Delay(waits))
}

// bury stores the dead letter before it lets go of the message.
func (r *run) bury(ctx context.Context, d *delivery, cause error) error {
	r.report(ctx, d, "the message becomes a dead letter", cause)
	if err := d.claim.Bury(ctx, errorText(cause)); err != nil {
		return errors.Join(err, d.claim.Retry(ctx, r.retry.Delay(d.Attempt)))
	}
	defer r.count(deadLettered, 1)
	return d.claim.Ack(ctx)
}

func (r *run) record(ctx context.Context, d *delivery, tries Tries) {
	if ctx.Err() != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), lastWord)
		defer cancel()
	}
	if err := d.claim.Record(ctx, tries); err != nil {
		r.report(ctx, d, "this try of the message is not counted", err)
	}
}
