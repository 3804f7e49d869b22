package natsbus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

// Backend is a [bus.Backend] on NATS.
type Backend struct {
	client *natsclient.Client
	config *config.Live[Config]
}

// New returns a backend for [bus.New]. The client is registered before the bus.
func New(client *natsclient.Client, c Config) *Backend { return newLive(client, config.Fixed(c)) }

func newLive(client *natsclient.Client, live *config.Live[Config]) *Backend {
	return &Backend{client, live}
}

// Durable reports true. The server needs JetStream only if streams are declared.
func (*Backend) Durable() bool { return true }

// Open declares the streams, for which it waits for the broker and for its cluster.
func (b *Backend) Open(ctx context.Context, setup bus.Setup) (bus.Conn, error) {
	c := &conn{
		Setup: setup, client: b.client, config: b.config, budget: newBudget(),
		streams: map[string]*stream{}, intakes: map[*intake]bool{}, consumers: map[*consumer]bool{},
		consumerRequests: make(chan struct{}, maxConsumerRequests),
	}
	c.roster, c.leases.conn = newRoster(c), c
	c.lock = &changeLock{conn: c, turn: make(chan struct{}, 1)}
	c.ctx, c.end = context.WithCancel(context.WithoutCancel(ctx))
	if len(setup.Streams) > 0 {
		if err := c.declareStreams(ctx); err != nil {
			return nil, errors.Join(err, c.Close(context.WithoutCancel(ctx)))
		}
		c.background.Go(c.keepStreams)
		c.background.Go(c.keepConsumers)
		c.background.Go(c.keepPositions)
		c.background.Go(c.keepDelays)
	}
	c.background.Go(c.followLink)
	return c, nil
}

// declareStreams creates the streams that are missing, joins the roster, which is kept on one
// of them, and only then updates any. The program's come first, so that they get their share of
// the account before the bus's own do.
func (c *conn) declareStreams(ctx context.Context) error {
	var all []*stream
	for _, config := range append(slices.Clone(c.Streams),
		bus.StreamConfig{Name: deadStream, Subjects: []string{deadPrefix + ">", dataPrefix + ">"}},
		bus.StreamConfig{Name: triesStream, Subjects: []string{triesPrefix + ">"}, MaxAge: triesMaxAge},
		bus.StreamConfig{Name: delayedStream, Subjects: []string{delayedPrefix + ">"}, WorkQueue: true},
	) {
		if c.streams[config.Name] != nil {
			return fmt.Errorf("stream %s: the name is reserved for the bus", config.Name)
		}
		s := &stream{StreamConfig: config, conn: c, seen: map[streamLimits]time.Time{}}
		s.commits.stream, s.commits.enough = s, make(chan struct{}, 1)
		s.bursts.stream, s.bursts.enough, s.bursts.bursts = s, make(chan struct{}, 1), true
		s.headroom.turn = make(chan struct{}, 1)
		s.maxAckPending.Store(maxUnacknowledged)
		c.streams[s.Name] = s
		if s.Name != delayedStream { // the first delayed message creates that one
			all = append(all, s)
		}
	}
	for _, s := range all {
		if err := c.awaitJetStream(ctx, s, func(ctx context.Context) error { return c.try(ctx, tryLimit, s.establishOrExplain) }); err != nil {
			return err
		}
	}
	c.background.Go(c.roster.follow)
	c.background.Go(c.roster.keepEntry)
	for _, s := range all {
		err := c.awaitJetStream(ctx, s, func(ctx context.Context) error {
			view, err := c.roster.recent(ctx)
			if err == nil {
				err = s.reconcile(ctx, view)
			}
			if !gone(err) {
				return err
			}
			s.repair(ctx)
			c.streams[triesStream].repair(ctx)
			return errBeingCreated
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// awaitJetStream repeats a step of declaring a stream for as long as the start may take.
func (c *conn) awaitJetStream(ctx context.Context, s *stream, step func(context.Context) error) error {
	for {
		err := c.repeat(ctx, step)
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil, !errors.Is(err, lifecycle.ErrUnavailable):
			return fmt.Errorf("stream %s: %w", s.Name, err)
		}
		c.Log.Warn("waiting for JetStream", zap.String("stream", s.Name), zap.Error(err))
	}
}

// establishOrExplain is establish, with advice where the server's answer is not enough.
func (s *stream) establishOrExplain(ctx context.Context, l *link) error {
	err := s.establish(ctx, l)
	if s.isOwn() && hasCode(err, codeStreamLimit) {
		return fmt.Errorf("%w (the bus needs two streams besides the program's: %s and %s)", err, deadStream, triesStream)
	}
	if !noResponders(err) {
		return err
	}
	// Behind a leaf node, silence may only mean that the link to the hub is down.
	if domain := l.JetStream.Options().Domain; domain != "" {
		return fmt.Errorf("nothing answers for the JetStream domain %q (see --nats.domain): %w", domain, err)
	}
	// Only this request tells a server without JetStream from a busy one.
	if _, why := accountInfo(ctx, l); isAny(why, jetstream.ErrJetStreamNotEnabled, jetstream.ErrJetStreamNotEnabledForAccount) {
		return fmt.Errorf("%w (an embedded server needs --nats.store-dir, and a leaf node may need --nats.domain)", why)
	}
	return err
}

// keepEvery is how soon a stream that nobody is using is found to be deleted.
const keepEvery = 2 * time.Second

// keepStreams recreates what is deleted, and applies a limit once nothing is in its way.
func (c *conn) keepStreams() {
	for sleep(c.ctx, keepEvery) {
		for _, s := range c.streams {
			if s.Name == delayedStream && !c.delays.exists.Load() {
				continue
			}
			ctx, cancel := c.bounded(c.ctx)
			if view := c.roster.view.Load(); !view.failedForNow() {
				if err := s.reconcile(ctx, view); err != nil && !temporary(err) && !gone(err) {
					s.showDisagreement("it cannot be updated: " + err.Error())
				}
			}
			s.repair(ctx)
			cancel()
		}
	}
}
