package httpclient

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/modules/internal/outbound"
)

const (
	// dialTimeout is for each address, so that one that is dead leaves time for the next.
	dialTimeout = 3 * time.Second
	checkWait   = 500 * time.Millisecond
	tlsInterval = time.Second
	// maxIdlePerHost replaces net/http's 2, with which a busy client opens a connection for nearly every request.
	maxIdlePerHost = 256
	// An HTTP/2 connection that has been silent for pingAfter is pinged, and closed after as long again.
	// One that has died silently would otherwise be given every request until TCP gives up.
	pingAfter = 10 * time.Second
)

// pool holds the connections of one generation. A transport of net/http stays with the first
// address of a name that answers, so the pool has one for each address and takes them in turn.
type pool struct {
	config   Config
	base     *url.URL           // nil if the section has no URL
	follower *outbound.Follower // nil if there is no URL, or it is reached through a proxy
	requests sync.WaitGroup
	turn     atomic.Uint64
	reached  atomic.Bool // the latest attempt to connect to the URL's server succeeded
	doubted  atomic.Bool // a request to it has got no answer since every address was last asked

	mu         sync.Mutex // guards the rest
	tls        *tls.Config
	tlsErr     error // why the files that are there now are not in use
	addresses  []string
	transports []*http.Transport // one for each address, and at least one
	failed     map[string]bool   // the addresses that have refused a connection, or not answered
}

func newPool(cfg Config, lookup outbound.LookupFunc) (*pool, error) {
	base, baseErr := cfg.base()
	tlsConfig, tlsErr := cfg.TLS.Load(cfg.Name)
	if err := errors.Join(baseErr, tlsErr); err != nil {
		return nil, err
	}
	p := &pool{config: cfg, base: base, tls: tlsConfig, failed: map[string]bool{}}
	p.replaceTransports()
	if base == nil {
		return p, nil
	}
	if proxy, _ := http.ProxyFromEnvironment(&http.Request{URL: base}); proxy == nil {
		hostPort := net.JoinHostPort(base.Hostname(), cmp.Or(base.Port(), map[string]string{"http": "80", "https": "443"}[base.Scheme]))
		p.follower = outbound.NewFollower(outbound.Follower{HostPort: hostPort, Lookup: lookup, Update: p.setAddresses})
	}
	return p, nil
}

func (p *pool) setAddresses(addresses []string, err error) {
	if err != nil {
		return // the transport looks the name up itself, and reports that
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.addresses = addresses
	maps.DeleteFunc(p.failed, func(address string, _ bool) bool { return !slices.Contains(addresses, address) })
	p.replaceTransports()
}

// replaceTransports needs the lock. The old ones close each connection as it becomes idle.
func (p *pool) replaceTransports() {
	for _, old := range p.transports {
		old.CloseIdleConnections()
	}
	p.transports = make([]*http.Transport, max(len(p.addresses), 1))
	for i := range p.transports {
		order := slices.Concat(p.addresses[min(i, len(p.addresses)):], p.addresses[:i])
		p.transports[i] = &http.Transport{
			Proxy: http.ProxyFromEnvironment, TLSClientConfig: p.tls.Clone(), ForceAttemptHTTP2: true,
			MaxIdleConnsPerHost: maxIdlePerHost, MaxIdleConns: 4 * maxIdlePerHost, IdleConnTimeout: 90 * time.Second,
			TLSHandshakeTimeout: 10 * time.Second, ExpectContinueTimeout: time.Second,
			HTTP2:       &http.HTTP2Config{SendPingTimeout: pingAfter, PingTimeout: pingAfter},
			DialContext: func(ctx context.Context, _, address string) (net.Conn, error) { return p.dial(ctx, address, order) },
		}
	}
}

func (p *pool) next() *http.Transport {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.transports[p.turn.Add(1)%uint64(len(p.transports))]
}

func (p *pool) closeIdle() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, t := range p.transports {
		t.CloseIdleConnections()
	}
}

// dial tries the addresses in order if address is that of the URL's server. Nothing has been
// sent yet, so this is safe for every request.
func (p *pool) dial(ctx context.Context, address string, addresses []string) (conn net.Conn, err error) {
	if p.follower == nil || address != p.follower.HostPort {
		return new(net.Dialer).DialContext(ctx, "tcp", address)
	}
	if len(addresses) == 0 {
		addresses = []string{address}
	}
	for _, address := range p.failedLast(addresses) {
		conn, err = dialAddress(ctx, address)
		if err == nil {
			break
		}
		p.noteFailure(address)
		if ctx.Err() != nil {
			break // the rest would fail through no fault of theirs
		}
	}
	p.reached.Store(err == nil)
	return conn, err
}

func dialAddress(ctx context.Context, address string) (net.Conn, error) {
	return (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", address)
}

// problem says what is wrong. It makes a connection of its own only until one has succeeded.
func (p *pool) problem(ctx context.Context) error {
	p.mu.Lock()
	addresses, tlsErr := p.addresses, p.tlsErr
	p.mu.Unlock()
	if p.follower == nil || p.reached.Load() {
		return tlsErr
	}
	ctx, cancel := context.WithTimeout(ctx, checkWait)
	defer cancel()
	conn, err := p.dial(ctx, p.follower.HostPort, addresses)
	if err != nil {
		return fmt.Errorf("cannot reach %s: %w", p.follower.HostPort, err)
	}
	return errors.Join(conn.Close(), tlsErr)
}

// followTLS puts renewed files in force until ctx ends. Files that cannot be used, as when only
// one of a pair has been replaced, leave the old ones in force.
func (p *pool) followTLS(ctx context.Context) {
	for p.config.TLS.CAFile != "" || p.config.TLS.CertFile != "" {
		select {
		case <-time.After(tlsInterval):
		case <-ctx.Done():
			return
		}
		latest, err := p.config.TLS.Load(p.config.Name)
		p.mu.Lock()
		p.tlsErr = err
		if err == nil && !sameCertificates(latest, p.tls) {
			p.tls = latest
			p.replaceTransports()
		}
		p.mu.Unlock()
	}
}

func sameCertificates(a, b *tls.Config) bool {
	return a.RootCAs.Equal(b.RootCAs) && slices.EqualFunc(a.Certificates, b.Certificates, func(a, b tls.Certificate) bool {
		return slices.EqualFunc(a.Certificate, b.Certificate, bytes.Equal)
	})
}
