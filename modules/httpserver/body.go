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

// body is a request's body, within the size limit. The read timeout bounds each wait for
// more of it. So an upload may take any time in all, and so may its handler between reads.
type body struct {
	io.ReadCloser
	x               *exchange
	unread          atomic.Bool  // there may be more to come
	whole           atomic.Bool  // it has been read to its end
	ownDeadline     atomic.Bool  // the handler has set a read deadline, which replaces the timeout
	streaming       atomic.Bool  // it is a stream of messages, so the client may be silent
	users           atomic.Int32 // calls of Read and Close that are under way
	handlerReturned atomic.Bool  // set only for HTTP/1
	read            atomic.Int64 // bytes so far
	refusal         atomic.Int32 // the status to answer with, if a read has passed one of our limits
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
	return b.readReserved(p)
}

func (b *body) readInTime(p []byte) (int, error) {
	limited := b.startTimeout(0)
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
	if limited {
		b.stopTimeout()
	}
	return n, err
}

// Close has the timeout too, since net/http may read what is left of the body.
func (b *body) Close() error {
	defer b.users.Add(-1)
	if !b.enter() {
		return nil
	}
	if b.startTimeout(0) {
		defer b.stopTimeout()
	}
	return b.ReadCloser.Close()
}

// enter reports whether the body may still be used. It counts the user before it looks,
// so that either it sees that the handler has returned, or finish sees the user.
func (b *body) enter() bool {
	b.users.Add(1)
	return !b.handlerReturned.Load()
}

// finish leaves the body to net/http, and reports whether a goroutine is still reading it.
func (b *body) finish() (beingRead bool) {
	b.handlerReturned.Store(true)
	return b.unread.Load() && b.users.Load() > 0
}

// startTimeout sets a deadline of the read timeout plus extra, if one applies, and reports
// whether it has. The deadline must be cleared after the read: once the body has ended,
// net/http takes a deadline that expires for a client that has left.
func (b *body) startTimeout(extra time.Duration) bool {
	if !b.unread.Load() || b.ownDeadline.Load() || b.streaming.Load() {
		return false
	}
	started := b.x.reply.setReadDeadline(time.Now().Add(extra + b.x.pipeline.config.ReadTimeout))
	if b.streaming.Load() { // another goroutine has made it a stream meanwhile
		b.stopTimeout()
	}
	return started
}

func (b *body) stopTimeout() {
	if !b.ownDeadline.Load() {
		b.x.reply.setReadDeadline(time.Time{})
	}
}

// makeStream lifts the read timeout, also from a read that is under way.
func (b *body) makeStream() {
	if b.unread.Load() && !b.streaming.Swap(true) {
		b.stopTimeout()
	}
}
