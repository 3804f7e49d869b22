package chain

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

// mostFailures bounds the errors that one generation reports.
const mostFailures = 20

// walk is one generation of a chain.
type walk[T any] struct {
	chain *Chain[T]
	ctx   context.Context // what Run was given
	head  head[T]
	links []*Link[T]
	holds bool // some plugin can keep an event beyond the call that brought it

	stopping context.Context // ends with ctx, or at the first failure
	stop     context.CancelCauseFunc
	limit    func() time.Time // for a generation that failed, and so was given no deadline
	spilled  atomic.Int64

	streaming  atomic.Bool // the source's Stream is running
	lost       atomic.Bool // the latest stream ended by itself
	sourceOver atomic.Bool // nothing more is taken from the source
	over       atomic.Bool // Run has returned

	mu       sync.Mutex // guards failures
	failures []error
}

func newWalk[T any](ctx context.Context, c *Chain[T]) *walk[T] {
	w := &walk[T]{chain: c, ctx: ctx}
	w.stopping, w.stop = context.WithCancelCause(ctx)
	w.limit = sync.OnceValue(func() time.Time { return time.Now().Add(lifecycle.DefaultStopLimit) })
	w.head = head[T]{walk: w, turn: make(turn, 1), raised: make(chan struct{}, 1), cooled: make(chan struct{}, 1)}
	slot := &w.head.first
	for i, p := range c.plugins {
		l := &Link[T]{plugin: p, walk: w, dropped: &c.dropped[i], ask: make(chan struct{}), out: make(turn, 1)}
		l.ctx, l.cancel = context.WithCancelCause(context.WithoutCancel(ctx))
		if p.Run != nil {
			events := make(chan Event[T], cmp.Or(p.Inbox, DefaultInbox))
			l.inbox = &inbox[T]{events: events, stopping: w.stopping.Done(), spilled: &w.spilled}
		}
		w.holds = w.holds || p.Run != nil || p.Drain != nil
		*slot, slot = l, &l.next
		w.links = append(w.links, l)
	}
	return w
}

func (w *walk[T]) run(ready func()) error {
	for _, l := range w.links {
		if l.inbox != nil {
			l.busy.Store(true)
			l.answer = lifecycle.Go(l.serve)
		}
	}
	pumped := lifecycle.Go(w.head.pump)
	ready()
	sourceEnded := lifecycle.Go(func() error { return errors.Join(w.supervise(), <-pumped) })

	w.chain.probe.silence.watch(w.stopping)
	<-w.stopping.Done()
	w.drain(sourceEnded)
	return w.failure()
}

func (w *walk[T]) failure() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return errors.Join(w.failures...)
}

// fail makes the generation drain, if it is not doing so, and end with err.
func (w *walk[T]) fail(err error) {
	w.mu.Lock()
	if len(w.failures) < mostFailures {
		w.failures = append(w.failures, err)
	}
	w.mu.Unlock()
	w.stop(err)
}

// end keeps whatever is still running from reaching any plugin.
func (w *walk[T]) end() {
	w.stop(lifecycle.ErrStopped)
	w.sourceOver.Store(true)
	for _, l := range w.links {
		l.cut.Store(true)
		l.cancel(lifecycle.ErrGenerationEnded)
	}
	w.over.Store(true)
}

// lingering names a part of the generation that is still running, or gives "".
func (w *walk[T]) lingering() string {
	if !w.over.Load() {
		return "Run"
	}
	for i := len(w.links) - 1; i >= 0; i-- {
		if l := w.links[i]; l.busy.Load() {
			return "plugin " + l.plugin.Name
		}
	}
	if w.streaming.Load() {
		return "the source"
	}
	return ""
}
