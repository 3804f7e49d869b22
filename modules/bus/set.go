package bus

import (
	"context"
	"errors"
	"fmt"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus/internal/subjects"
)

// Set is a family of subscriptions, one for each key, such as a tenant. A key is one
// token of a subject, so that it can be put in one: it has no dot, wildcard, space or
// slash. Each member is named "<set>/<key>". A Set is safe for concurrent use.
type Set struct {
	bus   *Bus
	name  string
	build func(key string) (subject string, h Handler)
	opts  []Option
}

// Set returns the set with the given name, which starts empty. build gives the subject
// and the handler for a key, and opts apply to every member.
func (b *Bus) Set(name string, build func(key string) (subject string, h Handler), opts ...Option) *Set {
	return &Set{b, name, build, opts}
}

// Add attaches the member for key unless it is attached, and waits for it to be open as
// [Bus.Subscribe] does. If it fails to open, it stays in the set and keeps trying.
func (set *Set) Add(ctx context.Context, key string) error {
	s, err := set.attach(key)
	if err == nil {
		err = set.bus.awaitOpen(ctx, s)
	}
	return withName(set.member(key), err)
}

// Remove detaches the member for key, if there is one, as [Bus.Unsubscribe] does.
func (set *Set) Remove(ctx context.Context, key string) error {
	if err := set.bus.Unsubscribe(ctx, set.member(key)); !errors.Is(err, errNoSubscription) {
		return err
	}
	return nil
}

// Sync makes the members match keys, and replaces any that gave up. It waits for those
// that it detaches to stop, but not for those that it attaches to open. A bad key is
// reported, and does not keep the others from being synced.
func (set *Set) Sync(ctx context.Context, keys []string) error {
	wanted := make(map[string]bool, len(keys))
	for _, key := range keys {
		wanted[set.member(key)] = true
	}
	var leaving []*subscription
	for _, s := range set.bus.table.all() {
		if s.set != "" && s.set == set.name && !wanted[s.Name] {
			set.bus.detach(s)
			leaving = append(leaving, s)
		}
	}
	var first error
	failures := 0
	addFailure := func(name string, err error) {
		if err != nil {
			failures++
			if first == nil {
				first = withName(name, err)
			}
		}
	}
	for _, key := range keys {
		_, err := set.attach(key)
		addFailure(set.member(key), err)
	}
	for _, s := range leaving {
		addFailure(s.Name, s.awaitDetached(ctx))
	}
	if failures > 1 {
		return fmt.Errorf("%w (and %d more)", first, failures-1)
	}
	return first
}

func (set *Set) member(key string) string { return set.name + "/" + key }

func (set *Set) attach(key string) (*subscription, error) {
	if s := set.bus.table.find(set.member(key)); s != nil && !s.gaveUp() {
		return s, nil
	}
	if err := checkName(set.name); err != nil {
		return nil, err
	}
	if err := subjects.CheckToken(key); err != nil {
		return nil, invalid("key", key, err)
	}
	subject, h := set.build(key)
	s, err := set.bus.newSubscription(set.name, key, subject, h, set.opts)
	if err != nil {
		return nil, err
	}
	s, err = set.bus.attach(s)
	if !errors.Is(err, lifecycle.ErrDuplicate) {
		return s, err
	}
	return s, nil // another caller has just attached it
}
