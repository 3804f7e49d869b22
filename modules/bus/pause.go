package bus

import (
	"context"
	"fmt"

	"github.com/keelson/keelson/lifecycle"
)

// Pause stops the delivery of a durable subscription's messages to every process, until
// [Bus.Resume]. It need not be attached here. Messages that a process has already fetched are
// still handled. The pause is kept on the broker, so it outlasts restarts, and it degrades the
// processes that have the subscription.
func (b *Bus) Pause(ctx context.Context, name string) error { return b.setPaused(ctx, name, true) }

// Resume ends a [Bus.Pause].
func (b *Bus) Resume(ctx context.Context, name string) error { return b.setPaused(ctx, name, false) }

func (b *Bus) setPaused(ctx context.Context, name string, paused bool) error {
	return withName(name, b.withStore(ctx, func(store Store) error {
		exists := false
		for _, stream := range b.streams {
			found, err := store.SetPaused(ctx, stream.Name, name, paused)
			if err != nil {
				return err
			}
			exists = exists || found
		}
		if !exists {
			return fmt.Errorf("no durable subscription has this name: %w", lifecycle.ErrNotFound)
		}
		return nil
	}))
}
