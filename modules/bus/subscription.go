package bus

import (
	"cmp"
	"container/list"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
)

// subscription is what lasts from an attach to its detach. Each call of Run opens it anew.
type subscription struct {
	options
	bus        *Bus
	handler    Handler
	set        string
	supervised bool
	place      *list.Element
	detached   atomic.Bool
	counters   counters
	pooled     *counters    // also counted, if it has no metric series of its own
	quietUntil atomic.Int64 // no line is logged before then, in Unix nanoseconds

	mu        sync.Mutex // guards the rest, and Reopened
	changed   chan struct{}
	running   bool
	run       *run  // set while it is open
	failure   error // what the latest Run returned
	loss      error // why it gave up or was abandoned
	lastError string
}

func (b *Bus) newSubscription(set, name, subject string, h Handler, opts []Option) (*subscription, error) {
	if err := checkName(name); err != nil {
		return nil, err
	}
	if f, isFunc := h.(HandlerFunc); h == nil || isFunc && f == nil {
		return nil, fmt.Errorf("%w handler: it is nil", ErrInvalid)
	}
	if set != "" {
		name = set + "/" + name
	}
	o, err := b.resolve(name, subject, opts)
	return &subscription{options: o, bus: b, handler: h, set: set, supervised: true}, err
}

// family is the name of its set, or else its own.
func (s *subscription) family() string { return cmp.Or(s.set, s.Name) }

// Run opens the subscription and handles messages until ctx ends or it is lost.
func (s *subscription) Run(ctx context.Context, ready func()) (err error) {
	var spec Spec
	s.update(func() { s.running, s.failure, s.loss, spec = true, nil, nil, s.Spec })
	defer func() {
		if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			err = nil
		}
		if err != nil {
			s.noteError(errorText(err))
		}
		s.update(func() { s.running, s.run, s.failure = false, nil, err })
	}()
	if s.detached.Load() { // awaitStop may have returned already
		<-ctx.Done()
		return nil
	}
	r, err := s.open(ctx, spec)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.close()) }()
	ready()
	s.update(func() { s.run, s.Reopened = r, true })
	return r.pump()
}

// lost is told by the supervisor that it has given up on the subscription.
func (s *subscription) lost(err error) {
	s.noteError(errorText(err))
	s.update(func() { s.loss = err })
	if s.onFailure != nil {
		s.onFailure(err)
	}
}

func (s *subscription) gaveUp() bool {
	child, attached := s.bus.children.Child(s.Name)
	return s.supervised && attached && (child.State == lifecycle.Failed || child.State == lifecycle.Abandoned)
}

func (s *subscription) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}

// await reports whether done, which it calls under the lock, came to hold before ctx
// ended or giveWay was closed.
func (s *subscription) await(ctx context.Context, giveWay <-chan struct{}, done func() bool) bool {
	for {
		s.mu.Lock()
		if done() {
			s.mu.Unlock()
			return true
		}
		if s.changed == nil {
			s.changed = make(chan struct{})
		}
		changed := s.changed
		s.mu.Unlock()
		select {
		case <-changed:
		case <-giveWay:
			return false
		case <-ctx.Done():
			return false
		}
	}
}

// awaitStop waits for a subscription that has been detached.
func (s *subscription) awaitStop(ctx context.Context) error {
	if r := runOf(ctx); r != nil && r.subscription == s {
		return nil
	}
	var err error
	wasRunning := false
	if !s.await(ctx, nil, func() bool {
		if wasRunning = wasRunning || s.running; wasRunning {
			err = cmp.Or(s.loss, s.failure)
		}
		return !s.running || s.loss != nil
	}) {
		return fmt.Errorf("still stopping: %w", ctx.Err())
	}
	return err
}

func (s *subscription) count(what outcome, n int64) {
	s.counters.n[what].Add(n)
	if s.pooled != nil {
		s.pooled.n[what].Add(n)
	}
}

func (s *subscription) noteError(text string) {
	now := time.Now().UnixNano()
	s.mu.Lock()
	s.lastError = text
	s.mu.Unlock()
	s.counters.lastError.Store(now)
	if s.pooled != nil {
		s.pooled.lastError.Store(now)
	}
}

// logEvery spaces a subscription's log lines; its counters miss nothing.
const logEvery = time.Second

// logger returns nil if the subscription has logged too recently.
func (s *subscription) logger() *zap.Logger {
	now, until := time.Now().UnixNano(), s.quietUntil.Load()
	if now < until || !s.quietUntil.CompareAndSwap(until, now+int64(logEvery)) {
		return nil
	}
	return s.bus.log.With(zap.String("subscription", s.Name))
}

func (s *subscription) discard(n int64, why string) {
	s.count(discarded, n)
	s.noteError("discarded: " + why)
	if log := s.logger(); log != nil {
		log.Warn("discarding messages: "+why, zap.Int64("discarded", s.counters.n[discarded].Load()))
	}
}

func unavailable(err error) bool { return errors.Is(err, lifecycle.ErrUnavailable) }
