package bus

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// This file finds the message that kills the process. A call of the handler is recorded on the
// broker before it begins, and the record is cleared when it returns. A message whose record
// was not cleared is a suspect: the process died while it ran, by its fault or not.
//
// Before a suspect runs again, the process first runs without it for longer than the call
// lasted. If the process dies then too, the cause lies elsewhere and the count starts over.
const (
	// A record costs a write, so calls are recorded only once this many of the message's
	// deliveries have ended in no failure of its own.
	maxUnexplained = 2
	// maxUnfinished recorded calls in a row that never return make a dead letter.
	maxUnfinished = 5

	// The wait before a suspect runs is minSuspectWait plus one and a half times Tries.Lasted.
	minSuspectWait = 250 * time.Millisecond
	maxSuspectWait = 10 * time.Minute
	// lastedStep is the least time between two records of how long a suspect has lasted.
	lastedStep = 100 * time.Millisecond
	// minSuspectTurn is how long a suspect that hangs may hold up the other suspects, at least.
	minSuspectTurn = time.Minute
	// earlyPeriod is how long a subscription records all redeliveries, from the first.
	earlyPeriod = 250 * time.Millisecond
)

var errKillsProcess = fmt.Errorf("the process died or gave up on the handler %d times in a row while it had this message, "+
	"and lived while the message was held back", maxUnfinished)

// earlyDeliveries picks the deliveries to record because they are among a subscription's first.
// An embedded server stores its count of deliveries up to 100 ms late, so a message that kills it
// sooner would come again with the same count. Either that message is recorded, or the count is
// stored and the message is nearer the front the next time.
type earlyDeliveries struct {
	firsts atomic.Int64              // how many more first deliveries are early
	until  atomic.Pointer[time.Time] // until when redeliveries are
}

func (e *earlyDeliveries) includes(d *delivery) bool {
	if d.Attempt == 1 {
		return e.firsts.Load() > 0 && e.firsts.Add(-1) >= 0
	}
	now := time.Now()
	e.until.CompareAndSwap(nil, new(now.Add(earlyPeriod)))
	return now.Before(*e.until.Load())
}

// checkForCrashes is the rest of begin, for a message that a process may have died with.
func (t *try) checkForCrashes(early bool) bool {
	ctx := t.generation.handlerCtx
	unexplained := t.delivery.Attempt - 1 - t.tries.Failed // deliveries that ended in no counted failure
	switch {
	case t.tries.Unfinished >= maxUnfinished:
		t.checkSettled(ctx, t.giveUp(ctx, errKillsProcess))
		return false
	case t.tries.Unfinished > 0, t.tries.Lasted > 0: // a process did die during a recorded call
		return t.beginSuspect()
	case early, unexplained >= maxUnexplained:
		t.record(ctx, Tries{Failed: t.tries.Failed, Unfinished: 1})
	}
	return true
}

// beginSuspect is the rest of begin for a suspect. It hands the message back, and returns
// false, if the subscription stops first.
func (t *try) beginSuspect() bool {
	g, before := t.generation, t.tries
	var wait time.Duration
	if before.Unfinished > 0 {
		wait = min(minSuspectWait+before.Lasted*3/2, maxSuspectWait)
	}
	endTurn, ok := g.bus.awaitSuspectTurn(g.ctx, wait+max(minSuspectTurn, 2*before.Lasted))
	if ok && wait > 0 && !t.holdBack(wait) {
		endTurn()
		t.record(g.handlerCtx, before)
		ok = false
	}
	if !ok {
		t.checkSettled(g.handlerCtx, t.delivery.claim.Retry(g.handlerCtx, 0))
		return false
	}
	before.Unfinished++
	stopRecording := t.recordWhileAlive(before)
	t.release = func() {
		stopRecording()
		endTurn()
	}
	return true
}

// holdBack lets the process run without the message, and reports whether the wait ran its
// course. Meanwhile the record has no unfinished calls, so that a death now clears the message.
func (t *try) holdBack(wait time.Duration) bool {
	stopRecording := t.recordWhileAlive(Tries{Failed: t.tries.Failed, Lasted: t.tries.Lasted})
	defer stopRecording()
	select {
	case <-time.After(wait):
		return true
	case <-t.generation.ctx.Done():
		return false
	}
}

// recordWhileAlive records the tries, and raises their Lasted ahead of the clock until stop is
// called. If the process dies, the record thus says how long it can have lived from now.
func (t *try) recordWhileAlive(tries Tries) (stop func()) {
	began := time.Now()
	tries.Lasted = max(tries.Lasted, lastedStep)
	t.record(t.generation.handlerCtx, tries)
	ctx, cancel := context.WithCancel(t.generation.handlerCtx)
	var recorder sync.WaitGroup
	recorder.Go(func() {
		for {
			select {
			case <-time.After(tries.Lasted - time.Since(began)):
			case <-ctx.Done():
				return
			}
			elapsed := time.Since(began)
			tries.Lasted = elapsed + max(lastedStep, elapsed/4)
			t.record(t.generation.handlerCtx, tries)
		}
	})
	return func() {
		cancel()
		recorder.Wait()
	}
}

// awaitSuspectTurn has the suspects of all subscriptions run one at a time, so that the next
// death is counted against only one. A turn ends by itself at the limit. ok is false if ctx ends first.
func (b *Bus) awaitSuspectTurn(ctx context.Context, limit time.Duration) (endTurn func(), ok bool) {
	select {
	case b.suspect <- struct{}{}:
	case <-ctx.Done():
		return nil, false
	}
	release := sync.OnceFunc(func() { <-b.suspect })
	timer := time.AfterFunc(limit, release)
	return func() {
		timer.Stop()
		release()
	}, true
}
