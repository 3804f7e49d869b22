package lifecycle

import (
	"context"
	"errors"
	"log/slog"
	"math/bits"
	"sync"
	"time"
)

// How long Start and Stop wait for their lines to be written. The lines of a stop with
// errors get longer, since they may be waiting for a stack and are all that the
// operator will have. Nothing waits for a log that is blocked, which is one whose
// current write has lasted for logWait.
const (
	logWait      = 250 * time.Millisecond
	errorLogWait = 3 * time.Second
)

// eventLog writes the events of one cycle to the logger, on a goroutine of its own, so
// that a slow logger delays no service.
type eventLog struct {
	controller *Controller
	ctx        context.Context
	logger     *slog.Logger
	events     *eventReader

	mu           sync.Mutex // guards the rest
	handled      int        // how many events have been written, skipped or lost
	writingSince time.Time  // zero unless it is inside the logger
	progress     notifier
}

func (c *Controller) openLog(ctx context.Context) *eventLog {
	l := &eventLog{controller: c, ctx: ctx, logger: c.settings.logger}
	least := notable
	if l.logger.Enabled(ctx, slog.LevelDebug) {
		least = childRoutine
	}
	l.events = c.stream.subscribe(least, readerCapacity, nil)
	go func() {
		for e := range l.events.all {
			l.logEvent(e)
			l.update(func() { l.handled += 1 + e.Lost })
		}
	}()
	return l
}

// FlushLog returns once the lines of all events so far have been written. It waits for
// at most 3 s, and not at all for a log that has been blocked for 250 ms.
func (c *Controller) FlushLog() {
	c.mu.Lock()
	log := c.cycle.log
	c.mu.Unlock()
	if log != nil {
		log.flush(errorLogWait)
	}
}

func (l *eventLog) flush(limit time.Duration) {
	target, giveUpAt := l.events.total(), time.Now().Add(limit)
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.handled < target {
		until, blockedAt := giveUpAt, l.writingSince.Add(logWait)
		if !l.writingSince.IsZero() && blockedAt.Before(until) {
			until = blockedAt
		}
		if !l.progress.waitUntil(until, &l.mu) {
			return
		}
	}
}

func (l *eventLog) update(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	l.progress.notify()
}

func (l *eventLog) write(level slog.Level, message string, attrs ...any) {
	l.update(func() { l.writingSince = time.Now() })
	l.logger.Log(l.ctx, level, message, attrs...)
	l.update(func() { l.writingSince = time.Time{} })
}

func (l *eventLog) logEvent(e Event) {
	if e.Lost > 0 {
		l.write(slog.LevelWarn, "the log fell behind and lost lifecycle events", "lost", e.Lost)
	}
	if e.Service == "" && e.Child == "" {
		l.logProgramEvent(e)
		return
	}
	level, message, duration := describe(e)
	if !l.logger.Enabled(l.ctx, level) {
		return
	}
	attrs := []any{"service", e.Service}
	if e.Child != "" {
		attrs = append(attrs, "child", e.Child)
	}
	attrs = append(attrs, "generation", e.Generation)
	if e.Failures > 0 {
		attrs = append(attrs, "failures", e.Failures)
	}
	if e.Duration > 0 {
		attrs = append(attrs, duration, e.Duration.Round(time.Microsecond))
	}
	if e.Err != nil {
		attrs = append(attrs, "error", e.Err.Error())
	}
	stack := stackIn(e)
	if stack != "" {
		attrs = append(attrs, "stack", stack)
	}
	l.write(level, message, attrs...)
}

func (l *eventLog) logProgramEvent(e Event) {
	took := e.Duration.Round(time.Microsecond)
	switch {
	case e.Kind == EventReady:
		l.write(slog.LevelInfo, "started", append(l.controller.addresses(), "took", took)...)
	case e.Kind == EventStopping:
		l.write(slog.LevelInfo, "stopping", "reason", e.Err.Error())
	case e.Kind == EventStopped && e.Err != nil:
		l.write(slog.LevelError, "stopped", "took", took, "error", e.Err.Error())
	case e.Kind == EventStopped:
		l.write(slog.LevelInfo, "stopped", "took", took)
	}
}

// describe gives an event's level, its message, and the key for its duration.
func describe(e Event) (level slog.Level, message, duration string) {
	level, message, duration = slog.LevelDebug, "service "+e.Kind.String(), "took"
	// In a crash loop, only failures 1, 2, 4, 8 and so on are worth a line.
	worthALine := bits.OnesCount(uint(e.Failures)) <= 1
	switch {
	case e.Kind == EventGaveUp, e.Kind == EventAbandoned:
		level = slog.LevelError
	case e.Kind == EventStopped && e.Err != nil:
		level, message = slog.LevelError, "service failed to stop"
	case e.Kind == EventStopped && e.Duration >= slowStop:
		level, message = slog.LevelWarn, "service was slow to stop"
	case e.Kind == EventFailed && worthALine:
		level = slog.LevelWarn
	case e.Kind == EventRestarting:
		duration = "in"
		if worthALine || e.Duration == 0 {
			level = slog.LevelInfo
		}
	case e.Kind == EventReady && e.Generation > 1 && worthALine && (e.Child == "" || e.Failures > 0):
		level = slog.LevelInfo
	}
	return level, message, duration
}

// stackIn returns the stack to log with e, unless an earlier line has had it.
func stackIn(e Event) string {
	if p, ok := errors.AsType[*PanicError](e.Err); ok && (e.Kind != EventGaveUp || bits.OnesCount(uint(e.Failures)) > 1) {
		return p.Stack
	}
	if a, ok := errors.AsType[*AbandonedError](e.Err); ok && e.Kind == EventAbandoned {
		return a.Stack()
	}
	return ""
}

// addresses returns the announced addresses as attributes, by service.
func (c *Controller) addresses() []any {
	c.mu.Lock()
	defer c.mu.Unlock()
	var attrs []any
	for _, m := range c.members {
		if m.record != nil && m.record.address != "" {
			attrs = append(attrs, m.name, m.record.address)
		}
	}
	return attrs
}
