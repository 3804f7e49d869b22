package natsbus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

// Backend is a [bus.Backend] on NATS.
type Backend struct {
	client *natsclient.Client
	config Config
}

// New returns a backend for [bus.New]. The client is registered before the bus.
func New(client *natsclient.Client, config Config) *Backend { return &Backend{client, config} }

// Durable reports true. The server needs JetStream only if streams are declared.
func (*Backend) Durable() bool { return true }

// Open declares the streams, for which it waits for the broker and for its cluster.
func (b *Backend) Open(ctx context.Context, setup bus.Setup) (bus.Conn, error) {
	c := &conn{
		Setup: setup, client: b.client, groupCommit: b.config.GroupCommit, budget: newBudget(),
		streams: map[string]*stream{}, intakes: map[*intake]bool{}, turns: make(chan struct{}, mostDeclaring),
	}
	streams := setup.Streams
	if len(streams) > 0 {
		streams = append(slices.Clone(streams),
			bus.StreamConfig{Name: deadStream, Subjects: []string{deadPrefix + ">", dataPrefix + ">"}},
			bus.StreamConfig{Name: triesStream, Subjects: []string{triesPrefix + ">"}, MaxAge: triesLast})
	}
	for _, config := range streams {
		if err := c.declare(ctx, config); err != nil {
			return nil, err
		}
	}
	c.ctx, c.end = context.WithCancel(context.WithoutCancel(ctx))
	c.background.Go(c.followLink)
	c.background.Go(c.keepStreams)
	return c, nil
}

func (c *conn) declare(ctx context.Context, config bus.StreamConfig) error {
	if c.streams[config.Name] != nil {
		return fmt.Errorf("stream %s: the name is reserved for the bus", config.Name)
	}
	s := &stream{StreamConfig: config, conn: c}
	s.commits.stream, s.commits.enough = s, make(chan struct{}, 1)
	s.headroom.turn = make(chan struct{}, 1)
	c.streams[s.Name] = s
	for {
		err := c.call(ctx, func(ctx context.Context, l *link) error {
			err := s.declare(ctx, l.JetStream)
			if unheard(err) { // only this request tells a server without JetStream from a busy one
				if _, why := l.JetStream.AccountInfo(ctx); why != nil {
					return why
				}
			}
			return err
		})
		switch {
		case err == nil:
			return nil
		case errors.Is(err, jetstream.ErrJetStreamNotEnabled), errors.Is(err, jetstream.ErrJetStreamNotEnabledForAccount):
			return fmt.Errorf("stream %s: %w (an embedded server needs --nats.store-dir)", s.Name, err)
		case ctx.Err() != nil, !errors.Is(err, lifecycle.ErrUnavailable):
			return fmt.Errorf("stream %s: %w", s.Name, err)
		}
		c.Log.Warn("waiting for JetStream", zap.String("stream", s.Name), zap.Error(err))
	}
}

// keepEvery is how soon a stream that nobody is using is found to be deleted.
const keepEvery = 3 * time.Second

func (c *conn) keepStreams() {
	for len(c.streams) > 0 {
		select {
		case <-time.After(keepEvery):
		case <-c.ctx.Done():
			return
		}
		for _, s := range c.streams {
			s.repair(c.ctx)
		}
	}
}
