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

// maxFailures bounds the errors that one generation reports.
const maxFailures = 20

// generation is the state of one call of [Chain.Run].
type generation[T any] struct {
	chain   *Chain[T]
	config  Config
	ctx     context.Context // what Run was given
	head    head[T]
	links   []*Link[T]
	canHold bool // some plugin can keep an event beyond the call that brought it

	stopping   context.Context // ends with ctx, or at the first failure
	stop       context.CancelCauseFunc
	drainBegan func() time.Time
	overflowed atomic.Int64

	streaming   atomic.Bool // the source's Stream is running
	lost        atomic.Bool // the latest stream ended by itself
	sourceEnded atomic.Bool // nothing more is taken from the source
	returned    atomic.Bool // Run has returned

	mu       sync.Mutex // guards failures
	failures []error
}

func newGeneration[T any](ctx context.Context, c *Chain[T]) *generation[T] {
	g := &generation[T]{chain: c, config: c.config.Get(ctx), ctx: ctx}
	g.stopping, g.stop = context.WithCancelCause(ctx)
	g.drainBegan = sync.OnceValue(time.Now)
	g.head = head[T]{generation: g, entry: make(eventLock, 1), raised: make(chan struct{}, 1), cooled: make(chan struct{}, 1)}
	slot := &g.head.first
	for i, p := range c.plugins {
		l := &Link[T]{plugin: p, generation: g, dropped: &c.dropped[i], ask: make(chan struct{}), out: make(eventLock, 1)}
		l.ctx, l.cancel = context.WithCancelCause(context.WithoutCancel(ctx))
		if p.Run != nil {
			events := make(chan Event[T], cmp.Or(p.Inbox, DefaultInbox))
			l.inbox = &inbox[T]{events: events, stopping: g.stopping.Done(), overflowed: &g.overflowed}
		}
		g.canHold = g.canHold || p.Run != nil || p.Drain != nil
		*slot, slot = l, &l.next
		g.links = append(g.links, l)
	}
	return g
}

func (g *generation[T]) run(ready func()) error {
	for _, l := range g.links {
		if l.inbox != nil {
			l.busy.Store(true)
			l.answer = lifecycle.Go(l.serve)
		}
	}
	headEnded := lifecycle.Go(g.head.enterWhileIdle)
	ready()
	sourceEnded := lifecycle.Go(func() error { return errors.Join(g.supervise(), <-headEnded) })

	g.chain.probe.silence.watch(g.stopping)
	<-g.stopping.Done()
	g.drain(sourceEnded)
	return g.failure()
}

func (g *generation[T]) failure() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return errors.Join(g.failures...)
}

// fail makes the generation drain, if it is not doing so, and end with err.
func (g *generation[T]) fail(err error) {
	g.mu.Lock()
	if len(g.failures) < maxFailures {
		g.failures = append(g.failures, err)
	}
	g.mu.Unlock()
	g.stop(err)
}

// end keeps whatever is still running from reaching any plugin.
func (g *generation[T]) end() {
	g.stop(lifecycle.ErrStopped)
	g.sourceEnded.Store(true)
	for _, l := range g.links {
		l.abandoned.Store(true)
		l.cancel(lifecycle.ErrGenerationEnded)
	}
	g.returned.Store(true)
}

// stillRunning names a part of the generation that is still running, or gives "".
func (g *generation[T]) stillRunning() string {
	if !g.returned.Load() {
		return "Run"
	}
	for i := len(g.links) - 1; i >= 0; i-- {
		if l := g.links[i]; l.busy.Load() {
			return "plugin " + l.plugin.Name
		}
	}
	if g.streaming.Load() {
		return "the source"
	}
	return ""
}
