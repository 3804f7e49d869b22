package natsbus

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
)

// maxUnacknowledged bounds a consumer's messages that are held or await a retry, in all
// processes together, unless the server allows fewer.
const maxUnacknowledged = 1_000_000

// consumer is this process's part in the JetStream consumer of a durable subscription, which
// it shares with other replicas and perhaps with another version of the program.
type consumer struct {
	conn     *conn
	stream   *stream
	spec     bus.Spec
	name     string      // on the server
	given    declaration // see declared
	openedAt time.Time
	open     context.Context // ends at close, and with it any check
	end      context.CancelFunc

	latest atomic.Pointer[jetstream.ConsumerInfo]
	mode   atomic.Pointer[deliveryMode] // set if the subscription has OrderBy
	// asks says that the other replicas should announce how they declare this subscription.
	asks atomic.Bool
	// checkSoon asks for the consumer to be read again without waiting for its turn.
	checkSoon atomic.Bool
	// leftover says that a work queue has delivered a message that the consumer no longer matches.
	leftover    atomic.Bool
	passedOver  atomic.Int64 // messages dropped from the consumer with their subject, and not yet reported
	redelivered atomic.Uint64
	puller      atomic.Pointer[puller] // the latest, if there has been one

	mu        sync.Mutex // lets one check run at a time, and guards the rest
	released  bool
	checked   time.Time
	agreement agreement
	tracking  tracking
	expiry    expiry
	stranded  uint64 // the sequence of a message that the last check found skipped
}

// openConsumer makes the consumer of a durable subscription exist and deliver what the
// subscription declares. It keeps the consumer's position, and whatever other replicas need.
func (c *conn) openConsumer(ctx context.Context, spec bus.Spec) (*consumer, error) {
	m := &consumer{conn: c, stream: c.streams[spec.Stream], spec: spec, name: consumerName(spec.Name), given: declarationOf(spec), openedAt: time.Now()}
	m.open, m.end = context.WithCancel(c.ctx)
	m.mu.Lock()
	defer m.mu.Unlock()
	c.setOpen(m, true) // before it waits, so that one announcement answers for all that open together
	select {
	case c.consumerRequests <- struct{}{}:
		defer func() { <-c.consumerRequests }()
	case <-ctx.Done():
		m.release()
		return nil, ctx.Err()
	}
	err := c.repeat(ctx, m.declare)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		m.stream.repair(ctx)
		c.streams[triesStream].repair(ctx)
		err = c.repeat(ctx, m.declare)
	}
	if err != nil {
		m.release()
		return nil, fmt.Errorf("consumer %s of stream %s: %w", m.name, spec.Stream, m.explainOverlap(err))
	}
	m.checked = time.Now()
	m.review(c.roster.view.Load())
	return m, nil
}

func (m *consumer) declare(ctx context.Context) error {
	view, err := m.answer(ctx)
	if err != nil {
		return err
	}
	if err := m.conn.try(ctx, tryLimit, func(ctx context.Context, l *link) error { return m.findOrCreate(ctx, l, view) }); err != nil {
		return err
	}
	info := m.latest.Load()
	if info.Config.AckPolicy != jetstream.AckExplicitPolicy {
		return fmt.Errorf("it exists with the policy %v, which would lose messages: use another name", info.Config.AckPolicy)
	}
	// A replica that holds the lock may have read the roster before this one answered.
	beingSettled := view.locked && view.asksAbout(m.given.declarationKey)
	if beingSettled || m.needsUpdate(view) {
		return m.conn.lock.change(ctx, m.update)
	}
	return nil
}

// answer returns the roster, on which this subscription is announced if anyone asks about it.
func (m *consumer) answer(ctx context.Context) (*rosterView, error) {
	began := time.Now()
	view, err := m.conn.roster.recent(ctx)
	if err != nil || !view.asksAbout(m.given.declarationKey) {
		return view, err
	}
	if announced, _ := view.own.find(m.given.declarationKey); announced.agreesWith(m.declared()) {
		return view, nil
	}
	return m.conn.roster.readSince(ctx, began)
}

func (m *consumer) findOrCreate(ctx context.Context, l *link, view *rosterView) error {
	r, err := m.read(ctx, l, m.openedAt)
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		if m.spec.Reopened {
			m.conn.Warn(m.spec.Name, "its consumer was deleted on the server; it is being recreated, and may replay messages that were handled")
		}
		blank := jetstream.ConsumerConfig{Metadata: map[string]string{metadataFormat: "2"}}
		r.info, err = m.put(ctx, l, createConsumer, blank, m.needed(view, m.ownTerms()))
		if errors.Is(err, jetstream.ErrConsumerExists) { // another replica was first
			return errBeingCreated
		}
	}
	if err != nil {
		return err
	}
	if m.latest.Swap(r.info) == nil {
		m.begin(r)
		_ = m.resume(ctx, l) // each check tries again
	}
	return nil
}

