package bus

import (
	"context"
	"fmt"
	"sync"

	"github.com/keelson/keelson/probes"
)

// lanes runs a subscription's handlers side by side. A lane is a goroutine that lasts
// while its key has messages, so an idle subscription has none.
type lanes struct {
	*run
	free    chan *worker
	running sync.WaitGroup

	mu      sync.Mutex            // guards waiting
	waiting map[string][]delivery // has an entry for each key whose lane is running
}

func newLanes(r *run, workers []worker) *lanes {
	l := &lanes{run: r, free: make(chan *worker, len(workers)), waiting: map[string][]delivery{}}
	for i := range workers {
		l.free <- &workers[i]
	}
	return l
}

// dispatch queues d behind its key, or else waits for a free worker and starts a lane.
// own is the calling goroutine's worker.
func (l *lanes) dispatch(d delivery, own *worker) {
	if l.key == nil {
		l.start(d, nil, <-l.free)
		return
	}
	var key string
	var failure error
	probes.Guard(func() error { key = l.key(d.Message); return nil }, func(err error) { failure = err })
	if failure != nil {
		failure = Permanent(fmt.Errorf("the key function of OrderBy failed: %w", failure))
		rejected := d // a copy, so that d stays off the heap
		l.deliver(&rejected, HandlerFunc(func(context.Context, Message) error { return failure }), own)
		return
	}
	l.mu.Lock()
	queue, running := l.waiting[key]
	if running {
		queue = append(queue, d)
	}
	l.waiting[key] = queue
	l.mu.Unlock()
	if !running {
		l.start(d, &key, <-l.free)
	}
}

func (l *lanes) start(d delivery, key *string, w *worker) {
	l.running.Go(func() {
		w.labelGoroutine(l.run)
		more := true
		defer func() {
			if more { // a handler has ended this goroutine with runtime.Goexit
				d, more = l.next(key)
			}
			if more {
				l.start(d, key, w)
			} else {
				l.free <- w
			}
		}()
		for ; more; d, more = l.next(key) {
			l.deliver(&d, l.handler, w)
		}
	})
}

// next takes the key's next message, or else ends the key's lane.
func (l *lanes) next(key *string) (d delivery, more bool) {
	if key == nil {
		return d, false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	queue := l.waiting[*key]
	if len(queue) == 0 {
		delete(l.waiting, *key)
		return d, false
	}
	d = queue[0]
	queue[0] = delivery{}
	l.waiting[*key] = queue[1:]
	return d, true
}
