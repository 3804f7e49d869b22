package outbound

import (
	"context"
	"net"
	"slices"
	"time"
)

const (
	// lookupInterval is how soon traffic reaches a replica that a name has gained.
	lookupInterval    = 5 * time.Second
	minLookupInterval = 500 * time.Millisecond
)

// LookupFunc returns the addresses of a host, as [net.Resolver.LookupHost] does.
type LookupFunc func(ctx context.Context, host string) ([]string, error)

// Follower looks a name up again and again.
type Follower struct {
	HostPort string
	Lookup   LookupFunc // by default, the system's
	// Update gets the sorted host:port addresses when they have changed, or an error while there have been none.
	Update func(addresses []string, err error)

	again chan struct{}
}

// NewFollower returns f, ready to run.
func NewFollower(f Follower) *Follower {
	if f.Lookup == nil {
		f.Lookup = net.DefaultResolver.LookupHost
	}
	f.again = make(chan struct{}, 1)
	return &f
}

// LookAgain brings the next lookup forward, as after a connection has failed.
func (f *Follower) LookAgain() {
	select {
	case f.again <- struct{}{}:
	default:
	}
}

// Run returns when ctx ends. A lookup that fails leaves the last addresses in use.
func (f *Follower) Run(ctx context.Context) {
	var known []string
	for ctx.Err() == nil {
		addresses, err := f.lookUp(ctx)
		switch {
		case err == nil && !slices.Equal(addresses, known):
			known = addresses
			f.Update(addresses, nil)
		case err != nil:
			if known == nil {
				f.Update(nil, err)
			}
			f.LookAgain()
		}
		select {
		case <-time.After(minLookupInterval):
		case <-ctx.Done():
		}
		select {
		case <-time.After(lookupInterval - minLookupInterval):
		case <-f.again:
		case <-ctx.Done():
		}
	}
}

func (f *Follower) lookUp(ctx context.Context) ([]string, error) {
	host, port, err := net.SplitHostPort(f.HostPort)
	if err != nil {
		return nil, err
	}
	if host == "" {
		host = "localhost"
	}
	ctx, cancel := context.WithTimeout(ctx, lookupInterval)
	defer cancel()
	hosts, err := f.Lookup(ctx, host)
	addresses := make([]string, len(hosts))
	for i, h := range hosts {
		addresses[i] = net.JoinHostPort(h, port)
	}
	slices.Sort(addresses)
	return addresses, err
}
