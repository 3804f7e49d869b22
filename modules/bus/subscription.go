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

// subscription is what lasts from an attach to its detach. It is a service, and each call of
// its Run is a [generation]. Unless Consume runs it, it is a child of Bus.children, which is
// the only record of its state.
type subscription struct {
	options
	bus        *Bus
	handler    Handler
	set        string // the name of its set, if it is in one
	supervised bool

	// The table's lock guards these.
	place     *list.Element
	awaitStop func(context.Context) error // set once it is detached

	current    atomic.Pointer[generation] // set while it is open
	wasOpen    atomic.Bool
	detached   atomic.Bool
	counters   counters
	pooled     *counters    // also counted, if it has no metric series of its own
	quietUntil atomic.Int64 // no line is logged before then, in Unix nanoseconds

	mu        sync.Mutex // guards lastError
	lastError string
}

func (b *Bus) newSubscription(set, name, subject string, h Handler, opts []Option) (*subscription, error) {
	if err := checkName(name); err != nil {
		return nil, err
	}
	f, isFunc := h.(HandlerFunc)
	if h == nil || isFunc && f == nil {
		return nil, fmt.Errorf("%w handler: it is nil", ErrInvalid)
	}
	if set != "" {
		name = set + "/" + name
	}
	o, err := b.resolve(name, subject, opts)
	return &subscription{options: o, bus: b, handler: h, set: set, supervised: true}, err
}

// setOrName is the name of its set, or else its own.
func (s *subscription) setOrName() string { return cmp.Or(s.set, s.Name) }

// Run opens the subscription and handles messages until ctx ends or it is lost.
func (s *subscription) Run(ctx context.Context, ready func()) (err error) {
	defer func() {
		if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			err = nil
		}
		if err != nil {
			s.noteError(errorText(err))
		}
	}()
	g, err := s.open(ctx)
	if err != nil {
		return err
	}
	s.wasOpen.Store(true)
	s.current.Store(g)
	defer s.current.CompareAndSwap(g, nil) // one that was abandoned may have a successor by now
	defer func() { err = errors.Join(err, g.close()) }()
	ready()
	return g.readInbox()
}

// reportLoss is called by the supervisor when it gives up on the subscription or abandons it.
func (s *subscription) reportLoss(err error) {
	s.noteError(errorText(err))
	if s.onFailure != nil {
		s.onFailure(err)
	}
}

func (s *subscription) gaveUp() bool {
	child, attached := s.bus.children.Child(s.Name)
	return s.supervised && attached && isLost(child.State)
}

func isLost(state lifecycle.State) bool {
	return state == lifecycle.Failed || state == lifecycle.Abandoned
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

// logEvery is the least time between a subscription's log lines. Its counters miss nothing.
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
