package bus

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/keelson/keelson/lifecycle"
)

// Subscribe attaches a subscription, and returns once it is open: whatever is published
// next reaches it. If it cannot open within ctx, or else bus.timeout, it is not attached.
// From then on it resumes after outages and restarts, until [Bus.Unsubscribe].
//
// Before the Workers phase, as in a constructor or a start hook, Subscribe returns at
// once and the subscription opens with that phase.
//
// A name in use is refused with lifecycle.ErrDuplicate, unless its owner has given up.
func (b *Bus) Subscribe(ctx context.Context, name, subject string, h Handler, opts ...Option) error {
	s, err := b.newSubscription("", name, subject, h, opts)
	if err != nil {
		return withName(name, err)
	}
	if _, err := b.attach(s); err != nil {
		return withName(name, err)
	}
	if err := b.awaitOpen(ctx, s); err != nil {
		b.detach(s)
		return withName(name, err)
	}
	return nil
}

// Unsubscribe detaches a subscription, and returns once its handlers have finished. If
// ctx ends first, the stop goes on. A handler that unsubscribes itself, with its own
// context, does not wait. A durable subscription keeps its position; see [Bus.Forget].
func (b *Bus) Unsubscribe(ctx context.Context, name string) error {
	s := b.table.find(name)
	if s == nil || !s.supervised {
		return withName(name, errNoSubscription)
	}
	b.detach(s)
	return withName(name, s.awaitDetached(ctx))
}

// Consume runs a subscription on the caller's goroutine, for one that supervises it by
// its own rule. It calls opened, if not nil, once whatever is published next will reach
// h. It returns nil when ctx ends, and an error as soon as the subscription is lost,
// which wraps lifecycle.ErrUnavailable if the broker or the bus went away. Either way,
// the handlers have finished.
func (b *Bus) Consume(ctx context.Context, name, subject string, h Handler, opened func(), opts ...Option) error {
	s, err := b.newSubscription("", name, subject, h, opts)
	if err != nil {
		return withName(name, err)
	}
	if s.needsSupervisor != "" {
		return withName(name, fmt.Errorf("%w option: %s does not apply to Consume", ErrInvalid, s.needsSupervisor))
	}
	s.supervised = false
	if _, err := b.attach(s); err != nil {
		return withName(name, err)
	}
	defer b.detach(s)
	if opened == nil {
		opened = func() {}
	}
	if err := s.Run(ctx, opened); err != nil && (ctx.Err() == nil || !errors.Is(err, ctx.Err())) {
		return withName(name, err)
	}
	return nil
}

// Forget deletes the position of a durable subscription that is not attached here, so
// that the name would start again from the first stored message. Its dead letters stay.
func (b *Bus) Forget(ctx context.Context, name string) error {
	if b.table.find(name) != nil {
		return withName(name, fmt.Errorf("unsubscribe before forgetting it: %w", lifecycle.ErrDuplicate))
	}
	return withName(name, b.withStore(ctx, func(store Store) error {
		for _, stream := range b.streams {
			if err := store.Forget(ctx, stream.Name, name); err != nil {
				return err
			}
		}
		return nil
	}))
}

var errNoSubscription = fmt.Errorf("it is not attached: %w", lifecycle.ErrNotFound)

// withName adds the subscription's name to an error, if there is one.
func withName(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("bus: subscription %.80q: %w", name, err)
}

// checkName reserves "/" for the members of sets, and "*" for the labels of pooled metrics.
func checkName(name string) error {
	bad := func(r rune) bool { return r == '/' || r == '*' || r == ' ' || !unicode.IsPrint(r) }
	if name == "" || len(name) > 255 || !utf8.ValidString(name) || strings.ContainsFunc(name, bad) {
		return invalid("name", name, errors.New(`a name is 1 to 255 bytes of text without spaces, "/" or "*"`))
	}
	return nil
}

// attach adds s, or else returns the subscription that has its name.
func (b *Bus) attach(s *subscription) (*subscription, error) {
	defer b.reportLettersOf(s.Name) // it needs the table's lock, so it runs after the unlock
	t := &b.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if old := t.byName[s.Name]; old != nil {
		if !old.gaveUp() {
			return old, lifecycle.ErrDuplicate
		}
		b.detachLocked(old)
	}
	t.insert(s)
	if !s.supervised {
		return s, nil
	}
	err := b.children.Attach(s.Name, s, lifecycle.Restart(s.restart), lifecycle.OnFailure(s.reportLoss), lifecycle.StopTimeout(s.stopTimeout))
	if err != nil {
		t.remove(s)
		return nil, err
	}
	return s, nil
}

// detach frees the name of s and begins its stop.
func (b *Bus) detach(s *subscription) {
	b.table.mu.Lock()
	defer b.table.mu.Unlock()
	b.detachLocked(s)
}

func (b *Bus) detachLocked(s *subscription) {
	if s.detached.Swap(true) {
		return
	}
	b.table.remove(s)
	if s.supervised {
		s.awaitStop = b.children.BeginDetach(s.Name)
	}
}

// awaitDetached follows detach, and waits for the handlers unless the caller is one of them.
func (s *subscription) awaitDetached(ctx context.Context) error {
	if g := generationOf(ctx); g != nil && g.subscription == s {
		return nil
	}
	return s.awaitStop(ctx)
}
