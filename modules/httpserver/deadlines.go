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

// replyBuffer is how much of a reply net/http holds before it writes to the connection.
const replyBuffer = 2048

// startTimeout bounds a write of n bytes, unless that cannot block, and reports whether
// it has started the read timeout too. It uses a timer of its own, since under HTTP/2 each
// change of a deadline costs a message to the connection's goroutine.
func (w *reply) startTimeout(n int) (reading bool) {
	if w.bytes+int64(n) < replyBuffer || w.hijacked != nil {
		return false
	}
	if timeout := w.x.pipeline.config.WriteTimeout; w.writeTimer == nil {
		w.writeTimer = time.AfterFunc(timeout, w.failWrite)
	} else {
		w.writeTimer.Reset(timeout)
	}
	// Under HTTP/1, net/http reads and discards the rest of the body before it sends the
	// header, so the first write can also wait for the client to send.
	if w.x.original.ProtoMajor > 1 || w.headerSent() {
		return false
	}
	w.discardBegan = time.Now()
	return w.x.body.startTimeout(0)
}

// headerSent reports whether the header may have left net/http's buffer. If so, net/http
// may have read the body to its end without our knowing, and would take a read deadline
// that expires for a client that has left.
func (w *reply) headerSent() bool { return w.flushed || w.bytes > replyBuffer }

// stopTimeout follows each write, so that a stream can be silent for any time between two.
func (w *reply) stopTimeout(reading bool) {
	if w.writeTimer != nil {
		w.writeTimer.Stop()
	}
	if reading {
		w.discardTimedOut = time.Since(w.discardBegan) >= w.x.pipeline.config.ReadTimeout
		w.x.body.stopTimeout()
	}
}

// failWrite ends a write that has outlasted the timeout.
func (w *reply) failWrite() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.finished && !w.ownDeadline.Load() {
		_ = w.controller().SetWriteDeadline(time.Unix(1, 0)) // it fails only on a closed connection
	}
}

// setFinalDeadlines bounds the reads and writes that net/http makes after an HTTP/1 handler
// has returned. Under HTTP/2 a deadline that is set this late can outlive its stream, and
// would then reset a stream that is already closed.
func (w *reply) setFinalDeadlines() {
	if w.x.original.ProtoMajor > 1 {
		return
	}
	beingRead := w.x.body.finish()
	switch {
	case w.streamIsUnfinished(), beingRead && !w.promisedReuse():
		w.abandonBody()
	case w.headerSent() && !w.discardTimedOut: // the rest of the reply is written before the body is read
		w.x.body.startTimeout(w.x.pipeline.config.WriteTimeout)
	default:
		w.x.body.startTimeout(0)
	}
	if !w.ownDeadline.Load() {
		_ = w.controller().SetWriteDeadline(time.Now().Add(w.x.pipeline.config.WriteTimeout)) // it fails only on a closed connection
	}
}
