package httpclient

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"
)

// A transport whose own address fails connects to another, and then keeps that connection for as
// long as it is busy. So the pool tries the failed addresses in the background, and replaces the
// transports when one is back. A rolling restart would otherwise leave all traffic on one replica.

const redialInterval = time.Second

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

// redialFailed runs until ctx ends.
func (p *pool) redialFailed(ctx context.Context) {
	for {
		select {
		case <-time.After(redialInterval):
		case <-ctx.Done():
			return
		}
		p.mu.Lock()
		failed := slices.Collect(maps.Keys(p.failed))
		p.mu.Unlock()
		var dials sync.WaitGroup
		for _, address := range failed {
			dials.Go(func() { p.redial(ctx, address) })
		}
		dials.Wait()
	}
}

func (p *pool) redial(ctx context.Context, address string) {
	conn, err := dialAddress(ctx, address)
	if err != nil {
		return
	}
	conn.Close()
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.failed, address)
	p.replaceTransports()
}
