package logsink

import (
	"bytes"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxQueued bounds the bytes that wait for a blocked log during a stop.
	maxQueued = 8 << 20
	// maxFlush bounds the wait for a log that is being read, but slowly.
	maxFlush = 2 * time.Second
)

// Sink writes the lines of a log to a file such as stderr. While the program runs, Write
// returns when its line is written, so a slow reader slows the program and nothing is
// lost. Once the stop has begun, Write only queues the line.
type Sink struct {
	file    *os.File
	regular bool // a regular file has no reader to wait for

	queue   Queue
	queued  atomic.Int64 // bytes
	dropped atomic.Int64 // lines

	mu       sync.Mutex    // guards stopping
	stopping chan struct{} // closed during a stop
}

// New returns a sink that writes to file.
func New(file *os.File) *Sink {
	info, err := file.Stat()
	return &Sink{file: file, regular: err == nil && info.Mode().IsRegular(), stopping: make(chan struct{})}
}

// SetStopping says whether the program is stopping. If it is, the calls of Write that
// are waiting return.
func (s *Sink) SetStopping(stopping bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch was := isClosed(s.stopping); {
	case stopping && !was:
		close(s.stopping)
	case !stopping && was:
		s.stopping = make(chan struct{})
	}
}

// Write writes one line. It reports no error from a pipe or a terminal, since a logger
// could only report that to the same place.
func (s *Sink) Write(line []byte) (int, error) {
	if s.regular {
		return s.file.Write(line)
	}
	s.mu.Lock()
	stopping := s.stopping
	s.mu.Unlock()
	if isClosed(stopping) && s.queued.Load() > maxQueued {
		s.dropped.Add(1)
		return len(line), nil
	}

	line = bytes.Clone(line) // the caller reuses it
	s.queued.Add(int64(len(line)))
	written := s.queue.Add(func() {
		if isClosed(stopping) {
			SurviveClosedOutput()
		}
		_, _ = s.file.Write(line)
		s.queued.Add(-int64(len(line)))
	})
	select {
	case <-written:
	case <-stopping:
	}
	return len(line), nil
}

// Sync waits for the lines that are queued, unless the log is blocked.
func (s *Sink) Sync() error {
	if s.queued.Load() > 0 {
		s.queue.Do(func() {}, maxFlush)
	}
	return nil
}

// Dropped returns how many lines did not fit in the queue since it was last called.
func (s *Sink) Dropped() int64 { return s.dropped.Swap(0) }

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
