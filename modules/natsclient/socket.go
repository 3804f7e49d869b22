package natsclient

import (
	"context"
	"net"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
)

// nats.go gives up a connection whose pings go unanswered. But the answers queue behind messages,
// so on a slow link a backlog would cut a connection that works. Here any byte counts as an answer.
const (
	// maxSilentIntervals is for how many ping intervals in a row nothing may come.
	maxSilentIntervals = 2
	// maxUnansweredPings is left to end a connection that works in one direction only.
	maxUnansweredPings = 24
)

// dialer keeps an attempt to connect from outlasting its generation.
type dialer struct {
	ctx          context.Context
	pingInterval time.Duration
}

func (d dialer) Dial(network, address string) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: nats.DefaultTimeout}).DialContext(d.ctx, network, address)
	if err != nil {
		return nil, err
	}
	s := &socket{Conn: conn, pingInterval: d.pingInterval}
	s.timer = time.AfterFunc(time.Hour, s.check)
	s.timer.Reset(max(d.pingInterval, nats.DefaultTimeout)) // the handshake has a limit of its own
	return s, nil
}

// socket closes itself when the broker falls silent.
type socket struct {
	net.Conn
	pingInterval time.Duration
	timer        *time.Timer
	checks       atomic.Int32 // since the last byte came
	stale        atomic.Bool
}

func (s *socket) check() {
	if s.checks.Add(1) <= maxSilentIntervals {
		s.timer.Reset(s.pingInterval)
		return
	}
	s.stale.Store(true)
	_ = s.Conn.Close()
}

func (s *socket) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	if n > 0 {
		s.checks.Store(0)
	}
	if err != nil && s.stale.Load() {
		err = nats.ErrStaleConnection
	}
	return n, err
}

func (s *socket) Close() error {
	s.timer.Stop()
	return s.Conn.Close()
}

// pingUntilClosed is for a drain, during which nats.go sends no pings. A broker that works would
// have nothing to say, and be taken for silent.
func pingUntilClosed(nc *nats.Conn) {
	closed := nc.StatusChanged(nats.CLOSED)
	for !nc.IsClosed() {
		select {
		case <-closed:
		case <-time.After(nc.Opts.PingInterval):
			_ = nc.FlushTimeout(nc.Opts.PingInterval) // the socket judges the answer
		}
	}
}
