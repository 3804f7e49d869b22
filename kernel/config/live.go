package config

import (
	"context"

	"github.com/keelson/keelson/kernel/internal/live"
)

// Live is a section of the configuration that can change while the program runs.
// kernel.Config provides a *Live[T] beside the T, and [Fixed] makes one without the kernel.
//
// It is safe for concurrent use. All callers share the lists and maps in the values that it
// returns, and must not change them.
type Live[T any] live.View[T]

// Fixed returns a Live that always holds value, for tests and for use without the kernel.
func Fixed[T any](value T) *Live[T] { return (*Live[T])(live.Whole[T](live.Fixed(value))) }

// Derive returns a Live that holds what f makes of from. A service that calls its Get
// restarts only when that result changes, as [reflect.DeepEqual] sees it. f is called for
// every read, so it must be quick, and depend on nothing but its argument.
func Derive[T, U any](from *Live[T], f func(T) U) *Live[U] {
	return (*Live[U])(live.Derive((*live.View[T])(from), f))
}

// Get returns the values in force, for a service's Run to build on. The service or child
// that ctx belongs to is restarted when they change. If it then fails, or does not come up,
// the program returns to the last good values. Outside a service, Get is [Live.Current].
func (l *Live[T]) Get(ctx context.Context) T { return (*live.View[T])(l).Get(ctx) }

// Current returns the values in force, and causes no restart. It takes no lock and
// allocates nothing, so it can be called for each request.
func (l *Live[T]) Current() T { return (*live.View[T])(l).Current() }

// Settled returns a channel that is closed when the reload under way has ended, and any
// return to the last good values with it. It is closed already if there is no reload. A
// service can keep what the old values gave it, such as a socket, until then. It must call
// ready without waiting for the channel, because the reload waits for that.
func (l *Live[T]) Settled() <-chan struct{} { return (*live.View[T])(l).Settled() }

// Freeze makes every key of the section wait for a restart of the program. It is for a
// constructor that finds its module turned off, and so will never read a new value.
func (l *Live[T]) Freeze() { l.FreezeIf(func(T) bool { return true }) }

// FreezeIf is [Live.Freeze] for only some new values, such as those that would need other
// services than the program was built with. Each reload of the section calls the condition.
func (l *Live[T]) FreezeIf(condition func(next T) bool) { (*live.View[T])(l).FreezeIf(condition) }
