// Package bussource is a chain source that follows a subscription on the bus.
package bussource

import (
	"context"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/chain"
)

// Subscription is [New] as a constructor, for [chain.Module].
func Subscription(name, subject string, opts ...bus.Option) func(*bus.Bus) chain.Source[bus.Message] {
	return func(b *bus.Bus) chain.Source[bus.Message] { return New(b, name, subject, opts...) }
}

// New returns a source of the messages of a subscription, as [bus.Bus.Consume] takes
// it. A subscription has no state to read first, so the chain is warm as soon as it is
// connected. A durable message is acknowledged only when it has left the last plugin,
// and is delivered again if a plugin fails first.
func New(b *bus.Bus, name, subject string, opts ...bus.Option) chain.Source[bus.Message] {
	return chain.SourceFunc[bus.Message](func(ctx context.Context, feed *chain.Feed[bus.Message]) error {
		opened := func() {
			feed.Raise(chain.Connected)
			feed.Raise(chain.Swept)
		}
		// A handler's context outlives ctx, so what the bus has buffered still enters.
		emit := func(ctx context.Context, m bus.Message) error {
			if err := feed.Emit(ctx, m); err != nil || m.Sequence == 0 { // it is not durable
				return err
			}
			return feed.Flush(ctx)
		}
		feed.SetPing(func(ctx context.Context) error { return ping(ctx, b) })
		return b.Consume(ctx, name, subject, bus.HandlerFunc(emit), opened, opts...)
	})
}

// ping opens a listener, which takes a round trip to the broker and publishes nothing.
func ping(ctx context.Context, b *bus.Bus) error {
	listener, err := b.Listen(ctx, "_INBOX.keelson.ping")
	if err == nil {
		listener.Close()
	}
	return err
}
