package lifecycle

import (
	"context"
	"errors"
	"log/slog"
	"math/bits"
	"time"
)

// logPatience bounds how long Start and Stop wait for their lines to be written,
// so that a blocked log cannot hold the program. The lines of a bad stop get
// longer: they may be waiting for a stack, and are all that the operator will have.
const (
	logPatience    = 250 * time.Millisecond
	badLogPatience = 3 * time.Second
)

// journal is the reader that logs one run's events.
type journal struct {
	controller *Controller
	logger     *slog.Logger
	events     *reader
	started    chan struct{} // closed once the start's line is written
	done       chan struct{} // closed once every line is
}

func (c *Controller) openJournal(ctx context.Context) *journal {
	logger, least := c.settings.logger, notable
	if logger.Enabled(ctx, slog.LevelDebug) {
		least = childRoutine
	}
	j := &journal{c, logger, c.stream.subscribe(least, readerCapacity), make(chan struct{}), make(chan struct{})}
	go func() {
		defer close(j.done)
		for e := range j.events.all {
			j.write(ctx, e)
		}
	}()
	return j
}

// awaitLine waits for written, but not beyond most.
func awaitLine(written <-chan struct{}, most time.Duration) {
	timer := time.NewTimer(most)
	defer timer.Stop()
	select {
	case <-written:
	case <-timer.C:
	}
}

func (j *journal) write(ctx context.Context, e Event) {
	if e.Lost > 0 {
		j.logger.WarnContext(ctx, "the log fell behind and lost lifecycle events", "lost", e.Lost)
	}
	if e.Service == "" && e.Child == "" {
		j.writeProgram(ctx, e)
		return
	}
	level, message, duration := describe(e)
	if !j.logger.Enabled(ctx, level) {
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
	if stack := stackIn(e); stack != "" {
		attrs = append(attrs, "stack", stack)
	}
	j.logger.Log(ctx, level, message, attrs...)
}

func (j *journal) writeProgram(ctx context.Context, e Event) {
	took := e.Duration.Round(time.Microsecond)
	switch {
	case e.Kind == EventReady:
		defer close(j.started)
		if j.logger.Enabled(ctx, slog.LevelInfo) {
			j.logger.InfoContext(ctx, "started", append(j.controller.addresses(), "took", took)...)
		}
	case e.Kind == EventStopping:
		j.logger.InfoContext(ctx, "stopping", "reason", e.Err.Error())
	case e.Kind == EventStopped && e.Err != nil:
		j.logger.ErrorContext(ctx, "stopped", "took", took, "error", e.Err.Error())
	case e.Kind == EventStopped:
		j.logger.InfoContext(ctx, "stopped", "took", took)
	}
}

// describe gives an event's level, its message, and the key for its duration.
func describe(e Event) (level slog.Level, message, duration string) {
	level, message, duration = slog.LevelDebug, "service "+e.Kind.String(), "took"
	// In a crash loop, only failures 1, 2, 4, 8 and so on are worth a line.
	fresh := bits.OnesCount(uint(e.Failures)) <= 1
	switch {
	case e.Kind == EventGaveUp, e.Kind == EventAbandoned:
		level = slog.LevelError
	case e.Kind == EventStopped && e.Err != nil:
		level, message = slog.LevelError, "service failed to stop"
	case e.Kind == EventStopped && e.Duration >= slowStop:
		level, message = slog.LevelWarn, "service was slow to stop"
	case e.Kind == EventFailed && fresh:
		level = slog.LevelWarn
	case e.Kind == EventRestarting:
		if duration = "in"; fresh || e.Duration == 0 {
			level = slog.LevelInfo
		}
	case e.Kind == EventReady && e.Generation > 1 && fresh && (e.Child == "" || e.Failures > 0):
		level = slog.LevelInfo
	}
	return level, message, duration
}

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
	for _, u := range c.units {
		if u.past != nil && u.past.address != "" {
			attrs = append(attrs, u.name, u.past.address)
		}
	}
	return attrs
}
