package bus

import (
	"context"
	"fmt"
	"math/rand/v2"
	"path"
	"regexp"
	"runtime/pprof"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

const (
	// labelWorker is the profiler label by which the goroutine of a stuck handler is found.
	labelWorker  = "handler"
	problemStuck = "stuck"
	maxFrames    = 20
)

// worker is one of a subscription's places for a running handler.
type worker struct {
	// calls goes up as a call begins and as it ends, so it is odd while one runs. That is all
	// that a message pays for being watched.
	calls  atomic.Uint64
	labels context.Context // set before the first call
	try    try             // the latest durable message's; it is here to save an allocation

	// The stuckWatch's lock guards these.
	seen   uint64    // calls, at the last look
	seenAt time.Time // when it first had that value
}

// labelGoroutine marks the calling goroutine as the worker's.
func (w *worker) labelGoroutine(r *run) {
	if w.labels == nil {
		w.labels = pprof.WithLabels(r.ctx, pprof.Labels(labelWorker, fmt.Sprintf("%08x", rand.Uint32())))
	}
	pprof.SetGoroutineLabels(w.labels)
}

func (w *worker) end() { w.calls.Add(1) }

func (w *worker) running() bool { return w.calls.Load()%2 == 1 }

// stuckWatch degrades a subscription while one of its handlers runs for too long. The feed
// keeps extending such a message's deadline, so nothing else would ever show it. The watch's
// timer runs only while the subscription is busy.
type stuckWatch struct {
	run     *run
	limit   time.Duration
	workers []worker
	armed   atomic.Bool

	mu       sync.Mutex // guards the rest
	timer    *time.Timer
	reported *worker // the one that health names, if any
	closed   bool
}

// begin comes before each call of a handler.
func (s *stuckWatch) begin(w *worker) {
	w.calls.Add(1)
	if !s.armed.Load() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.arm()
	}
}

// arm needs the lock.
func (s *stuckWatch) arm() {
	if !s.closed && !s.armed.Swap(true) {
		s.timer = time.AfterFunc(min(s.limit/4, time.Second), s.look)
	}
}

func (s *stuckWatch) look() {
	if lifecycle.Ended(s.run.ctx) { // it was abandoned, which the supervisor reports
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
	for i := range s.workers {
		w := &s.workers[i]
		if calls := w.calls.Load(); calls != w.seen {
			w.seen, w.seenAt = calls, now
		}
		if !w.running() {
			continue
		}
		s.arm()
		if now.Sub(w.seenAt) >= s.limit && (stuck == nil || w == s.reported) {
			stuck = w
		}
	}
	s.report(stuck)
}

// report needs the lock.
func (s *stuckWatch) report(stuck *worker) {
	if stuck == s.reported {
		return
	}
	s.reported = stuck
	var text string
	if stuck != nil {
		label, _ := pprof.Label(stuck.labels, labelWorker)
		text = fmt.Sprintf("a handler has been running for more than %v, in %s", s.limit, s.run.bus.stacks.of(label, stuck.seenAt))
		s.run.noteError(text)
	}
	s.run.bus.setProblem(s.run.Name, problemStuck, text)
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

// handlerStacks finds where handlers are. A profile costs as much as there are goroutines, so
// handlers that get stuck together share one.
type handlerStacks struct {
	mu      sync.Mutex // guards the rest
	takenAt time.Time
	byLabel map[string]string
}

var (
	workerLabel = regexp.MustCompile(`"` + labelWorker + `":("\w+")`)
	stackFrame  = regexp.MustCompile(`(?m)^#\t0x\w+\t+(.+)\+0x\w+\t+(.+)$`)
)

// of returns, on one line, the stack of the handler with this label, which began before since.
func (h *handlerStacks) of(label string, since time.Time) string {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.takenAt.After(since) || time.Since(h.takenAt) > time.Second {
		h.byLabel = readHandlerStacks()
		h.takenAt = time.Now()
	}
	return h.byLabel[strconv.Quote(label)]
}

func readHandlerStacks() map[string]string {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a Builder cannot fail
	stacks := map[string]string{}
	for record := range strings.SplitSeq(profile.String(), "\n\n") {
		// Goroutines that a handler starts have its label too, but not this frame.
		inHandler, _, isHandler := strings.Cut(record, "/bus.(*run).handle+")
		label := workerLabel.FindStringSubmatch(inHandler)
		if !isHandler || label == nil {
			continue
		}
		var frames []string
		for _, frame := range stackFrame.FindAllStringSubmatch(inHandler, maxFrames) {
			frames = append(frames, fmt.Sprintf("%s (%s)", path.Base(frame[1]), path.Base(frame[2])))
		}
		stacks[label[1]] = strings.Join(frames, ", called by ")
	}
	return stacks
}
