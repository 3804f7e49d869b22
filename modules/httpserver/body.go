package httpserver

import (
	"errors"
	"io"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"time"
)

// body is a request's, within the size limit. The read timeout bounds each wait for
// more of it, so an upload may take any time, and so may its handler between reads.
type body struct {
	io.ReadCloser
	x           *exchange
	unread      atomic.Bool  // there may be more to come
	whole       atomic.Bool  // it has been read to its end
	ownDeadline atomic.Bool  // the handler has set one
	streaming   atomic.Bool  // it is a stream of messages, so silence is no fault
	users       atomic.Int32 // calls of Read and Close that are under way
	over        atomic.Bool  // the HTTP/1 handler has returned
	refusal     atomic.Int32 // the status that its error deserves, if it is one of our limits
}

// isMessageStream reports whether the body is a stream in the protocol of gRPC or
// Connect, whose client may be silent between two messages for any time.
func isMessageStream(r *http.Request) bool {
	if r.ContentLength >= 0 {
		return false
	}
	kind := r.Header.Get("Content-Type")
	return strings.HasPrefix(kind, "application/grpc") || strings.HasPrefix(kind, "application/connect+")
}

func (b *body) Read(p []byte) (int, error) {
	defer b.users.Add(-1)
	if !b.enter() {
		return 0, http.ErrBodyReadAfterClose
	}
	armed := b.arm(0)
	n, err := b.ReadCloser.Read(p)
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		b.refusal.Store(http.StatusRequestEntityTooLarge)
	} else if errors.Is(err, os.ErrDeadlineExceeded) {
		b.refusal.Store(http.StatusRequestTimeout)
		b.unread.Store(false)
		return n, err // the deadline stays, so that nothing else waits for this client
	} else if err != nil {
		if errors.Is(err, io.EOF) {
			b.whole.Store(true)
		}
		b.unread.Store(false)
	}
	b.disarm(armed)
	return n, err
}

// Close may read what is left.
func (b *body) Close() error {
	defer b.users.Add(-1)
	if !b.enter() {
		return nil
	}
	defer b.disarm(b.arm(0))
	return b.ReadCloser.Close()
}

// enter counts a user first, so that either it sees over or retire sees it.
func (b *body) enter() bool {
	b.users.Add(1)
	return !b.over.Load()
}

// retire leaves the body to net/http, and reports whether a goroutine still waits for it.
func (b *body) retire() (awaited bool) {
	b.over.Store(true)
	return b.unread.Load() && b.users.Load() > 0
}

// arm bounds the reads that follow, at most so long after. A deadline must not outlast
// them: once the body is over, net/http takes its expiry for a client that has left.
func (b *body) arm(after time.Duration) bool {
	if !b.unread.Load() || b.ownDeadline.Load() || b.streaming.Load() {
		return false
	}
	armed := b.x.reply.setReadDeadline(time.Now().Add(after + b.x.pipeline.config.ReadTimeout))
	b.disarm(b.streaming.Load()) // it may have become a stream meanwhile
	return armed
}

// stream lifts the read timeout, also from a read that is under way.
func (b *body) stream() { b.disarm(b.unread.Load() && !b.streaming.Swap(true)) }

func (b *body) disarm(armed bool) {
	if armed && !b.ownDeadline.Load() {
		b.x.reply.setReadDeadline(time.Time{})
	}
}
