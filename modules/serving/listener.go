package serving

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/overload"
	"github.com/keelson/keelson/modules/spans"
	"github.com/keelson/keelson/probes"
)

// Options are what a [Listener] can do without.
type Options struct {
	Logger *zap.Logger  // by default, nothing is logged
	Tracer spans.Tracer // adds the trace's ids to the [Logger] of a connection of RunTCP
	// These get the calls that drains have cut, and the handlers that ran on after that.
	Registerer prometheus.Registerer
	Probes     *probes.Registry
	// Overload bounds the connections. By default they are bounded as by [overload.DefaultConfig],
	// with no metrics and no status.
	Overload *overload.Limiter
	// Reserved is [overload.Options].Reserved for that default.
	Reserved bool
}

// Listener is a listening socket that is kept from one generation of a service to the
// next, and closed when the service stops for good, gives up or is detached.
//
// A change to its configuration restarts the service. If the address has changed, the
// new one is bound first, and the old socket is closed only once the reload has succeeded.
type Listener struct {
	config  *config.Live[Config]
	log     *zap.Logger
	tracer  spans.Tracer // may be nil
	limiter *overload.Limiter
	made    time.Time
	losses  losses

	latestHTTP      atomic.Pointer[httpHandler] // of the last generation of RunHTTP that has been built
	untrustedNotice sync.Once

	// Only the Run that has claimed the listener uses these.
	certificates *certificates
	earlier      []*Generation // whose calls may still be running

	mu         sync.Mutex // guards the rest
	running    bool
	sockets    []*socket // of the configured address and, during a reload, of the one before
	addr       net.Addr
	replacing  *socket // it broke, so its port is bound again even if the key says 0
	endWaiting func()  // ends the wait for a next generation; nil if there is none
}

// NewListener returns a listener that binds when it is first run. Without fx, or for a
// configuration that never changes, pass [config.Fixed].
func NewListener(cfg *config.Live[Config], opts Options) (*Listener, error) {
	l := &Listener{config: cfg, log: cmp.Or(opts.Logger, zap.NewNop()), tracer: opts.Tracer, limiter: opts.Overload, made: time.Now()}
	err := cfg.Current().Validate()
	if err == nil && l.limiter == nil {
		l.limiter, err = overload.New(config.Fixed(overload.DefaultConfig()), cfg.Current().Name, overload.Options{Logger: opts.Logger, Reserved: opts.Reserved})
	}
	if err != nil {
		return nil, err
	}
	return l, l.report(opts.Registerer, opts.Probes)
}

func (l *Listener) clock() time.Duration { return time.Since(l.made) }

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

// claim reserves the listener for one call of Run.
func (l *Listener) claim() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.running {
		return errors.New("the server is already running")
	}
	l.running = true
	if l.endWaiting != nil {
		l.endWaiting()
		l.endWaiting = nil
	}
	return nil
}

// unclaim keeps the sockets for the next generation, and closes them as soon as there
// can be none.
func (l *Listener) unclaim(ctx context.Context) {
	service, release := lifecycle.Keep(ctx)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.running = false
	if service.Err() != nil {
		l.closeAll()
		release()
		return
	}
	claimed := false // l.mu guards it
	stop := context.AfterFunc(service, func() {
		defer release()
		l.mu.Lock()
		defer l.mu.Unlock()
		if !claimed {
			l.closeAll()
		}
	})
	l.endWaiting = func() {
		claimed = true
		if stop() {
			release()
		}
	}
}

// open returns the sockets of the configured address, which it binds unless they are
// kept, and those that are left from an earlier address.
func (l *Listener) open(cfg Config) (current, earlier []*socket, err error) {
	l.mu.Lock()
	kept, replacing := slices.Clone(l.sockets), l.replacing
	l.mu.Unlock()
	var covered []*socket
	for _, s := range kept {
		switch {
		case s.isFor(cfg.Listen):
			current = append(current, s)
		case s.isCoveredBy(cfg.Listen): // closing it would reset connections to an address that stays
			covered = append(covered, s)
		default:
			earlier = append(earlier, s)
		}
	}
	if len(current) > 0 || cfg.Listen == "" {
		return append(current, covered...), earlier, nil
	}

	address := cfg.Listen
	if network, _ := SplitAddress(address); network == "tcp" && replacing != nil && replacing.listen == address {
		address = formatAddress(replacing.Addr())
	}
	bound, err := bind(address, kept)
	if err != nil {
		return nil, nil, fmt.Errorf("listen %s: %w (set --%s.listen)", address, err, cfg.Name)
	}
	for _, one := range bound {
		current = append(current, &socket{netListener: one.(netListener), listen: cfg.Listen})
		l.warnOfLoopback(cfg, one.Addr())
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sockets, l.replacing = append(l.sockets, current...), nil
	return append(current, covered...), earlier, nil
}

func (l *Listener) warnOfLoopback(cfg Config, addr net.Addr) {
	if tcp, is := addr.(*net.TCPAddr); is && tcp.IP.IsLoopback() && os.Getenv("KUBERNETES_SERVICE_HOST") != "" {
		l.log.Warn("listening on loopback, which Kubernetes probes and other pods cannot reach",
			zap.Stringer("address", tcp), zap.String("fix", fmt.Sprintf("--%s.listen=:%d", cfg.Name, tcp.Port)))
	}
}

// announce records where the generation of ctx listens.
func (l *Listener) announce(ctx context.Context, current []*socket) {
	var addr net.Addr
	var text string
	if len(current) > 0 {
		addr = current[0].Addr()
		text = formatAddress(addr)
	}
	lifecycle.Announce(ctx, text)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.addr = addr
}

// close closes a socket, with any others of its address.
func (l *Listener) close(s *socket) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sockets = slices.DeleteFunc(l.sockets, func(other *socket) bool {
		if other.listen != s.listen {
			return false
		}
		if other.broken.Load() {
			l.replacing = other
		}
		other.Close()
		return true
	})
}

// closeAll needs the lock.
func (l *Listener) closeAll() {
	for _, s := range l.sockets {
		s.Close()
	}
	l.sockets, l.replacing = nil, nil
}
