package natsbus

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

const (
	// tryLimit bounds one try of a request that is safe to repeat. A cluster that is
	// electing a leader does not answer at all.
	tryLimit = 3 * time.Second
	// maxConsumerRequests bounds the consumers that are opened or checked at once, since a
	// server drops requests when thousands queue.
	maxConsumerRequests = 16
)

// link is the client's current connection to the broker. In this package, conn is the backend.
type link = natsclient.Conn

// conn is one generation of the backend, which outlasts any one connection.
type conn struct {
	bus.Setup
	client           *natsclient.Client
	config           *config.Live[Config]
	streams          map[string]*stream // fixed once open
	consumerRequests chan struct{}      // holds one value for each consumer that is being opened or checked
	feedCount        atomic.Int64
	budget           *budget
	router           atomic.Pointer[router]
	letterCounts     letterCounts
	leases           leases
	delays           delays
	roster           *roster
	lock             *changeLock

	consumersMu sync.Mutex         // guards consumers
	consumers   map[*consumer]bool // those that are open or opening

	burstInboxMu sync.Mutex // guards burstInbox
	burstInbox   *burstInbox

	ctx        context.Context // ends at Close
	end        context.CancelFunc
	background sync.WaitGroup

	mu      sync.Mutex // guards intakes, and what each has seen of the link
	intakes map[*intake]bool
}

// Close leaves what is buffered to the client, whose stop sends or reports it.
func (c *conn) Close(ctx context.Context) error {
	c.end()
	c.background.Wait()
	c.savePositions(ctx)
	c.roster.leave(ctx)
	for _, s := range c.streams {
		s.showDisagreement("")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for in := range c.intakes {
		in.inbox.Fail(fmt.Errorf("the bus has stopped: %w", lifecycle.ErrUnavailable))
	}
	return nil
}

func (c *conn) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, limited := ctx.Deadline(); limited {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, c.Timeout())
}

// use calls f, which must not wait, with a connection that is up.
func (c *conn) use(ctx context.Context, f func(*link) error) error {
	if !c.client.Connected() {
		var cancel context.CancelFunc
		ctx, cancel = c.bounded(ctx)
		defer cancel()
	}
	return c.client.Use(ctx, f)
}

// try makes a request, which ends at the limit, if not zero, or when the link is lost.
func (c *conn) try(ctx context.Context, limit time.Duration, f func(context.Context, *link) error) error {
	if limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, limit)
		defer cancel()
	}
	var answer error
	err := c.client.WhileConnected(ctx, func(ctx context.Context, l *link) error {
		answer = f(ctx, l)
		return answer
	})
	if apiError(answer) != nil { // it stands even if the link was lost just after
		return answer
	}
	return err
}

// call repeats a request for as long as its failure may pass, within ctx or else the timeout.
func (c *conn) call(ctx context.Context, f func(context.Context, *link) error) error {
	return c.repeat(ctx, func(ctx context.Context) error { return c.try(ctx, tryLimit, f) })
}

// repeat is call for work that makes its own tries.
func (c *conn) repeat(ctx context.Context, f func(context.Context) error) error {
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	for n := 1; ; n++ {
		err := f(ctx)
		if !temporary(err) {
			return err
		}
		if !backOff(ctx, n) {
			return gaveUp(ctx, err)
		}
	}
}

// followLink tells the feeds of each outage.
func (c *conn) followLink() {
	for {
		c.mu.Lock()
		state := c.client.State()
		for in := range c.intakes {
			in.follow(state)
		}
		c.mu.Unlock()
		select {
		case <-state.Changed():
		case <-c.ctx.Done():
			return
		}
	}
}

func (c *conn) track(in *intake) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.intakes[in] = true
	c.feedCount.Store(int64(len(c.intakes)))
	in.follow(c.client.State())
}

func (c *conn) untrack(in *intake) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.intakes, in)
	c.feedCount.Store(int64(len(c.intakes)))
}
