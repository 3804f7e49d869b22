package chain

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

// Each step of a drain may use a share of the time that is left, so that one that
// hangs never starves the rest.
const (
	answerShare = 2.0 / 3
	tidyShare   = 1.0 / 4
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
// between two questions, so nothing new reaches a plugin while it drains.
func (w *walk[T]) drain(sourceEnded <-chan error) {
	w.await(sourceEnded, "", w.links)
	w.sourceOver.Store(true)
	w.admit(func() { w.head.disconnect(context.Cause(w.stopping)) })
	for i, l := range w.links {
		w.ask(l, w.links[i+1:])
		if w.head.waiting.Load() {
			w.admit(w.head.settle)
		}
	}
}

// admit runs f at the head, unless a handler that is stuck may be holding that.
func (w *walk[T]) admit(f func()) {
	if !slices.ContainsFunc(w.links, (*Link[T]).stillStuck) {
		w.await(lifecycle.Go(func() error { f(); return nil }), "", w.links)
	}
}

func (w *walk[T]) ask(l *Link[T], later []*Link[T]) {
	close(l.ask)
	if l.inbox == nil {
		l.answer = lifecycle.Go(l.finish)
	}
	if l.stillStuck() { // it has been named, or the one that it is waiting for has
		l.cancel(context.DeadlineExceeded)
		return
	}
	answered := w.await(l.answer, l.plugin.Name, later)
	l.drained.Store(true)
	if answered {
		return
	}
	l.cut.Store(true)
	l.cancel(context.DeadlineExceeded)
	if l.inbox == nil {
		l.stuck = true
		return
	}
	if inTime, _ := w.wait(lifecycle.Go(l.salvage), tidyShare); !inTime {
		w.fail(fmt.Errorf("%d events did not leave the inbox of plugin %s", l.inbox.len(), l.plugin.Name))
	}
}

// await waits for a step of the named plugin, or of the source, whose events go on
// to the later links. It records what goes wrong, and reports whether the step ended.
func (w *walk[T]) await(done <-chan error, plugin string, later []*Link[T]) bool {
	began := time.Now()
	inTime, err := w.wait(done, answerShare)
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
		w.fail(err)
	}
	return inTime
}

func (w *walk[T]) wait(done <-chan error, share float64) (inTime bool, err error) {
	for {
		asked := w.ctx.Done() // a request to stop brings a deadline of its own
		if w.ctx.Err() != nil {
			asked = nil
		}
		select {
		case err := <-done:
			return true, err
		case <-time.After(w.share(share)):
			return false, nil
		case <-asked:
		}
	}
}

// share returns a part of the time that is left to a generation that is stopping.
func (w *walk[T]) share(part float64) time.Duration {
	deadline, limited := lifecycle.StopContext(w.ctx).Deadline()
	if !limited {
		deadline = w.limit()
	}
	return time.Duration(part * float64(time.Until(deadline)))
}

func (l *Link[T]) stillStuck() bool { return l.stuck && l.busy.Load() }
