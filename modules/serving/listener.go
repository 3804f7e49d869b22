package serving

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
)

// DefaultRestartDrain is short because new connections wait for a restart's drain.
const DefaultRestartDrain = 2 * time.Second

// Options describe a [Listener].
type Options struct {
	Section      string        // of the configuration, for the keys that errors name
	Listen       string        // host:port or unix:PATH; empty accepts nothing
	RestartDrain time.Duration // limit on a drain that another generation may follow; default DefaultRestartDrain
	StopDrain    time.Duration // limit on the last drain; by default, only the service's stop deadline
	Logger       *zap.Logger   // by default, nothing is logged
}

// Listener is a listening socket that is kept from one generation of a service to the
// next, and closed when the service stops for good, gives up or is detached.
type Listener struct {
	opts Options
	log  *zap.Logger
	// serving is published while a generation accepts. A wait for it fails once no
	// generation can follow, which is how the listener learns to close.
	serving lifecycle.Handle[struct{}]

	mu      sync.Mutex // guards the rest
	running bool
	socket  socket
	addr    net.Addr
	broken  bool               // the next bind is to addr
	unwatch context.CancelFunc // ends the watch that began when the last generation stopped accepting
}

// NewListener returns a listener that binds when it is first run.
func NewListener(opts Options) *Listener {
	return &Listener{opts: opts, log: cmp.Or(opts.Logger, zap.NewNop())}
}

// Addr returns the address that was last bound, or nil if none has been.
func (l *Listener) Addr() net.Addr {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.addr
}

// Running reports whether a call of Run is under way.
func (l *Listener) Running() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.running
}

// open claims the listener for a generation. The socket is nil if there is no address.
func (l *Listener) open(ctx context.Context) (socket, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.running {
		return nil, errors.New("the server is already running")
	}
	if l.socket == nil && l.opts.Listen != "" {
		if err := l.bind(); err != nil {
			return nil, err
		}
	}
	if l.unwatch != nil {
		l.unwatch()
	}
	l.running = true
	l.serving.Publish(ctx, struct{}{})
	if l.socket != nil {
		_ = l.socket.SetDeadline(time.Time{}) // Accept reports a socket that is broken
		lifecycle.Announce(ctx, formatAddress(l.addr))
	}
	return l.socket, nil
}

func (l *Listener) bind() error {
	listen, key := l.opts.Listen, l.opts.Section+".listen"
	if l.broken {
		listen = formatAddress(l.addr)
	}
	s, err := bind(listen)
	if err != nil {
		return fmt.Errorf("listen %s: %w (set --%s)", listen, err, key)
	}
	l.socket, l.addr, l.broken = s, s.Addr(), false
	if tcp, is := l.addr.(*net.TCPAddr); is && tcp.IP.IsLoopback() && os.Getenv("KUBERNETES_SERVICE_HOST") != "" {
		l.log.Warn("listening on loopback, which Kubernetes probes and other pods cannot reach",
			zap.Stringer("address", tcp), zap.String("fix", fmt.Sprintf("--%s=:%d", key, tcp.Port)))
	}
	return nil
}

// release follows a generation's last Accept. It reports whether the socket is kept
// for another; if so, it is closed as soon as none can come.
func (l *Listener) release(broken bool) (kept bool) {
	watch, unwatch := context.WithCancel(context.Background())
	l.mu.Lock()
	l.unwatch = unwatch
	if broken {
		l.closeSocket()
		l.broken = true
	}
	l.mu.Unlock()
	_ = l.serving.Withdraw(context.Background()) // it fails only when its context ends
	if l.closeIfLast() {
		return false
	}
	go l.closeUnlessServed(watch)
	return true
}

// closeIfLast closes the socket if it is already known that no generation follows.
func (l *Listener) closeIfLast() bool {
	now, cancel := context.WithCancel(context.Background())
	cancel()
	if !l.neverAgain(now) {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closeSocket()
	return true
}

func (l *Listener) closeUnlessServed(watch context.Context) {
	if !l.neverAgain(watch) {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if watch.Err() == nil { // or the controller has been started again
		l.closeSocket()
	}
}

func (l *Listener) neverAgain(ctx context.Context) bool {
	return errors.Is(l.serving.Use(ctx, func(struct{}) error { return nil }), lifecycle.ErrStopped)
}

func (l *Listener) closeSocket() {
	if l.socket != nil {
		l.socket.Close()
	}
	l.socket, l.broken = nil, false
}

// finish ends the claim that open made.
func (l *Listener) finish() {
	l.closeIfLast()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.running = false
}
