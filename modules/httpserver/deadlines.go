package httpserver

import (
	"time"
)

// SetReadDeadline replaces the read timeout, for this request.
func (w *reply) SetReadDeadline(t time.Time) error {
	w.x.body.ownDeadline.Store(true)
	return w.controller().SetReadDeadline(t)
}

// SetWriteDeadline replaces the write timeout, for this request.
func (w *reply) SetWriteDeadline(t time.Time) error {
	w.ownDeadline.Store(true)
	return w.controller().SetWriteDeadline(t)
}

// setReadDeadline does nothing once the handler has returned, when the connection may
// be another request's.
func (w *reply) setReadDeadline(t time.Time) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return !w.finished && w.controller().SetReadDeadline(t) == nil
}

// buffered is how much of a reply net/http holds before it writes to the connection.
const buffered = 2048

// arm bounds a write of n bytes, unless that cannot block, and reports whether it has
// set a read deadline too. It uses a timer of its own, since each change of a deadline
// costs HTTP/2 a message to the connection's goroutine.
func (w *reply) arm(n int) (reading bool) {
	if w.bytes+int64(n) < buffered || w.hijacked != nil {
		return false
	}
	if timeout := w.x.pipeline.config.WriteTimeout; w.stall == nil {
		w.stall = time.AfterFunc(timeout, w.stalled)
	} else {
		w.stall.Reset(timeout)
	}
	// HTTP/1 discards what is unread of the body before it sends the header.
	if w.x.original.ProtoMajor > 1 || w.headerSent() {
		return false
	}
	w.discarding = time.Now()
	return w.x.body.arm(0)
}

// headerSent reports whether net/http may have read the body to its end, unseen by us.
// It would then take a read deadline that expires for a client that has left.
func (w *reply) headerSent() bool { return w.flushed || w.bytes > buffered }

// disarm lets a stream be silent for any time between its writes.
func (w *reply) disarm(reading bool) {
	if w.stall != nil {
		w.stall.Stop()
	}
	if reading {
		w.overdue = time.Since(w.discarding) >= w.x.pipeline.config.ReadTimeout
		w.x.body.disarm(true)
	}
}

func (w *reply) stalled() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.finished && !w.ownDeadline.Load() {
		_ = w.controller().SetWriteDeadline(time.Unix(1, 0)) // it fails only on a closed connection
	}
}

// armLast bounds what HTTP/1 does after the handler has returned. Under HTTP/2 a
// deadline that is set this late can outlive its stream, and reset it once it is closed.
func (w *reply) armLast() {
	if w.x.original.ProtoMajor > 1 {
		return
	}
	switch awaited := w.x.body.retire(); {
	case w.outrunsBody(), awaited && !w.promisedReuse():
		w.abandonBody()
	case w.headerSent() && !w.overdue: // the rest of the reply goes first
		w.x.body.arm(w.x.pipeline.config.WriteTimeout)
	default:
		w.x.body.arm(0)
	}
	if !w.ownDeadline.Load() {
		_ = w.controller().SetWriteDeadline(time.Now().Add(w.x.pipeline.config.WriteTimeout)) // as in stalled
	}
}
