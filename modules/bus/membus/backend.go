package membus

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"sync"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
)

// Backend is a [bus.Backend] in memory.
type Backend struct{ config *config.Live[Config] }

// New returns a backend for [bus.New]. A zero field of c means its default.
func New(c Config) *Backend {
	c.MaxMessageSize = cmp.Or(c.MaxMessageSize, defaultMaxMessageSize)
	return newLive(config.Fixed(c))
}

func newLive(live *config.Live[Config]) *Backend { return &Backend{live} }

// Durable reports false.
func (*Backend) Durable() bool { return false }

// Open returns an empty broker.
func (b *Backend) Open(context.Context, bus.Setup) (bus.Conn, error) {
	return &broker{config: b.config, feeds: map[*feed]bool{}, requests: map[string]chan bus.Message{}}, nil
}

// sharedBlock bounds the memory that one small message can keep alive.
const sharedBlock = 2048

type broker struct {
	config *config.Live[Config]

	mu       sync.RWMutex // guards the rest
	root     node
	feeds    map[*feed]bool
	requests map[string]chan bus.Message // by reply subject
}

func (b *broker) Publish(_ context.Context, m bus.Message) error {
	_, err := b.send(m)
	return err
}

// send reports whether anyone was there to receive m.
func (b *broker) send(m bus.Message) (bool, error) {
	if size, limit := m.Size(), int(b.config.Current().MaxMessageSize); size > limit {
		return false, fmt.Errorf("%w: %d bytes, and membus.max-message-size is %d", bus.ErrTooLarge, size, limit)
	}
	var room [16]*feed
	b.mu.RLock()
	defer b.mu.RUnlock()
	receivers := oneOfEachGroup(b.root.match(m.Subject, room[:0]))
	var copies []byte
	own, size := m, len(m.Data)
	for i, f := range receivers {
		// Small copies are separate parts of one allocation.
		if len(copies) == 0 {
			copies = bytes.Repeat(m.Data, min(len(receivers)-i, 1+sharedBlock/(len(m.Data)+1)))
		}
		own.Data, own.Header, copies = copies[:size:size], m.Header.Clone(), copies[size:]
		f.inbox.Put(own, nil)
	}
	if answer := b.requests[m.Subject]; answer != nil {
		m.Data, m.Header = bytes.Clone(m.Data), m.Header.Clone()
		select {
		case answer <- m:
		default: // only the first counts
		}
	}
	return len(receivers) > 0, nil
}

func (b *broker) Request(ctx context.Context, m bus.Message) (bus.Message, error) {
	m.ReplyTo = "_INBOX." + rand.Text()
	answer := make(chan bus.Message, 1)
	b.mu.Lock()
	b.requests[m.ReplyTo] = answer
	b.mu.Unlock()
	defer func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.requests, m.ReplyTo)
	}()
	if heard, err := b.send(m); !heard {
		return bus.Message{}, cmp.Or(err, bus.ErrNoResponders)
	}
	select {
	case m := <-answer:
		return m, nil
	case <-ctx.Done():
		return bus.Message{}, ctx.Err()
	}
}

func (b *broker) Subscribe(_ context.Context, spec bus.Spec, inbox *bus.Inbox) (bus.Feed, error) {
	f := &feed{broker: b, pattern: spec.Subject, group: spec.Group, inbox: inbox}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.root.add(f.pattern, f)
	b.feeds[f] = true
	return f, nil
}

func (b *broker) Close(context.Context) error {
	b.mu.RLock()
	defer b.mu.RUnlock()
	for f := range b.feeds {
		f.inbox.Fail(fmt.Errorf("the bus has stopped: %w", lifecycle.ErrUnavailable))
	}
	return nil
}

type feed struct {
	broker         *broker
	pattern, group string
	inbox          *bus.Inbox
	index          int // among the feeds of its node
}

func (f *feed) Stop(context.Context) {
	f.broker.mu.Lock()
	defer f.broker.mu.Unlock()
	f.broker.root.remove(f.pattern, f)
	delete(f.broker.feeds, f)
}

func (*feed) Paused() bool                { return false }
func (*feed) Lag() int64                  { return 0 }
func (*feed) Close(context.Context) error { return nil }
