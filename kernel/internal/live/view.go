package live

import (
	"context"
	"reflect"
)

// View is a section as a T: its whole struct, or something derived from that.
type View[T any] struct {
	section *Section
	derive  func(any) T // nil for the whole struct
}

// Whole returns the view of a section's struct.
func Whole[T any](section *Section) *View[T] { return &View[T]{section: section} }

// Derive returns the view of what f makes of another view.
func Derive[T, U any](from *View[T], f func(T) U) *View[U] {
	return &View[U]{section: from.section, derive: func(value any) U { return f(from.of(value)) }}
}

func (v *View[T]) of(value any) T {
	if v.derive != nil {
		return v.derive(value)
	}
	whole, _ := value.(T)
	return whole
}

// Current returns the value in force.
func (v *View[T]) Current() T { return v.of(*v.section.current.Load()) }

// Get returns the value in force, and records that the service of ctx depends on it.
func (v *View[T]) Get(ctx context.Context) T { return v.of(*v.section.read(ctx, v)) }

func (v *View[T]) differs(a, b *any) bool {
	return a != b && (v.derive == nil || !reflect.DeepEqual(v.derive(*a), v.derive(*b)))
}

// Settled returns a channel that is closed when no reload is under way.
func (v *View[T]) Settled() <-chan struct{} { return v.section.settled() }

// FreezeIf keeps the section as it is for as long as the condition holds for its new values.
func (v *View[T]) FreezeIf(condition func(next T) bool) {
	if store := v.section.store; store != nil {
		store.mu.Lock()
		defer store.mu.Unlock()
		v.section.frozenFor = append(v.section.frozenFor, func(next any) bool { return condition(v.of(next)) })
	}
}
