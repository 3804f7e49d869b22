package natsclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
)

// lastChance is how long a stop waits for a lost broker when there is something to send.
const lastChance = 2 * time.Second

// Run is the service "nats". It is up once connected, or at once with StartUnready, and
// fails if the connection closes for good. Its stop waits for the leases, lets the
// subscriptions finish what they have received, and fails if anything was left unsent.
func (c *Client) Run(ctx context.Context, ready func()) error {
	if c.config.StartUnready {
		ready()
	}
	l := &link{client: c, closed: make(chan struct{}), reconnected: make(chan struct{}, 1)}
	if err := l.open(ctx); err != nil {
		return err
	}
	defer l.close()
	c.handle.Publish(ctx, l.conn)
	if !c.config.StartUnready {
		ready()
	}

	nc := l.conn.NATS
	select {
	case <-l.closed:
		err := fmt.Errorf("the connection to %s closed for good: %w", c.broker(), cmp.Or(nc.LastError(), nats.ErrConnectionClosed))
		// Nothing works on a closed connection, so its leases are not worth much of a wait.
		brief, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_ = l.retire(brief, err)
		return err
	case <-ctx.Done():
	}
	stop := lifecycle.StopContext(ctx)
	// Leases that are never released must leave time for the drain.
	leases := stop
	if deadline, ok := stop.Deadline(); ok {
		var cancel context.CancelFunc
		leases, cancel = context.WithTimeout(stop, time.Until(deadline)/2)
		defer cancel()
	}
	return errors.Join(l.retire(leases, context.Cause(ctx)), l.drain(stop))
}

// link is one generation's connection, and the handlers that report on it.
type link struct {
	client      *Client
	closed      chan struct{} // closed after the last handler has run
	reconnected chan struct{}

	mu      sync.Mutex // guards the rest, and orders this link's changes of state
	conn    *Conn
	retired bool
	problem string // the latest that was logged since the link was lost
}

func (l *link) open(ctx context.Context) error {
	l.mu.Lock() // the handlers wait for conn
	defer l.mu.Unlock()
	nc, err := l.client.connect(ctx,
		nats.DisconnectErrHandler(l.lost),
		nats.ReconnectErrHandler(l.lost),
		nats.ReconnectHandler(l.found),
		nats.ErrorHandler(l.failed),
		nats.ClosedHandler(func(*nats.Conn) { close(l.closed) }),
	)
	if err != nil {
		return err
	}
	js, err := newJetStream(nc, l.client.config.Domain)
	if err != nil {
		l.retired = true
		nc.Close()
		return err
	}
	l.conn = &Conn{NATS: nc, JetStream: js, done: make(chan struct{})}
	l.client.setState(l.conn, nil)
	return nil
}

func newJetStream(nc *nats.Conn, domain string) (jetstream.JetStream, error) {
	if domain == "" {
		return jetstream.New(nc)
	}
	return jetstream.NewWithDomain(nc, domain)
}

// lost logs the loss of the link, and then each new way in which a broker refuses us.
func (l *link) lost(_ *nats.Conn, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	err = cmp.Or(err, io.EOF)
	if l.conn != nil {
		l.conn.refusals.forget()
	}
	if l.retired || l.problem != "" && (outOfReach(err) || l.problem == err.Error()) {
		return
	}
	l.problem = err.Error()
	l.client.log.Warn("lost the broker; reconnecting", zap.String("broker", l.client.broker()), zap.Error(err))
	l.client.setState(l.conn, err)
}

func (l *link) found(nc *nats.Conn) {
	select {
	case l.reconnected <- struct{}{}:
	default:
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.retired {
		l.problem = ""
		l.client.log.Info("reconnected", zap.String("server", nc.ConnectedServerName()))
		l.client.setState(l.conn, nil)
	}
}

// failed logs what nats.go has no caller to tell, such as a slow consumer's losses, and
// passes refusals on to the connection's users.
func (l *link) failed(_ *nats.Conn, sub *nats.Subscription, err error) {
	fields := []zap.Field{zap.Error(err)}
	if sub != nil {
		fields = append(fields, zap.String("subject", sub.Subject))
	}
	l.client.log.Warn("connection error", fields...)
	l.mu.Lock()
	conn := l.conn
	l.mu.Unlock()
	if conn == nil {
		return
	}
	if refusal := conn.asRefusal(err); refusal != nil {
		conn.refusals.report(refusal)
	}
}

// retire takes the connection from its users, and waits for their leases.
func (l *link) retire(ctx context.Context, cause error) error {
	l.mu.Lock()
	l.retired = true
	l.client.setState(nil, cause)
	l.mu.Unlock()
	close(l.conn.done)
	return l.client.handle.Withdraw(ctx)
}

func (l *link) drain(ctx context.Context) error {
	nc := l.conn.NATS
	patience, cancel := context.WithTimeout(ctx, lastChance)
	defer cancel()
	// Drain would drop the buffer of a connection that is reconnecting.
	for nc.IsReconnecting() {
		unsent, _ := nc.Buffered()
		if unsent <= 0 {
			return nil
		}
		select {
		case <-l.reconnected:
		case <-patience.Done():
			return fmt.Errorf("%d bytes published since the link was lost were never sent: %w", unsent, ErrDisconnected)
		}
	}
	before := nc.LastError()
	if err := nc.Drain(); err != nil {
		return fmt.Errorf("the last messages may not have been sent: %w", err)
	}
	select {
	case <-l.closed:
	case <-ctx.Done():
		return fmt.Errorf("the drain did not finish, with %d subscriptions left, so the last messages may not have been handled or sent: %w", nc.NumSubscriptions(), ctx.Err())
	}
	if err := nc.LastError(); err != nil && !errors.Is(err, before) {
		return fmt.Errorf("the last messages may not have been sent: %w", err)
	}
	return nil
}

func (l *link) close() {
	l.conn.NATS.Close()
	l.conn.JetStream.CleanupPublisher()
}
