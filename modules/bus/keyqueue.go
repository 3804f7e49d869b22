package bus

import (
	"bytes"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/keelson/keelson/probes"
)

const (
	problemBlockedKey = "blocked key"
	// blockedKeyAfter is how long one message may hold up all other keys before health says so.
	blockedKeyAfter = 2 * time.Second
)

// keyQueues runs the handlers of a durable subscription with OrderBy. Each key that has messages
// has a goroutine, which takes a worker only for each call of the handler. It retries the message
// at the head of its queue, and goes on to the next once the broker has confirmed the acknowledgement.
type keyQueues struct {
	*generation
	feed    OrderedFeed
	free    chan *worker
	running sync.WaitGroup

	mu     sync.Mutex // guards the rest, and the queues
	queues map[string]*keyQueue
	watch  *time.Timer // set while there are queues
	// run is the latest claims' context for running, and runCtx is the handlers' context for it.
	run, runCtx context.Context
}

type keyQueue struct {
	waiting   []delivery
	hasHead   bool
	headSince time.Time
	replays   int
	// calling is held during a call of the handler. A replay needs only this, so it can run
	// while the head waits for a retry that may depend on it.
	calling sync.Mutex
}

func newKeyQueues(g *generation, feed OrderedFeed, workers []worker) *keyQueues {
	k := &keyQueues{generation: g, feed: feed, free: make(chan *worker, len(workers)), queues: map[string]*keyQueue{}}
	for i := range workers {
		k.free <- &workers[i]
	}
	return k
}

// dispatch queues d behind the earlier messages of its key. It does not wait.
func (k *keyQueues) dispatch(d delivery) {
	key, h := "", k.handler
	probes.Guard(func() error { key = k.key(d.Message); return nil }, func(err error) {
		if err != nil {
			h = keylessHandler(err)
		}
		k.enqueue(key, d, h, err != nil)
	})
}

func (k *keyQueues) enqueue(key string, d delivery, h Handler, keyless bool) {
	if keyless { // it becomes a dead letter, and need not wait for any other
		k.running.Go(func() { k.settle(new(keyQueue), &d, h) })
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	q := k.queues[key]
	if q == nil {
		q = &keyQueue{}
		k.queues[key] = q
	}
	if k.watch == nil {
		k.watch = time.AfterFunc(blockedKeyAfter/2, k.lookForBlockedKey)
	}
	switch {
	case d.replay != nil:
		q.replays++
		k.running.Go(func() { k.replay(key, q, &d) })
	case q.hasHead:
		q.waiting = append(q.waiting, d)
	default:
		q.hasHead, q.headSince = true, time.Now()
		k.running.Go(func() {
			for more := true; more; d, more = k.next(key, q) {
				k.settle(q, &d, h)
			}
		})
	}
}

func (k *keyQueues) next(key string, q *keyQueue) (d delivery, more bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(q.waiting) == 0 {
		q.hasHead = false
		k.dropIfUnused(key, q)
		return d, false
	}
	d, q.waiting[0] = q.waiting[0], delivery{}
	q.waiting, q.headSince = q.waiting[1:], time.Now()
	return d, true
}

func (k *keyQueues) dropIfUnused(key string, q *keyQueue) {
	if !q.hasHead && q.replays == 0 {
		delete(k.queues, key)
	}
}

func (k *keyQueues) replay(key string, q *keyQueue, d *delivery) {
	k.settle(q, d, k.handler)
	k.mu.Lock()
	defer k.mu.Unlock()
	q.replays--
	k.dropIfUnused(key, q)
}

// settle returns when d is acknowledged, or when neither it nor any message behind it can begin.
func (k *keyQueues) settle(q *keyQueue, d *delivery, h Handler) {
	claim, ok := d.claim.(OrderedClaim)
	if !ok { // a replay
		k.call(k.handlerCtx, q, d, h)
		return
	}
	begin, run := claim.Contexts()
	ctx := k.handlerContext(run)
	for ; ; d.Attempt++ {
		// A handler may change what it is given, so each try gets a copy.
		head, try := &headClaim{OrderedClaim: claim}, *d
		try.claim, try.Data, try.Header = head, bytes.Clone(d.Data), d.Header.Clone()
		k.call(ctx, q, &try, h)
		if !head.began {
			return
		}
		if head.acknowledged {
			if err := claim.Ack(ctx); err != nil {
				k.report(ctx, d, "the message will be delivered again", err)
			}
			return
		}
		claim.Keep()
		select {
		case <-time.After(head.retryIn):
		case <-begin.Done():
			return
		}
	}
}

// call delivers d on a goroutine of its own, since a handler may end that with runtime.Goexit.
func (k *keyQueues) call(ctx context.Context, q *keyQueue, d *delivery, h Handler) {
	q.calling.Lock()
	defer q.calling.Unlock()
	w := <-k.free
	defer func() { k.free <- w }()
	var handler sync.WaitGroup
	handler.Go(func() {
		w.labelGoroutine(k.generation)
		k.deliver(ctx, d, h, w)
	})
	handler.Wait()
}

// handlerContext returns the handlers' usual context, which also ends with run.
func (k *keyQueues) handlerContext(run context.Context) context.Context {
	k.mu.Lock()
	defer k.mu.Unlock()
	if run != k.run {
		ctx, cancel := context.WithCancelCause(k.handlerCtx)
		context.AfterFunc(run, func() { cancel(context.Cause(run)) })
		k.run, k.runCtx = run, ctx
	}
	return k.runCtx
}

// lookForBlockedKey degrades the subscription while a worker is idle because the feed is full of
// messages that wait behind another.
func (k *keyQueues) lookForBlockedKey() {
	starved := len(k.free) > 0 && k.feed.Full()
	k.mu.Lock()
	defer k.mu.Unlock()
	text, longest := "", -1
	for key, q := range k.queues {
		if starved && q.hasHead && time.Since(q.headSince) >= blockedKeyAfter && len(q.waiting) > longest {
			longest = len(q.waiting)
			text = fmt.Sprintf("the key %.80q holds up all others: %d of its messages wait behind one that keeps failing or running, and there is no room to fetch more", key, longest)
		}
	}
	k.bus.setProblem(k.Name, problemBlockedKey, text)
	if len(k.queues) == 0 {
		k.watch = nil
		return
	}
	k.watch.Reset(blockedKeyAfter / 2)
}

// close waits for the handlers and their acknowledgements.
func (k *keyQueues) close() {
	k.running.Wait()
	k.bus.setProblem(k.Name, problemBlockedKey, "")
}
