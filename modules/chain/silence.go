package chain

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

const (
	paused = -1

	pingTimeout     = 3 * time.Second
	minPingInterval = 100 * time.Millisecond // between two pings, however short the limit
)

// silence is the liveness check. A [probes.Heartbeat] would not do, because it fails by the
// clock alone. A remote server that hangs also sends nothing, long before the source notices,
// and restarting this program would not help with that.
type silence struct {
	gate  *probes.Gate
	limit atomic.Int64 // a time.Duration, which each generation sets
	epoch time.Time
	since atomic.Int64 // the latest event, in nanoseconds after epoch; or paused
	ping  atomic.Pointer[func(context.Context) error]
}

// begin starts the clock anew.
func (s *silence) begin() {
	if s.limit.Load() > 0 {
		s.since.Store(int64(time.Since(s.epoch)))
		s.gate.Open()
	}
}

// extend starts the clock anew, unless it is paused.
func (s *silence) extend() {
	if since := s.since.Load(); since != paused && s.since.CompareAndSwap(since, int64(time.Since(s.epoch))) {
		s.gate.Open()
	}
}

func (s *silence) pause() {
	s.since.Store(paused)
	s.gate.Open()
}

// watch keeps the check up to date until ctx ends. After that the check always passes.
func (s *silence) watch(ctx context.Context) {
	defer s.gate.Open()
	limit := time.Duration(s.limit.Load())
	for wait := limit; limit > 0; wait = s.update(ctx, limit) {
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return
		}
	}
}

// update sets the gate, and returns how long to wait before the next look.
func (s *silence) update(ctx context.Context, limit time.Duration) time.Duration {
	since := s.since.Load()
	left := limit - (time.Since(s.epoch) - time.Duration(since))
	switch {
	case since == paused:
	case left > 0:
		return left
	case !s.remoteAnswers(ctx):
		s.gate.Open()
	case s.since.Load() == since:
		s.gate.Close(fmt.Sprintf("silent for more than %v", limit))
		if s.since.Load() != since { // an event or a pause came while the gate was being closed
			s.gate.Open()
		}
	}
	if s.since.Load() != since {
		return 0
	}
	return max(limit, minPingInterval)
}

// remoteAnswers pings the remote server. Without a ping it assumes that the server answers.
func (s *silence) remoteAnswers(ctx context.Context) bool {
	ping := s.ping.Load()
	if ping == nil {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	select {
	case err := <-lifecycle.Go(func() error { return (*ping)(ctx) }):
		return err == nil
	case <-ctx.Done():
		return false
	}
}
