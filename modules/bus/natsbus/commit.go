package natsbus

import (
	"bytes"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/modules/bus"
)

// A server that syncs before it acknowledges pays one sync for a lone message. For an atomic
// batch of any size it pays six, and makes and deletes a directory of files.
const (
	minBatch      = 16
	maxBatch      = 1000 // the server's limit
	maxBatchBytes = 4 << 20

	// A batch waits up to maxGather for the callers of the one before to come back, unless none
	// has come for quietTime.
	maxGather = 10 * time.Millisecond
	quietTime = 4 * time.Millisecond
	// maxIdle is how long batching goes on with an empty queue. Handlers that are fed by the
	// batches of another stream publish in bursts, and each would begin with lone messages.
	maxIdle = 20 * time.Millisecond
	// After this many batches in a row that were slower than lone messages, batching pauses.
	maxSlowBatches = 3
	batchingPause  = time.Second
	// After this many batches some messages go alone, so that their cost stays known.
	maxBatchesInARow = 256
)

// committer is group commit for one stream. While few publishes are under way, each
// goes alone on its caller's goroutine. Those that queue behind them go together, as an atomic
// batch (batch.go) or as a burst (burst.go). In this file, a batch is either.
type committer struct {
	stream *stream
	bursts bool
	enough chan struct{} // signals that the queue has reached want
	// sizeLimit is the size from which a message goes alone. It is zero while the stream's
	// settings rule out this kind of batch.
	sizeLimit atomic.Int64

	quotaSeenAt time.Time // it belongs to the goroutine that empties the queue

	mu          sync.Mutex // guards the rest
	alone       int        // publishes under way outside any batch
	queue       []*waiter
	flushing    bool          // a goroutine is emptying the queue
	want        int           // the length of the queue that is worth waiting for
	loneCost    time.Duration // the average time that one lone message takes
	slowBatches int
	pausedUntil time.Time
}

// waiter is a publish in the queue. Its message is a copy, since its caller may leave.
type waiter struct {
	ctx    context.Context // in a burst, it ends when the caller has left
	link   *link           // only in a burst
	msg    *nats.Msg
	result chan result
}

type result struct {
	receipt bus.Receipt // from an atomic batch
	answer  *nats.Msg   // from a burst
	err     error
	goAlone bool // the message is not stored, and its caller is to send it
	seen    bool // at-most-once subscriptions may have seen it
}

// beginDirect returns nil if a publish is to queue. Otherwise the caller sends it alone and then
// calls end, which measures what that cost.
func (c *committer) beginDirect() (end func(stored bool)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	began := time.Now()
	if c.flushing || c.alone >= minBatch && !began.Before(c.pausedUntil) {
		return nil
	}
	c.alone++
	underWay := time.Duration(c.alone)
	return func(stored bool) {
		cost := time.Since(began) / underWay
		c.mu.Lock()
		defer c.mu.Unlock()
		c.alone--
		if stored {
			c.loneCost += (cost - c.loneCost) / 8
		}
	}
}

// await queues a publish, and returns its result or the error of ctx.
func (c *committer) await(ctx context.Context, l *link, msg *nats.Msg) result {
	own := &nats.Msg{Subject: msg.Subject, Data: bytes.Clone(msg.Data), Header: nats.Header(bus.Header(msg.Header).Clone())}
	w := &waiter{ctx: ctx, link: l, msg: own, result: make(chan result, 1)}
	c.enqueue(w)
	select {
	case r := <-w.result:
		return r
	case <-ctx.Done():
		return result{err: ctx.Err()}
	}
}

func (c *committer) enqueue(w *waiter) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queue = append(c.queue, w)
	if !c.flushing {
		c.flushing, c.want = true, minBatch
		c.stream.conn.background.Go(c.flush)
	} else if len(c.queue) == c.want {
		select {
		case c.enough <- struct{}{}:
		default:
		}
	}
}

// flush sends batches for as long as they are safe and faster, and then has the publishes
// that are left go alone.
func (c *committer) flush() {
	timer := time.NewTimer(tryLimit)
	defer timer.Stop()
	for range maxBatchesInARow {
		began := c.gather(timer)
		batch := c.take()
		if batch == nil {
			break
		}
		send, maxWait := c.prepare()
		if send == nil {
			c.pause(batch)
			break
		}
		// A batch that gets no answer must not hold up those behind it for long.
		done := make(chan struct{})
		c.stream.conn.background.Go(func() {
			defer close(done)
			send(batch, began)
		})
		timer.Reset(maxWait)
		select {
		case <-done:
		case <-timer.C:
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, w := range c.queue {
		w.result <- result{goAlone: true}
	}
	c.queue, c.flushing = nil, false
}

// prepare returns how to send the next batch, or nil if none may go now, and how long to wait for it.
func (c *committer) prepare() (send func([]*waiter, time.Time), maxWait time.Duration) {
	if !c.bursts {
		if !c.batchIsSafe() {
			return nil, 0
		}
		return c.commit, tryLimit
	}
	inbox, err := c.stream.conn.confirmedBurstInbox()
	if err != nil {
		return nil, 0
	}
	return func(burst []*waiter, began time.Time) { c.sendBurst(inbox, burst, began) }, maxBurstWait
}

// pause stops batching for a while, and puts a batch that was not sent back in the queue.
func (c *committer) pause(unsent []*waiter) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queue, c.pausedUntil = append(unsent, c.queue...), time.Now().Add(batchingPause)
}

// gather waits for the queue to fill, and returns since when publishes have waited for that.
func (c *committer) gather(timer *time.Timer) (began time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	began = time.Now()
	idleUntil := began.Add(maxIdle)
	for quiet := false; !quiet && len(c.queue) < c.want && time.Since(began) < maxGather; {
		before := len(c.queue)
		c.mu.Unlock()
		timer.Reset(min(quietTime, maxGather-time.Since(began)))
		select {
		case <-c.enough:
		case <-timer.C:
			quiet = true
		}
		c.mu.Lock()
		quiet = quiet && len(c.queue) == before
		if now := time.Now(); before == 0 && now.Before(idleUntil) {
			began, quiet = now, false
		}
	}
	return began
}

// take removes the next batch from the queue, or returns nil if it would be too small to pay.
func (c *committer) take() []*waiter {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.queue) < minBatch || time.Now().Before(c.pausedUntil) {
		return nil
	}
	var batch, left []*waiter
	var size int
	ids := map[string]bool{}
	for _, w := range c.queue {
		id := conflictKey(w.msg)
		switch {
		case w.ctx.Err() != nil:
		case ids[id], len(batch) == maxBatch, size >= maxBatchBytes: // one duplicate would fail them all
			left = append(left, w)
		default:
			batch = append(batch, w)
			size += int(payloadSize(w.msg))
			if id != "" {
				ids[id] = true
			}
		}
	}
	if len(batch) < minBatch {
		return nil
	}
	c.queue = left
	return batch
}

// score pauses batching where it is slower than lone messages: on a server that does not
// sync, say, or under a run of duplicates. took includes the gathering, so batching also
// pauses when publishes come slowly enough for lone messages to keep up.
func (c *committer) score(size int, took time.Duration, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.bursts { // a burst has no fixed cost that a longer wait would spread
		c.want = min(size+len(c.queue), maxBatch)
	}
	c.slowBatches++
	if err == nil && took < time.Duration(size)*c.loneCost {
		c.slowBatches = 0
	}
	if c.slowBatches >= maxSlowBatches {
		c.slowBatches, c.pausedUntil = 0, time.Now().Add(batchingPause)
	}
}
