package chain

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

// UnansweredError names the source or a plugin that did not finish in time.
type UnansweredError struct {
	// Plugin is empty for the source. When one part is held up by a synchronous
	// plugin further on, it is that plugin which is named.
	Plugin string
	Waited time.Duration
}

func (e *UnansweredError) Error() string {
	waited := e.Waited.Round(time.Millisecond)
	if e.Plugin == "" {
		return fmt.Sprintf("the source did not end within %v", waited)
	}
	return fmt.Sprintf("plugin %s did not answer within %v", e.Plugin, waited)
}

// drain ends the source and then asks each plugin in turn. Commands enter only
// between the drains of two plugins, so nothing new reaches a plugin while it drains.
func (g *generation[T]) drain(sourceEnded <-chan error) {
	g.await(sourceEnded, "", g.links)
	g.sourceEnded.Store(true)
	g.atHead(func() { g.head.disconnect(context.Cause(g.stopping)) })
	for i, l := range g.links {
		g.ask(l, g.links[i+1:])
		if g.head.waiting.Load() {
			g.atHead(g.head.enterQueued)
		}
	}
}

// atHead runs f, which locks the head, unless a stuck plugin may be holding that lock.
func (g *generation[T]) atHead(f func()) {
	if !slices.ContainsFunc(g.links, (*Link[T]).stillStuck) {
		g.await(lifecycle.Go(func() error { f(); return nil }), "", g.links)
	}
}

func (g *generation[T]) ask(l *Link[T], later []*Link[T]) {
	close(l.ask)
	if l.inbox == nil {
		l.answer = lifecycle.Go(l.drainSynchronous)
	}
	if l.stillStuck() { // an earlier step has already reported it, or the plugin that blocks it
		l.cancel(context.DeadlineExceeded)
		return
	}
	answered := g.await(l.answer, l.plugin.Name, later)
	l.drained.Store(true)
	if answered {
		return
	}
	l.abandoned.Store(true)
	l.cancel(context.DeadlineExceeded)
	if l.inbox == nil {
		l.stuck = true
		return
	}
	inTime, _ := g.wait(lifecycle.Go(l.dropInbox), g.cleanupTime)
	if !inTime {
		g.fail(fmt.Errorf("%d events did not leave the inbox of plugin %s", l.inbox.len(), l.plugin.Name))
	}
}

// await waits for a step of the named plugin, or of the source, whose events go on
// to the later links. It records what goes wrong, and reports whether the step ended.
func (g *generation[T]) await(done <-chan error, plugin string, later []*Link[T]) bool {
	began := time.Now()
	inTime, err := g.wait(done, g.stepTime)
	if err != nil && plugin != "" {
		err = fmt.Errorf("plugin %s: %w", plugin, err)
	}
	if !inTime {
		for _, l := range later {
			if l.inbox != nil && !l.drained.Load() {
				break
			}
			if l.inbox == nil && l.busy.Load() {
				l.stuck, plugin = true, l.plugin.Name
			}
		}
		err = &UnansweredError{Plugin: plugin, Waited: time.Since(began)}
	}
	if err != nil {
		g.fail(err)
	}
	return inTime
}

func (g *generation[T]) wait(done <-chan error, limit func() time.Duration) (inTime bool, err error) {
	for {
		asked := g.ctx.Done() // a request to stop brings a deadline of its own
		if g.ctx.Err() != nil {
			asked = nil
		}
		select {
		case err := <-done:
			return true, err
		case <-time.After(limit()):
			return false, nil
		case <-asked:
		}
	}
}

// stepTime is how long the source may take to end, or a plugin to drain. It leaves time for
// the other plugins, and for reporting who did not finish.
func (g *generation[T]) stepTime() time.Duration {
	began := g.drainBegan()
	deadline, limited := lifecycle.StopContext(g.ctx).Deadline()
	if !limited { // a failure began the drain, and no stop has set a deadline
		deadline = began.Add(lifecycle.DefaultStopLimit)
	}
	return lifecycle.StopShare(deadline.Sub(began), time.Until(deadline), len(g.links))
}

// cleanupTime is how long it may take to pass on what a stuck plugin has left.
func (g *generation[T]) cleanupTime() time.Duration { return g.stepTime() / 3 }

func (l *Link[T]) stillStuck() bool { return l.stuck && l.busy.Load() }
