package lifecycle

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
)

// Handle is a stable reference to a value that each generation of a service builds
// anew, such as a connection. Constructors can be given it before the service has
// run, and its users wait while the service restarts.
//
// The service is registered with [Provides], calls Publish before ready, and calls
// Withdraw before it tears the value down. The zero Handle is ready to use.
type Handle[T any] struct {
	provider atomic.Pointer[unit]
	current  atomic.Pointer[slot[T]]

	mu        sync.Mutex // guards the rest, and the changes of current
	leased    []*slot[T] // earlier values that may still have leases
	published notifier
}

// AnyHandle is a *[Handle] of any type.
type AnyHandle interface{ bind(*unit) }

func (h *Handle[T]) bind(u *unit) { h.provider.Store(u) }

// slot is one published value.
type slot[T any] struct {
	value     T
	publisher *generation   // nil if published outside any service
	leases    atomic.Int64  // plus withdrawn, once it is
	idle      chan struct{} // closed once it is withdrawn and has no leases
	closeIdle sync.Once
}

// withdrawn is added to a slot's count of leases, so that taking a lease and finding
// out whether that is still allowed are one atomic step.
const withdrawn = 1 << 62

func (s *slot[T]) release() {
	if s.leases.Add(-1) == withdrawn {
		s.closeIdle.Do(func() { close(s.idle) })
	}
}

// belongsTo reports whether caller may withdraw the slot. A generation that has ended
// may touch only its own values, and a live one does not wait for those of the ended.
func (s *slot[T]) belongsTo(caller *generation) bool {
	return caller == nil || caller == s.publisher || !caller.hasEnded() && !s.publisher.hasEnded()
}

// Lease is the use of a handle's value. Until it is released, the provider's
// Withdraw waits.
type Lease[T any] struct{ slot *slot[T] }

// Value returns the leased value.
func (l Lease[T]) Value() T { return l.slot.value }

// Release ends the lease. It must be called exactly once.
func (l Lease[T]) Release() { l.slot.release() }

// Publish makes v the handle's value until Withdraw, the next Publish, or the end of
// the generation of ctx. Withdraw also waits for the leases of a value that v replaces.
func (h *Handle[T]) Publish(ctx context.Context, v T) {
	g := generationOf(ctx)
	h.mu.Lock()
	defer h.mu.Unlock()
	if g.hasEnded() {
		return
	}
	if g != nil {
		h.bind(g.unit)
	}
	h.replace(&slot[T]{value: v, publisher: g, idle: make(chan struct{})})
	h.published.notify()
}

// replace makes next, which may be nil, the current slot. It needs h.mu.
func (h *Handle[T]) replace(next *slot[T]) {
	old := h.current.Swap(next)
	if old != nil {
		old.leases.Add(withdrawn + 1)
		old.release()
		h.leased = append(h.leased, old)
	}
	h.leased = slices.DeleteFunc(h.leased, func(s *slot[T]) bool { return isClosed(s.idle) })
}

// Withdraw makes new users wait for the next Publish, and returns when every lease
// has been released, or with an error when ctx, usually a [StopContext], ends. It never
// removes what a later generation than that of ctx has published.
func (h *Handle[T]) Withdraw(ctx context.Context) error {
	caller := generationOf(ctx)
	h.mu.Lock()
	current := h.current.Load()
	if current != nil && current.belongsTo(caller) {
		h.replace(nil)
	}
	own := slices.DeleteFunc(slices.Clone(h.leased), func(s *slot[T]) bool { return !s.belongsTo(caller) })
	h.mu.Unlock()

	var held int64
	for _, s := range own {
		select {
		case <-s.idle:
		case <-ctx.Done():
		}
		if !isClosed(s.idle) {
			held += s.leases.Load() - withdrawn
		}
	}
	if held > 0 {
		return fmt.Errorf("%d leases are still held: %w", held, ctx.Err())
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
		if caller.hasEnded() {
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
	s := h.current.Load()
	if s == nil || s.publisher.hasEnded() {
		return nil
	}
	return s
}

// wait returns nil when something has changed, so that there may be a value now.
func (h *Handle[T]) wait(ctx context.Context, caller *generation) error {
	h.mu.Lock()
	published := h.published.next()
	h.mu.Unlock()
	provider := h.provider.Load()
	providerChanged, serviceChanged, never := watchProvider(provider, caller)
	if h.live() != nil {
		return nil
	}
	if never != "" {
		return neverPublished(never)
	}
	if caller != nil && caller.unit != provider {
		caller.handleWaits.Add(1)
		defer caller.handleWaits.Add(-1)
	}
	select {
	case <-published:
	case <-providerChanged:
	case <-serviceChanged:
	case <-ctx.Done():
		if caller != nil && caller.ctx.Err() != nil { // the caller is being stopped, which is not the provider's fault
			return ctx.Err()
		}
		return fmt.Errorf("%w: %w", ErrUnavailable, ctx.Err())
	}
	return nil
}

// watchProvider returns channels for the next change of the provider and, if that is a
// child, of the controller's service above it. It also says why the provider will never
// publish for this caller, if that is so.
func watchProvider(provider *unit, caller *generation) (providerChanged, serviceChanged <-chan struct{}, never string) {
	if provider == nil && caller == nil {
		return nil, nil, "it has not been registered or started"
	}
	for u := provider; u != nil && never == ""; u = u.layer.host() {
		u.mu.Lock()
		serviceChanged = u.changes.next()
		if u.state.lost() || u.state == stateDone {
			never = "it is " + u.state.public().String()
		} else {
			never = u.layer.whyNeverUp(caller)
		}
		u.mu.Unlock()
		if u == provider {
			providerChanged = serviceChanged
		}
	}
	return providerChanged, serviceChanged, never
}

func (h *Handle[T]) refusal(caller *generation, err error) error {
	user, provider := "the caller", fmt.Sprintf("the provider of %T", h)
	if caller != nil {
		user = caller.path()
	}
	u := h.provider.Load()
	if u != nil {
		provider = u.name
	}
	return fmt.Errorf("%s cannot use %s: %w", user, provider, err)
}

// neverPublished is the reason why a wait for a handle's value could never end.
type neverPublished string

func (e neverPublished) Error() string      { return string(e) }
func (neverPublished) Is(target error) bool { return target == ErrStopped }
