package natsclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
)

// newSettingsWait is how long a broker that a reload names may take to be reached. The
// program has no broker meanwhile, so a mistyped address must be given up quickly.
const newSettingsWait = time.Second

// Run is the service "nats". It is up once connected, or at once with StartUnready, and
// fails if the connection closes for good. Its stop waits for the leases, lets the
// subscriptions finish what they have received, and fails if anything was left unsent.
// It is restarted when the settings of the connection change.
func (c *Client) Run(ctx context.Context, ready func()) error {
	cfg := c.connection.Get(ctx)
	// A reload returns to the last good settings only if new ones fail before ready.
	untried := c.worked != nil && *c.worked != cfg && c.reloading()
	readyEarly := cfg.StartUnready && !untried
	if readyEarly {
		ready()
	}
	s, err := c.connect(ctx, cfg, untried)
	if err != nil {
		return err
	}
	defer func() { s.close() }()
	c.worked = &cfg
	s.activate()
	c.handle.Publish(ctx, s.conn)
	if !readyEarly {
		ready()
	}

	files := newFileWatch(c)
	defer files.stop()
	for {
		select {
		case <-files.ticker.C:
			if next := files.redial(ctx, s); next != nil {
				c.replace(ctx, s, next)
				s = next
			}
		case <-s.closed:
			return s.fail(ctx)
		case <-ctx.Done():
			return s.stop(ctx)
		}
	}
}

func (c *Client) reloading() bool {
	select {
	case <-c.connection.Settled():
		return false
	default:
		return true
	}
}

// connect waits for the broker. A refusal, such as of the credentials, ends the wait.
func (c *Client) connect(ctx context.Context, cfg Config, untried bool) (*session, error) {
	began := time.Now()
	for attempt := 1; ; attempt++ {
		s, err := c.dial(ctx, cfg)
		if err == nil || !outOfReach(err) || untried && time.Since(began) > newSettingsWait {
			return s, err
		}
		c.setState(nil, err)
		lifecycle.WaitingFor(ctx, err.Error())
		if attempt == 1 {
			c.log.Warn("waiting for the broker", zap.Error(err))
		}
		select {
		case <-time.After(c.delay(attempt)):
		case <-ctx.Done():
			// A start that ran out of time is told why. A stop is no failure.
			if errors.Is(context.Cause(ctx), context.DeadlineExceeded) && !cfg.StartUnready {
				return nil, fmt.Errorf("%w: %w", ErrDisconnected, err)
			}
			return nil, ctx.Err()
		}
	}
}

// fail ends a session whose connection has closed for good.
func (s *session) fail(ctx context.Context) error {
	err := fmt.Errorf("the connection to %s closed for good: %w", s.config.broker(), cmp.Or(s.conn.NATS.LastError(), nats.ErrConnectionClosed))
	// Nothing works on a closed connection, so its leases are not worth much of a wait.
	brief, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_ = s.retire(brief, err)
	return err
}

// stop ends a session once ctx, which is the generation's, has ended.
func (s *session) stop(ctx context.Context) error {
	stop := lifecycle.StopContext(ctx)
	// Leases that are never released must leave time for the drain.
	leases := stop
	if deadline, ok := stop.Deadline(); ok {
		var cancel context.CancelFunc
		leases, cancel = context.WithTimeout(stop, time.Until(deadline)/2)
		defer cancel()
	}
	return errors.Join(s.retire(leases, context.Cause(ctx)), s.drain(stop))
}
