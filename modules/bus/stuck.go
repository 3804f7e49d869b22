package bus

import (
	"fmt"
	"path"
	"runtime/pprof"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

const (
	problemStuck = "stuck"
	maxFrames    = 20
)

// stuckWatch degrades a subscription while one of its handlers runs for too long. The feed
// keeps extending such a message's deadline, so nothing else would ever show it. The watch's
// timer runs only while the subscription is busy.
type stuckWatch struct {
	generation *generation
	limit      time.Duration
	armed      atomic.Bool
	found      atomic.Pointer[stuckHandler] // what the status shows, if a handler is stuck

	mu       sync.Mutex // guards the rest
	timer    *time.Timer
	reported *worker // the one that health names, if any
	closed   bool
}

type stuckHandler struct {
	since time.Time
	stack string // as in a panic; it is empty if too many subscriptions are stuck
}

// begin comes before each call of a handler, and end after it.
func (s *stuckWatch) begin(w *worker) {
	w.calls.Add(1)
	if !s.armed.Load() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.arm()
	}
}

func (s *stuckWatch) end(w *worker) { w.calls.Add(1) }

// arm needs the lock.
func (s *stuckWatch) arm() {
	if !s.closed && !s.armed.Swap(true) {
		s.timer = time.AfterFunc(min(s.limit/4, time.Second), s.look)
	}
}

func (s *stuckWatch) look() {
	if lifecycle.Ended(s.generation.ctx) { // it was abandoned, which the supervisor reports
		s.close()
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return
	}
	s.armed.Store(false) // a call that begins from here on arms the timer itself
	now := time.Now()
	var stuck *worker
	for i := range s.generation.workers {
		w := &s.generation.workers[i]
		calls := w.calls.Load()
		if calls != w.seen {
			w.seen, w.seenAt = calls, now
		}
		if calls%2 == 0 {
			continue
		}
		s.arm()
		if now.Sub(w.seenAt) >= s.limit && (stuck == nil || w == s.reported) {
			stuck = w
		}
	}
	s.report(stuck)
}

// report names a worker in health, or with nil ends that. It needs the lock.
func (s *stuckWatch) report(stuck *worker) {
	g := s.generation
	if stuck == s.reported {
		return
	}
	if s.reported != nil {
		g.bus.stuckHandlers.Add(-1)
	}
	s.reported = stuck
	if stuck == nil {
		s.found.Store(nil)
		g.bus.setProblem(g.Name, problemStuck, "")
		return
	}
	text := fmt.Sprintf("a handler has been running for more than %v", s.limit)
	found := &stuckHandler{since: stuck.seenAt}
	// Finding a stack takes a profile of every goroutine, and health shows only so many.
	if g.bus.stuckHandlers.Add(1) <= maxReasons {
		found.stack = stuck.stack()
	}
	if found.stack != "" {
		text += ", in " + onOneLine(found.stack)
	}
	s.found.Store(found)
	g.noteError(text)
	g.bus.setProblem(g.Name, problemStuck, text)
}

func (s *stuckWatch) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	if s.timer != nil {
		s.timer.Stop()
	}
	s.report(nil)
}

// stack returns the calls that the worker's handler is in, or "" if it has just returned.
func (w *worker) stack() string {
	label, _ := pprof.Label(w.labels, labelWorker)
	for stack := range strings.SplitSeq(lifecycle.Stacks(labelWorker, label), "\n\n") {
		// Goroutines that the handler has started have its label too, but not this frame.
		if inHandler, _, found := strings.Cut(stack, "/bus.(*generation).handle\n"); found {
			return inHandler[:strings.LastIndex(inHandler, "\n")+1]
		}
	}
	return ""
}

// onOneLine shortens a stack for health, innermost call first.
func onOneLine(stack string) string {
	var frames []string
	lines := strings.Split(strings.TrimSpace(stack), "\n") // a function, then its file and line
	for i := 0; i+1 < len(lines) && len(frames) < maxFrames; i += 2 {
		frames = append(frames, fmt.Sprintf("%s (%s)", path.Base(lines[i]), path.Base(strings.TrimSpace(lines[i+1]))))
	}
	return strings.Join(frames, ", called by ")
}
