package grpcclient

import (
	"context"
	"net"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/resolver"

	"github.com/keelson/keelson/modules/internal/outbound"
)

const roundRobin = `{"loadBalancingConfig": [{"round_robin": {}}]}`

// Dial returns a bare connection to cfg.Address, as a [Client] makes for itself: balanced over
// the name's addresses, with TLS from files, and quick to reconnect. It does not wait for the
// server. It is for a proxy, which must add no deadline or retry of its own.
func Dial(cfg Config) (*grpc.ClientConn, error) { return dial(cfg, nil) }

func dial(cfg Config, lookup outbound.LookupFunc) (*grpc.ClientConn, error) {
	creds := insecure.NewCredentials()
	if cfg.TLS != (TLS{}) {
		first, err := cfg.TLS.files().Load(cfg.Name)
		if err != nil {
			return nil, err
		}
		creds = renewingCredentials{credentials.NewTLS(first), cfg}
	}
	target := cfg.Address
	if !strings.HasPrefix(target, "unix:") {
		target = "dns:///" + cfg.hostPort() // or a host might be read as a scheme
	}
	return grpc.NewClient(target,
		grpc.WithTransportCredentials(watchingCredentials{creds}),
		grpc.WithResolvers(resolverBuilder{lookup}),
		grpc.WithDefaultServiceConfig(roundRobin),
		withQuickReconnects(),
	)
}

// withQuickReconnects replaces defaults under which a server that is back could go unnoticed for two minutes.
func withQuickReconnects() grpc.DialOption {
	return grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
		MinConnectTimeout: 20 * time.Second,
	})
}

// renewingCredentials reads the files for each connection. One that finds them half replaced
// fails, and grpc tries again.
type renewingCredentials struct {
	credentials.TransportCredentials
	config Config
}

func (c renewingCredentials) ClientHandshake(ctx context.Context, authority string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	latest, err := c.config.TLS.files().Load(c.config.Name)
	if err != nil {
		return nil, nil, err
	}
	return credentials.NewTLS(latest).ClientHandshake(ctx, authority, conn)
}

func (c renewingCredentials) Clone() credentials.TransportCredentials { return c }

// resolverBuilder takes the place of grpc's own DNS resolver. That looks a name up again only
// after a connection has failed, and then at most every 30 s, so new replicas would get no calls.
type resolverBuilder struct{ lookup outbound.LookupFunc }

func (resolverBuilder) Scheme() string { return "dns" }

func (b resolverBuilder) Build(target resolver.Target, conn resolver.ClientConn, _ resolver.BuildOptions) (resolver.Resolver, error) {
	update := func(addresses []string, err error) {
		if err != nil {
			conn.ReportError(err)
			return
		}
		var state resolver.State
		for _, address := range addresses {
			state.Endpoints = append(state.Endpoints, resolver.Endpoint{Addresses: []resolver.Address{{Addr: address}}})
		}
		_ = conn.UpdateState(state) // it refuses only an empty list, or a closed connection
	}
	ctx, cancel := context.WithCancel(context.Background())
	r := &nameResolver{outbound.NewFollower(outbound.Follower{HostPort: target.Endpoint(), Lookup: b.lookup, Update: update}), cancel, make(chan struct{})}
	go func() {
		defer close(r.ended)
		r.Run(ctx)
	}()
	return r, nil
}

type nameResolver struct {
	*outbound.Follower
	cancel context.CancelFunc
	ended  chan struct{}
}

func (r *nameResolver) ResolveNow(resolver.ResolveNowOptions) { r.LookAgain() }

func (r *nameResolver) Close() {
	r.cancel()
	<-r.ended
}
