package httpserver

import (
	"io"
	"io/fs"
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

// armed says which deadlines are to be cleared after a write.
type armed struct{ read, write bool }

// buffered is how much of a reply net/http holds before it writes to the connection.
const buffered = 2048

// arm bounds a write of n bytes, unless that cannot block.
func (w *reply) arm(n int) (a armed) {
	if w.bytes+int64(n) < buffered || w.hijacked != nil {
		return a
	}
	// HTTP/1 discards what is unread of the body before it sends the header.
	if w.x.original.ProtoMajor == 1 && !w.duplex {
		a.read = w.x.body.arm()
	}
	if !w.ownDeadline.Load() {
		a.write = w.controller().SetWriteDeadline(time.Now().Add(w.x.pipeline.config.WriteTimeout)) == nil
	}
	return a
}

// disarm lets a stream be silent for any time between its writes.
func (w *reply) disarm(a armed) {
	w.x.body.disarm(a.read)
	if a.write && !w.ownDeadline.Load() {
		_ = w.controller().SetWriteDeadline(time.Time{}) // it fails only on a closed connection
	}
}

func isRegularFile(r io.Reader) bool {
	file, is := r.(fs.File)
	if !is {
		return false
	}
	info, err := file.Stat()
	return err == nil && info.Mode().IsRegular()
}
