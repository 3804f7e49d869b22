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
)

// reconnectWait is how long a stop waits for a lost broker when there is something to send.
const reconnectWait = 2 * time.Second

// session is one [Conn], with the handlers that report on it.
type session struct {
	client      *Client
	config      Config
	files       string        // what the credential and TLS files held
	closed      chan struct{} // closed after the last handler has run
	reconnected chan struct{}

	mu      sync.Mutex // guards the rest, and orders this session's changes of state
	conn    *Conn
	active  bool
	problem error // why the broker is out of reach, and nil while connected
}

// dial makes one attempt to connect. The session reports nothing until it is activated.
func (c *Client) dial(ctx context.Context, cfg Config) (*session, error) {
	s := &session{client: c, config: cfg, closed: make(chan struct{}), reconnected: make(chan struct{}, 1)}
	s.files = cfg.fileContents() // before they are used, so that no change is missed
	options, err := c.options(ctx, cfg)
	if err != nil {
		return nil, err
	}
	s.mu.Lock() // the handlers wait for conn
	defer s.mu.Unlock()
	nc, err := nats.Connect(string(cfg.URL), append(options,
		nats.DisconnectErrHandler(s.onDisconnect),
		nats.ReconnectErrHandler(s.onDisconnect),
		nats.ReconnectHandler(s.onReconnect),
		nats.ErrorHandler(s.onError),
		nats.ClosedHandler(func(*nats.Conn) { close(s.closed) }),
	)...)
	if errors.Is(err, nats.ErrNoServers) { // what nats.go makes of that one cause
		err = fmt.Errorf("%w (connection refused)", err)
	}
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", cfg.broker(), err)
	}
	js, err := newJetStream(nc, cfg.Domain)
	if err != nil {
		nc.Close()
		return nil, err
	}
	s.conn = &Conn{NATS: nc, JetStream: js, done: make(chan struct{})}
	s.conn.refusals.log = c.log
	return s, nil
}

// activate makes this session's state the client's.
func (s *session) activate() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.active = true
	s.report()
}

// report gives the client this session's state. The caller holds mu.
func (s *session) report() {
	if s.problem == nil {
		s.client.setState(s.conn, nil)
		return
	}
	s.client.setState(s.conn, fmt.Errorf("lost the connection to %s: %w", s.config.broker(), s.problem))
}

// deactivate stops this session from changing the client's state.
func (s *session) deactivate() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.active = false
	s.conn.retiring.Store(true)
}

func newJetStream(nc *nats.Conn, domain string) (jetstream.JetStream, error) {
	if domain == "" {
		return jetstream.New(nc)
	}
	return jetstream.NewWithDomain(nc, domain)
}

// onDisconnect logs the loss of the broker, and then each new way in which a broker refuses us.
func (s *session) onDisconnect(_ *nats.Conn, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	err = cmp.Or(err, io.EOF)
	if s.conn != nil {
		s.conn.refusals.forget()
	}
	if s.problem != nil && (outOfReach(err) || s.problem.Error() == err.Error()) {
		return
	}
	s.problem = err
	if s.active {
		s.client.log.Warn("lost the broker; reconnecting", zap.String("broker", s.config.broker()), zap.Error(err))
		s.report()
	}
}

func (s *session) onReconnect(nc *nats.Conn) {
	select {
	case s.reconnected <- struct{}{}:
	default:
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.problem = nil
	if s.active {
		s.client.log.Info("reconnected", zap.String("server", nc.ConnectedServerName()))
		s.report()
	}
}

// onError logs what nats.go has no caller to tell, such as a slow consumer's losses, and
// passes refusals on to the connection's users.
func (s *session) onError(_ *nats.Conn, sub *nats.Subscription, err error) {
	fields := []zap.Field{zap.Error(err)}
	if sub != nil {
		fields = append(fields, zap.String("subject", sub.Subject))
	}
	s.client.log.Warn("connection error", fields...)
	s.mu.Lock()
	conn := s.conn
	s.mu.Unlock()
	if conn == nil {
		return
	}
	if refusal := conn.asRefusal(err); refusal != nil {
		conn.refusals.report(refusal)
	}
}

// withdraw takes the connection from its users, and waits for their leases.
func (s *session) withdraw(ctx context.Context) error {
	close(s.conn.done)
	return s.client.handle.Withdraw(ctx)
}

// retire is withdraw for a connection that no other follows.
func (s *session) retire(ctx context.Context, cause error) error {
	s.deactivate()
	s.client.setState(nil, cause)
	return s.withdraw(ctx)
}

// drain lets the subscriptions finish what they have received, and sends what is unsent.
func (s *session) drain(ctx context.Context) error {
	nc := s.conn.NATS
	waiting, cancel := context.WithTimeout(ctx, reconnectWait)
	defer cancel()
	// Drain would drop the buffer of a connection that is reconnecting.
	for nc.IsReconnecting() {
		unsent, _ := nc.Buffered()
		if unsent <= 0 {
			return nil
		}
		select {
		case <-s.reconnected:
		case <-waiting.Done():
			return fmt.Errorf("%d bytes published since the link was lost were never sent: %w", unsent, ErrDisconnected)
		}
	}
	before := nc.LastError()
	if err := nc.Drain(); err != nil {
		return fmt.Errorf("the last messages may not have been sent: %w", err)
	}
	go pingUntilClosed(nc)
	select {
	case <-s.closed:
	case <-ctx.Done():
		return fmt.Errorf("the drain did not finish, with %d subscriptions left, so the last messages may not have been handled or sent: %w", nc.NumSubscriptions(), ctx.Err())
	}
	if err := nc.LastError(); err != nil && !errors.Is(err, before) {
		return fmt.Errorf("the last messages may not have been sent: %w", err)
	}
	return nil
}

func (s *session) close() {
	s.conn.NATS.Close()
	s.conn.JetStream.CleanupPublisher()
}
