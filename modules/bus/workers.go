package bus

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/probes"
)

// labelWorker is the profiler label by which the goroutine of a stuck handler is found.
const labelWorker = "handler"

// worker is one of a generation's places for a running handler.
type worker struct {
	// calls goes up as a call begins and as it ends, so it is odd while one runs. That is all
	// that a message pays for being watched.
	calls  atomic.Uint64
	labels context.Context // set before the first call
	try    try             // of the latest durable message; it is kept here to save an allocation

	// The stuckWatch's lock guards these.
	seen   uint64    // the value of calls at the last look
	seenAt time.Time // when it first had that value
}

// labelGoroutine marks the calling goroutine as the worker's.
func (w *worker) labelGoroutine(g *generation) {
	if w.labels == nil {
		w.labels = pprof.WithLabels(g.ctx, pprof.Labels(labelWorker, fmt.Sprintf("%08x", rand.Uint32())))
	}
	pprof.SetGoroutineLabels(w.labels)
}

// workerPool runs a subscription's handlers side by side. A worker has a goroutine only while
// it has a message, or with OrderBy while its key has any, so an idle subscription has none.
type workerPool struct {
	*generation
	free    chan *worker
	running sync.WaitGroup

	mu      sync.Mutex            // guards waiting
	waiting map[string][]delivery // has an entry for each key that has a worker
}

func newWorkerPool(g *generation, workers []worker) *workerPool {
	p := &workerPool{generation: g, free: make(chan *worker, len(workers)), waiting: map[string][]delivery{}}
	for i := range workers {
		p.free <- &workers[i]
	}
	return p
}

// dispatch queues d behind its key, or else waits for a free worker and gives d to it.
// own is the worker of the calling goroutine.
func (p *workerPool) dispatch(d delivery, own *worker) {
	if p.key == nil {
		p.start(d, nil, <-p.free)
		return
	}
	var key string
	var failure error
	probes.Guard(func() error { key = p.key(d.Message); return nil }, func(err error) {
		if err != nil {
			failure = err
			p.deliver(p.handlerCtx, &d, keylessHandler(err), own)
		}
	})
	if failure != nil {
		return
	}
	p.mu.Lock()
	queue, hasWorker := p.waiting[key]
	if hasWorker {
		queue = append(queue, d)
	}
	p.waiting[key] = queue
	p.mu.Unlock()
	if !hasWorker {
		p.start(d, &key, <-p.free)
	}
}

// keylessHandler stands in for the handler of a message that has no key, and fails for good.
func keylessHandler(cause error) Handler {
	return HandlerFunc(func(context.Context, Message) error {
		return Permanent(fmt.Errorf("the key function of OrderBy panicked: %w", cause))
	})
}

// start has w handle d, and then the messages that queue behind its key.
func (p *workerPool) start(d delivery, key *string, w *worker) {
	p.running.Go(func() {
		w.labelGoroutine(p.generation)
		more := true
		defer func() {
			if more { // a handler has ended this goroutine with runtime.Goexit
				d, more = p.next(key)
			}
			if more {
				p.start(d, key, w)
			} else {
				p.free <- w
			}
		}()
		for ; more; d, more = p.next(key) {
			p.deliver(p.handlerCtx, &d, p.handler, w)
		}
	})
}

// next takes the key's next message. If there is none, the key gives up its worker.
func (p *workerPool) next(key *string) (d delivery, more bool) {
	if key == nil {
		return d, false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	queue := p.waiting[*key]
	if len(queue) == 0 {
		delete(p.waiting, *key)
		return d, false
	}
	d = queue[0]
	queue[0] = delivery{}
	p.waiting[*key] = queue[1:]
	return d, true
}
