package bus

import (
	"context"
	"fmt"
	"sync"
)

// lanes runs a subscription's handlers side by side. A lane is a goroutine that lasts
// while its key has messages, so an idle subscription has none.
type lanes struct {
	*run
	slots   chan struct{}
	workers sync.WaitGroup

	mu      sync.Mutex            // guards waiting
	waiting map[string][]delivery // has an entry for each key whose lane is running
}

func newLanes(r *run) *lanes {
	return &lanes{run: r, slots: make(chan struct{}, r.Concurrency), waiting: map[string][]delivery{}}
}

// dispatch queues d behind its key, or else waits for a free lane.
func (l *lanes) dispatch(d delivery) {
	if l.key == nil {
		l.slots <- struct{}{}
		l.start(d, nil)
		return
	}
	key, err := l.keyOf(d.Message)
	if err != nil {
		l.deliver(&d, HandlerFunc(func(context.Context, Message) error { return err }))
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
		l.slots <- struct{}{}
		l.start(d, &key)
	}
}

func (l *lanes) keyOf(m Message) (key string, err error) {
	defer func() {
		if v := recover(); v != nil {
			err = Permanent(fmt.Errorf("the key function of OrderBy panicked: %v", v))
		}
	}()
	return l.key(m), nil
}

func (l *lanes) start(d delivery, key *string) {
	l.workers.Go(func() {
		more := true
		defer func() {
			if more { // a handler has ended this goroutine
				d, more = l.next(key)
			}
			if more {
				l.start(d, key)
			} else {
				<-l.slots
			}
		}()
		for ; more; d, more = l.next(key) {
			l.deliver(&d, l.handler)
		}
	})
}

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
	d, queue[0] = queue[0], d
	l.waiting[*key] = queue[1:]
	return d, true
}
