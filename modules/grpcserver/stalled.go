package grpcserver

import (
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// stallWatch finds a client that has stopped taking replies. It looks at a connection a few
// times in each write timeout, so that calls and writes pay for no timer of their own.
//
// A client can stall in three ways. If it leaves a stream unread, the handler blocks in its
// send, and that call is ended. If it leaves the replies of finished calls unread, or does not
// read its socket, they stay in memory, and the connection is closed.
type stallWatch struct {
	calls atomic.Int64 // whose handlers are running

	mu      sync.Mutex // guards the rest
	timer   *time.Timer
	stopped bool
	streams map[*stream]*progress
	writes  progress
	replies progress
}

// checksPerTimeout is how many checks in a row must find no progress.
const checksPerTimeout = 4

// progress follows a count that grows whenever something is delivered.
type progress struct {
	count  uint64
	checks int // in a row at which something was waiting, and the count was the same
}

func (p *progress) hasStalled(count uint64, waiting bool) bool {
	if count != p.count || !waiting {
		p.count, p.checks = count, 0
	}
	if waiting {
		p.checks++
	}
	return p.checks > checksPerTimeout
}

func (w *followedConn) watchForStalls() {
	w.stalls.mu.Lock()
	defer w.stalls.mu.Unlock()
	if !w.stalls.stopped {
		w.stalls.timer = time.AfterFunc(w.gen.config.WriteTimeout/checksPerTimeout, w.checkForStalls)
	}
}

func (w *followedConn) checkForStalls() {
	w.mu.Lock()
	writes, writing, replyFrames, open := w.writes, w.writing, w.replyFrames, int64(len(w.open))
	w.mu.Unlock()

	s := &w.stalls
	var stalled []*stream
	s.mu.Lock()
	socketUnread := s.writes.hasStalled(writes, writing)
	repliesUnread := s.replies.hasStalled(replyFrames, open > s.calls.Load())
	for st, p := range s.streams {
		if sends := st.sends.Load(); p.hasStalled(sends, sends%2 == 1) {
			stalled = append(stalled, st)
			delete(s.streams, st)
		}
	}
	s.mu.Unlock()

	limiter := w.gen.server.limiter
	if socketUnread || repliesUnread {
		limiter.CountStalled()
		w.raw.Close() // below TLS, whose own Close would wait to write an alert
		return
	}
	for _, st := range stalled {
		limiter.CountStalled()
		st.call.abort(status.Errorf(codes.DeadlineExceeded, "the client took no message within %s.write-timeout", w.gen.config.Name))
	}
	w.watchForStalls()
}

func (s *stallWatch) add(st *stream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.streams == nil {
		s.streams = map[*stream]*progress{}
	}
	s.streams[st] = &progress{}
}

func (s *stallWatch) remove(st *stream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.streams, st)
}

func (s *stallWatch) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
	s.timer.Stop()
}