// needsUpdate reports whether the consumer, as it was last read, is not what it should be now.
func (m *consumer) needsUpdate(view *rosterView) bool {
	have := m.latest.Load().Config
	return !reflect.DeepEqual(m.configFor(have, m.target(view)), have)
}

// update reads the consumer and makes it what it should be. It runs under the lock.
func (m *consumer) update(ctx context.Context, l *link, view *rosterView) error {
	before, err := consumerInfo(ctx, l, m.spec.Stream, m.name)
	if err != nil {
		return err
	}
	m.latest.Store(before)
	m.agreement.lockErr = view.err
	if !m.needsUpdate(view) {
		return nil
	}
	want := m.target(view)
	after, err := m.put(ctx, l, updateConsumer, noteDropped(before, want.subjects), want)
	if err != nil {
		return err
	}
	m.latest.Store(after)
	m.afterUpdate(ctx, l, before, after)
	return nil
}

// put creates or updates the consumer. It learns a limit on unacknowledged messages from the
// server's refusal, since no request tells the limits of the server, account and stream together.
func (m *consumer) put(ctx context.Context, l *link, put func(context.Context, *link, string, jetstream.ConsumerConfig) (*jetstream.ConsumerInfo, error),
	have jetstream.ConsumerConfig, want terms,
) (*jetstream.ConsumerInfo, error) {
	for {
		config := m.configFor(have, want)
		info, err := put(ctx, l, m.spec.Stream, config)
		if !hasCode(err, codeAckPendingLimit) {
			return info, err
		}
		description := apiError(err).Description
		limit, parseErr := strconv.Atoi(description[strings.LastIndex(description, " ")+1:])
		if parseErr != nil || limit < 1 || limit >= config.MaxAckPending {
			return nil, err
		}
		m.stream.maxAckPending.Store(int64(limit))
	}
}

// configFor sets what the bus relies on. It counts deliveries and spaces retries itself,
// since the server drops a message that has reached MaxDeliver.
func (m *consumer) configFor(config jetstream.ConsumerConfig, t terms) jetstream.ConsumerConfig {
	config.Durable, config.FilterSubject, config.FilterSubjects = m.name, "", t.subjects
	if len(t.subjects) == 1 {
		config.FilterSubject, config.FilterSubjects = t.subjects[0], nil
	}
	config.AckPolicy, config.AckWait, config.HeadersOnly = jetstream.AckExplicitPolicy, t.ackWait, false
	config.MaxDeliver, config.BackOff, config.MaxAckPending = -1, nil, int(m.stream.maxAckPending.Load())
	if t.order == totalOrder {
		config.MaxAckPending = 1
	}
	config.Metadata = maps.Clone(config.Metadata)
	delete(config.Metadata, metadataOrder)
	if t.order == keyOrder {
		config.Metadata = withEntry(config.Metadata, metadataOrder, "key")
	}
	return config
}

// close ends this process's part. unsettled says that messages may be left unacknowledged.
func (m *consumer) close(ctx context.Context, unsettled bool) {
	m.end()
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.released {
		m.recordAtClose(ctx, unsettled)
		m.release()
	}
}

func (m *consumer) release() {
	m.released = true
	m.end()
	m.conn.setOpen(m, false)
	m.conn.Disagree(m.spec.Stream, m.spec.Name, "")
	for _, kind := range []string{problemUpdate, problemSubjects, problemRewind, problemPaused} {
		m.conn.Problem(m.spec.Name, kind, "")
	}
}

func (c *conn) setOpen(m *consumer, open bool) {
	c.consumersMu.Lock()
	defer c.consumersMu.Unlock()
	if open {
		c.consumers[m] = true
	} else {
		delete(c.consumers, m)
	}
}

func (c *conn) openConsumers() []*consumer {
	c.consumersMu.Lock()
	defer c.consumersMu.Unlock()
	return slices.Collect(maps.Keys(c.consumers))
}

func (c *conn) Forget(ctx context.Context, stream, subscription string) error {
	name := consumerName(subscription)
	err := c.call(ctx, func(ctx context.Context, l *link) error { return deleteConsumer(ctx, l, stream, name) })
	if s := c.streams[stream]; s != nil && err == nil {
		s.positions.put(name, position{})
	}
	return err
}

func gone(err error) bool {
	return errors.Is(err, jetstream.ErrConsumerNotFound) || errors.Is(err, jetstream.ErrStreamNotFound)
}
