package serving

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// Server is one generation of a protocol's server. Only Serve is required.
type Server struct {
	// Serve accepts from the listener until that fails, as it does when the drain begins.
	// Connections must outlive its return. It is called for each socket, on a goroutine
	// of its own.
	Serve func(net.Listener) error
	// StopAccepting ends any other way for calls to arrive. It is called once Serve has
	// returned, and the next generation waits for it.
	StopAccepting func()
	// Shutdown asks the peers to leave when their calls are over, as grpc's GracefulStop
	// does. It may wait for that.
	Shutdown func()
	// Close releases what is left, after the connections have been closed.
	Close func()
	// InFlight names the calls that are running, for the error about those that never return.
	InFlight func() string
}

// Run is one generation of a service. It binds the socket unless it is kept, serves what
// build returns, calls ready, and drains when ctx ends or serving fails.
//
// Calls that are cancelled at the drain's deadline are logged. Only those that do not
// return even then make an error.
func (l *Listener) Run(ctx context.Context, ready func(), build func(*Generation) (Server, error)) error {
	if err := l.claim(); err != nil {
		return err
	}
	defer l.unclaim(ctx)
	g, err := l.newGeneration(ctx)
	if err != nil {
		return err
	}
	current, earlier, err := l.open(g.config)
	if err == nil {
		err = g.build(build)
	}
	if err != nil {
		g.end()
		return err
	}
	l.certificates = g.certificates
	l.announce(ctx, current)

	failure := l.serve(ctx, ready, g, current, earlier)
	if g.server.StopAccepting != nil {
		g.server.StopAccepting()
	}
	if g.service.Err() == nil {
		l.drainInBackground(ctx, g)
		return failure
	}
	l.mu.Lock()
	l.closeAll() // so that new connections are refused, and do not wait in the backlog
	l.mu.Unlock()
	return errors.Join(failure, l.drainForGood(ctx, g))
}

// backlogTime is how long a generation that has moved to a new address delays its start,
// to take the connections that are waiting at the old one.
const backlogTime = 50 * time.Millisecond

// serve accepts until ctx ends or a socket fails. When it returns, the generation knows
// every connection that it will ever have.
func (l *Listener) serve(ctx context.Context, ready func(), g *Generation, current, earlier []*socket) (failure error) {
	stopped := make(chan *acceptor)
	accepting := map[*acceptor]bool{}
	start := func(s *socket) {
		a := newAcceptor(g, s)
		accepting[a] = true
		go probes.Guard(func() error { return g.server.Serve(a) }, func(err error) {
			a.result = err
			stopped <- a
		})
	}
	for _, s := range current {
		s.tls = g.config.TLS
		start(s)
	}
	for _, s := range earlier {
		if s.tls == g.config.TLS { // or the old address might be served with weaker protection
			start(s)
		}
	}
	var reloaded <-chan struct{}
	if len(earlier) > 0 {
		time.Sleep(backlogTime)
		reloaded = l.config.Settled()
	}
	ready()

	for failure == nil && ctx.Err() == nil {
		select {
		case <-reloaded: // and it was not rolled back, or ctx would have ended first
			reloaded = nil
			for _, s := range earlier {
				l.close(s)
			}
		case a := <-stopped:
			delete(accepting, a)
			if !slices.Contains(earlier, a.socket) {
				failure = fmt.Errorf("serving %s: %w", formatAddress(a.Addr()), cmp.Or(a.result, net.ErrClosed))
				lifecycle.Fail(ctx, failure) // this also gives the drain its deadline
			}
		case <-ctx.Done():
		}
	}

	for a := range accepting {
		a.Close()
	}
	for range len(accepting) {
		if panicked, is := errors.AsType[*lifecycle.PanicError]((<-stopped).result); is && failure == nil {
			failure = panicked
		}
	}
	for _, s := range slices.Concat(earlier, current) {
		if s.broken.Load() {
			l.close(s)
		}
	}
	return failure
}

// drainInBackground lets the calls of g finish while the next generation serves. They
// have as long as Run would have had, or less if the service then stops for good.
func (l *Listener) drainInBackground(ctx context.Context, g *Generation) {
	deadline, _ := lifecycle.StopContext(ctx).Deadline()
	g.beginDrain(deadline, g.config.RestartDrain)
	l.earlier = append(slices.DeleteFunc(l.earlier, (*Generation).isOver), g)
	go func() {
		defer g.end()
		if err := g.drain(lifecycle.StopContext(g.service)); err != nil {
			l.log.Error("the drain after a restart failed", zap.Error(err))
		}
	}()
}

// drainForGood drains the last generation, and waits for the earlier ones.
func (l *Listener) drainForGood(ctx context.Context, g *Generation) error {
	defer g.end()
	stop := lifecycle.StopContext(ctx)
	deadline, _ := stop.Deadline()
	g.beginDrain(deadline, g.config.StopDrain)
	errs := []error{g.drain(stop)}
	for _, earlier := range l.earlier {
		<-earlier.ended // its drain has the same deadline, or an earlier one
		errs = append(errs, earlier.stuckCalls())
	}
	l.earlier = nil
	return errors.Join(errs...)
}
