package lifecycle

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
)

// Handle is a stable reference to a value that each generation of a service builds
// anew, such as a connection. Constructors can be given it before the service has
// run, and its users ride out a restart by waiting.
//
// The service is registered with [Provides], calls Publish before ready, and calls
// Withdraw before it tears the value down. The zero Handle is ready to use.
type Handle[T any] struct {
	provider atomic.Pointer[unit]
	current  atomic.Pointer[slot[T]]

	mu        sync.Mutex // guards published
	published signal
}

// AnyHandle is a *[Handle] of any type.
type AnyHandle interface{ bind(*unit) }

func (h *Handle[T]) bind(u *unit) { h.provider.Store(u) }

// slot is one published value.
type slot[T any] struct {
	value  T
	gen    *generation  // nil if published outside any service
	leases atomic.Int64 // plus withdrawn, once it is
	idle   chan struct{}
	once   sync.Once
}

const withdrawn = 1 << 62

func (s *slot[T]) release() {
	if s.leases.Add(-1) == withdrawn {
		s.once.Do(func() { close(s.idle) })
	}
}

// Lease is the use of a handle's value. Until it is released, the provider's
// Withdraw waits.
type Lease[T any] struct{ slot *slot[T] }

// Value returns the leased value.
func (l Lease[T]) Value() T { return l.slot.value }

// Release ends the lease. It must be called exactly once.
func (l Lease[T]) Release() { l.slot.release() }

// Publish makes v the handle's value until Withdraw, or until the generation of
// ctx ends.
func (h *Handle[T]) Publish(ctx context.Context, v T) {
	g := generationOf(ctx)
	if g != nil {
		if g.ended.Load() {
			return
		}
		h.bind(g.unit)
	}
	h.current.Store(&slot[T]{value: v, gen: g, idle: make(chan struct{})})
	h.mu.Lock()
	defer h.mu.Unlock()
	h.published.notify()
}

// Withdraw makes new users wait for the next Publish, and returns when every lease
// has been released, or with an error when ctx, usually a [StopContext], ends.
func (h *Handle[T]) Withdraw(ctx context.Context) error {
	s := h.current.Load()
	if s == nil || !h.current.CompareAndSwap(s, nil) {
		return nil
	}
	s.leases.Add(withdrawn + 1)
	s.release()
	if u := h.provider.Load(); u != nil {
		u.mu.Lock()
		u.watched.notify()
		u.mu.Unlock()
	}
	select {
	case <-s.idle:
	case <-ctx.Done():
	}
	if !closed(s.idle) {
		return fmt.Errorf("%d leases are still held: %w", s.leases.Load()-withdrawn, ctx.Err())
	}
	return nil
}

// Use calls f with the value, under a lease. See [Handle.Acquire].
func (h *Handle[T]) Use(ctx context.Context, f func(T) error) error {
	lease, err := h.Acquire(ctx)
	if err != nil {
		return err
	}
	defer lease.Release()
	return f(lease.Value())
}

// Acquire leases the value, waiting within ctx while there is none; an error from
// that wait wraps [ErrUnavailable].
//
// It fails at once, naming both sides, with [ErrGenerationEnded] if ctx belongs to
// a generation that has ended, and with [ErrStopped] if the wait could never end:
// the provider has stopped for good or given up, the program has not started, or
// the provider does not start until the caller is up.
func (h *Handle[T]) Acquire(ctx context.Context) (Lease[T], error) {
	caller := generationOf(ctx)
	for {
		if caller != nil && caller.ended.Load() {
			return Lease[T]{}, h.refusal(caller, ErrGenerationEnded)
		}
		s := h.live()
		if s == nil {
			if err := h.wait(ctx, caller); err != nil {
				return Lease[T]{}, h.refusal(caller, err)
			}
			continue
		}
		if s.leases.Add(1) < withdrawn {
			return Lease[T]{s}, nil
		}
		s.release()
	}
}

func (h *Handle[T]) live() *slot[T] {
	if s := h.current.Load(); s != nil && (s.gen == nil || !s.gen.ended.Load()) {
		return s
	}
	return nil
}

// wait returns nil when it is worth looking again.
func (h *Handle[T]) wait(ctx context.Context, caller *generation) error {
	h.mu.Lock()
	published := h.published.next()
	h.mu.Unlock()
	changes, never := prospects(h.provider.Load(), caller)
	if h.live() != nil {
		return nil
	}
	if never != "" {
		return hopeless(never)
	}
	if caller != nil {
		caller.waits.Add(1)
		defer caller.waits.Add(-1)
	}
	select {
	case <-published:
	case <-changes[0]:
	case <-changes[1]:
	case <-ctx.Done():
		if caller != nil && caller.ctx.Err() != nil { // the caller is being stopped: nobody's fault
			return ctx.Err()
		}
		return fmt.Errorf("%w: %w", ErrUnavailable, ctx.Err())
	}
	return nil
}

// prospects returns channels for the next change of the provider and of the
// controller's service above it, and why it will never publish for this caller.
func prospects(provider *unit, caller *generation) (changes [2]<-chan struct{}, never string) {
	if provider == nil {
		if caller == nil {
			never = "it has not been registered or started"
		}
		return changes, never
	}
	for u, i := provider, 0; u != nil && never == ""; i = 1 {
		u.mu.Lock()
		changes[i], never = u.watched.next(), u.whyNeverFor(caller)
		u.mu.Unlock()
		above, nested := u.layer.(*Supervisor)
		if !nested {
			break
		}
		u = above.host.Load()
	}
	return changes, never
}

func (u *unit) whyNeverFor(caller *generation) string {
	switch {
	case u.state.lost(), u.state == Done:
		return "it is " + u.state.String()
	case u.state == Pending && caller != nil && caller.unit.group == u.group && u.node != nil && !caller.unit.node.passed:
		if phase := caller.unit.spec.phase; u.spec.phase > phase {
			return fmt.Sprintf("it starts in phase %v, which waits for phase %v", u.spec.phase, phase)
		}
		if u.findNeed(false, func(need *unit) bool { return need == caller.unit }) != nil {
			return "it does not start until " + caller.unit.name + " is up"
		}
	}
	return u.layer.whyNever(u)
}

func (h *Handle[T]) refusal(caller *generation, err error) error {
	who, whom := "the caller", fmt.Sprintf("the provider of %T", h)
	if caller != nil {
		who = caller.scope.path(caller.unit.name)
	}
	if u := h.provider.Load(); u != nil {
		whom = u.name
	}
	return fmt.Errorf("%s cannot use %s: %w", who, whom, err)
}

// hopeless is a wait that could never end.
type hopeless string

func (h hopeless) Error() string      { return string(h) }
func (hopeless) Is(target error) bool { return target == ErrStopped }
