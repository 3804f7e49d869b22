package httpclient

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"
)

// A transport whose own address fails connects to another, and then keeps that connection for as
// long as it is busy. So the pool tries the failed addresses in the background, and replaces the
// transports when one is back. A rolling restart would otherwise leave all traffic on one replica.

const (
	redialInterval = time.Second
	// askAllInterval spares servers that are only slow.
	askAllInterval = 5 * time.Second
)

func (p *pool) noteFailure(address string) {
	p.follower.LookAgain()
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.addresses) > 1 && slices.Contains(p.addresses, address) {
		p.failed[address] = true
	}
}

// failedLast keeps requests from waiting for an address that is known not to answer.
func (p *pool) failedLast(addresses []string) []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	var others, failed []string
	for _, address := range addresses {
		if p.failed[address] {
			failed = append(failed, address)
		} else {
			others = append(others, address)
		}
	}
	return append(others, failed...)
}

// noteError has every address asked after a request to the URL's server got no answer.
func (p *pool) noteError(req *http.Request, err error) {
	if err != nil && !errors.Is(err, context.Canceled) && p.base != nil && req.URL.Host == p.base.Host {
		p.doubted.Store(true)
	}
}

// redialFailed runs until ctx ends.
func (p *pool) redialFailed(ctx context.Context) {
	var askedAllAt time.Time
	for {
		select {
		case <-time.After(redialInterval):
		case <-ctx.Done():
			return
		}
		p.mu.Lock()
		addresses := slices.Collect(maps.Keys(p.failed))
		if len(p.addresses) > 1 && time.Since(askedAllAt) > askAllInterval && p.doubted.Swap(false) {
			addresses, askedAllAt = p.addresses, time.Now()
		}
		p.mu.Unlock()
		var dials sync.WaitGroup
		for _, address := range addresses {
			dials.Go(func() { p.setFailed(address, !p.answers(ctx, address)) })
		}
		dials.Wait()
	}
}

// answers makes the request that names no resource, since a frozen server's machine still takes
// connections. Any reaction will do, even a refusal of the request.
func (p *pool) answers(ctx context.Context, address string) bool {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := dialAddress(ctx, address)
	if err != nil {
		return false
	}
	defer conn.Close()
	p.mu.Lock()
	transport := &http.Transport{TLSClientConfig: p.tls.Clone(), DialContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil }}
	p.mu.Unlock()
	req := &http.Request{Method: http.MethodOptions, URL: &url.URL{Scheme: p.base.Scheme, Host: p.base.Host, Opaque: "*"}, Header: http.Header{}, Close: true}
	if resp, err := transport.RoundTrip(req.WithContext(ctx)); err == nil {
		resp.Body.Close()
	}
	return ctx.Err() == nil
}

func (p *pool) setFailed(address string, failed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.failed[address] == failed || !slices.Contains(p.addresses, address) {
		return
	}
	if failed {
		p.failed[address] = true
	} else {
		delete(p.failed, address)
	}
	p.replaceTransports()
}
