package natsbus

import (
	"bytes"
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/modules/bus"
)

// A server that syncs before it acknowledges pays one sync for a lone message, and
// about a dozen for an atomic batch of any size.
const (
	smallestBatch  = 16
	largestBatch   = 1000 // the server's limit
	mostBatchBytes = 4 << 20
	largestBatched = 64 << 10 // the server writes a batched message twice

	// linger is how long a batch waits for the callers of the one before.
	linger = time.Millisecond
	// After losing to lone messages this many times running, batches take a rest.
	mostLosses = 3
	rest       = time.Second
	// After this many batches, some messages go alone, to keep their cost known.
	batchesPerTurn = 256
)

// committer is group commit for one stream. While few publishes are under way, each
// goes alone on its caller's goroutine. Those that queue behind them go as a batch.
type committer struct {
	stream *stream
	enough chan struct{} // the queue has reached want

	mu        sync.Mutex // guards the rest
	alone     int        // publishes under way outside any batch
	queue     []*waiter
	flushing  bool // a goroutine is emptying the queue
	want      int
	loneCost  time.Duration // of one message, on average
	losses    int
	restUntil time.Time
}

// waiter is a publish in the queue. Its message is a copy, since its caller may leave.
type waiter struct {
	ctx    context.Context
	msg    *nats.Msg
	result chan result
}

type result struct {
	receipt bus.Receipt
	err     error
	alone   *nats.Msg // if set, what the caller is to send by itself
}

func (c *committer) append(ctx context.Context, msg *nats.Msg) (bus.Receipt, error) {
	c.mu.Lock()
	direct := !c.flushing && (c.alone < smallestBatch || time.Now().Before(c.restUntil))
	if direct {
		c.alone++
	}
	ahead := c.alone
	c.mu.Unlock()
	if direct {
		return c.appendDirect(ctx, msg, ahead)
	}

	w := &waiter{ctx, &nats.Msg{Subject: msg.Subject, Data: bytes.Clone(msg.Data), Header: nats.Header(bus.Header(msg.Header).Clone())}, make(chan result, 1)}
	c.enqueue(w)
	select {
	case r := <-w.result:
		if r.alone != nil {
			return c.stream.appendAlone(ctx, r.alone)
		}
		return r.receipt, r.err
	case <-ctx.Done():
		return bus.Receipt{}, classify(ctx.Err())
	}
}

func (c *committer) appendDirect(ctx context.Context, msg *nats.Msg, among int) (bus.Receipt, error) {
	began := time.Now()
	receipt, err := c.stream.appendAlone(ctx, msg)
	cost := time.Since(began) / time.Duration(among)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.alone--; err == nil && !receipt.Duplicate {
		c.loneCost += (cost - c.loneCost) / 8
	}
	return receipt, err
}

func (c *committer) enqueue(w *waiter) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queue = append(c.queue, w)
	if !c.flushing {
		c.flushing, c.want = true, smallestBatch
		c.stream.conn.background.Go(c.flush)
	} else if len(c.queue) == c.want {
		select {
		case c.enough <- struct{}{}:
		default:
		}
	}
}

// flush sends batches for as long as they pay, and then sends the rest on their way.
func (c *committer) flush() {
	timer := time.NewTimer(tryLimit)
	defer timer.Stop()
	for range batchesPerTurn {
		batch := c.gather(timer)
		if batch == nil {
			break
		}
		// A batch that gets no answer must not hold up those behind it for long.
		done := make(chan struct{})
		c.stream.conn.background.Go(func() {
			defer close(done)
			c.commit(batch)
		})
		timer.Reset(tryLimit)
		select {
		case <-done:
		case <-timer.C:
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, w := range c.queue {
		w.result <- result{alone: w.msg}
	}
	c.queue, c.flushing = nil, false
}

// gather takes the next batch from the queue, or returns nil if it would not pay.
func (c *committer) gather(timer *time.Timer) []*waiter {
	c.mu.Lock()
	defer c.mu.Unlock()
	timer.Reset(linger)
	for late := false; !late && len(c.queue) < c.want; {
		c.mu.Unlock()
		select {
		case <-c.enough:
		case <-timer.C:
			late = true
		}
		c.mu.Lock()
	}
	if len(c.queue) < smallestBatch || time.Now().Before(c.restUntil) {
		return nil
	}
	var batch, left []*waiter
	var size int
	ids := map[string]bool{}
	for _, w := range c.queue {
		switch id := idOf(w.msg); {
		case w.ctx.Err() != nil:
		case ids[id], len(batch) == largestBatch, size >= mostBatchBytes: // one duplicate would fail them all
			left = append(left, w)
		default:
			if batch, size = append(batch, w), size+len(w.msg.Data); id != "" {
				ids[id] = true
			}
		}
	}
	if len(batch) < smallestBatch {
		return nil
	}
	c.queue = left
	return batch
}

// commit gives each waiter its own result. When the batch fails, each message that is
// known not to be stored, or that can safely be sent twice, goes alone to find out.
func (c *committer) commit(batch []*waiter) {
	conn, limit := c.stream.conn, tryLimit
	for _, w := range batch {
		if idOf(w.msg) == "" {
			limit = 0
		}
	}
	ctx, cancel := context.WithTimeout(conn.ctx, cmp.Or(limit, conn.Timeout))
	defer cancel()
	began := time.Now()
	ack, sent, err := c.stream.appendBatch(ctx, batch)
	c.score(len(batch), time.Since(began), err)
	for i, w := range batch {
		var r result
		switch {
		case err == nil:
			r.receipt = bus.Receipt{Stream: ack.Stream, Sequence: ack.Sequence - uint64(len(batch)-1-i)}
		case !sent:
			r.alone = w.msg
		case refusal(err) != nil, unheard(err), isAny(err, errUncommitted, nats.ErrMaxPayload), idOf(w.msg) != "":
			r.alone = resent(w.msg)
		default:
			r.err = inDoubt(err)
		}
		w.result <- r
	}
}

// score rests batching where it loses: on a server that does not sync, say, or under
// a run of duplicates.
func (c *committer) score(size int, took time.Duration, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.want = min(size+len(c.queue), largestBatch)
	if c.losses++; err == nil && took < time.Duration(size)*c.loneCost {
		c.losses = 0
	}
	if c.losses >= mostLosses {
		c.losses, c.restUntil = 0, time.Now().Add(rest)
	}
}
