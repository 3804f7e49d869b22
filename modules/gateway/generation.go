package gateway

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/modules/internal/relay"
)

// generation is one run of the gateway. A request stays with the one that it began in.
type generation struct {
	config  Config
	backend grpc.ClientConnInterface
	remote  *remote // nil if the backend is the local server
	mutual  bool    // only clients with a certificate may call
}

func (g *Gateway) newGeneration(ctx context.Context) (*generation, error) {
	gen := &generation{config: g.config.Get(ctx)}
	if err := g.checkBackend(gen.config); err != nil {
		return nil, err
	}
	var err error
	gen.mutual, err = g.checkProtection(ctx, gen.config)
	if err != nil {
		return nil, err
	}
	if g.mux == nil {
		finder, err := g.newRouteFinder()
		if err != nil {
			return nil, err
		}
		g.finder.Store(finder)
		g.mux, err = g.newMux()
		if err != nil {
			return nil, err
		}
	}
	if gen.config.Remote != "" {
		err = g.connectRemote(ctx, gen)
	} else {
		err = g.connectLocal(ctx, gen)
	}
	if err != nil {
		return nil, err
	}
	g.latest.Store(&gen.config)
	return gen, nil
}

func (g *Gateway) connectLocal(ctx context.Context, gen *generation) error {
	gen.backend = g.local.Conn()
	if err := gen.reach(ctx); err != nil && ctx.Err() == nil {
		return fmt.Errorf("%[1]s cannot be called in process (if a raw option gives it credentials, use %[1]s.tls instead): %w", g.local.Config().Name, err)
	}
	return nil
}

// connectRemote needs no answer from the server, which may be down when the program
// starts. But a server that a reload names is tried first, so that a wrong address fails
// the reload and no request.
func (g *Gateway) connectRemote(ctx context.Context, gen *generation) error {
	connection, err := dialRemote(gen.config)
	if err != nil {
		return err
	}
	gen.remote, gen.backend = connection, connection
	select {
	case <-g.config.Settled():
		return nil
	default:
	}
	if last := g.latest.Load(); last.Remote == gen.config.Remote && last.TLS == gen.config.TLS {
		return nil
	}
	limited, cancel := context.WithTimeout(ctx, newRemoteTimeout)
	defer cancel()
	if err := gen.reach(limited); err != nil {
		connection.conn.Close()
		return fmt.Errorf("%s.remote: %s cannot be reached: %w", g.name, gen.config.Remote, err)
	}
	return nil
}

// reach takes any answer for a yes: the server may have no health service, and its
// unreadiness is for its own load balancer to act on.
func (gen *generation) reach(ctx context.Context) error {
	_, err := healthpb.NewHealthClient(gen.backend).Check(ctx, &healthpb.HealthCheckRequest{})
	if code := status.Code(err); code == codes.Unavailable || code == codes.DeadlineExceeded {
		return errors.New(status.Convert(err).Message())
	}
	return nil
}

// hold returns the current generation, waiting within ctx during a restart. Its
// connection stays open until release is called.
func (g *Gateway) hold(ctx context.Context) (*generation, error) {
	lease, err := g.current.Acquire(ctx)
	if err != nil {
		return nil, relay.Unavailable(ctx, err)
	}
	defer lease.Release()
	gen := lease.Value()
	if gen.remote != nil {
		gen.remote.users.Add(1)
	}
	return gen, nil
}

func (gen *generation) release() {
	if gen.remote != nil {
		gen.remote.users.Done()
	}
}
