package gateway

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/relay"
	"github.com/keelson/keelson/modules/serving"
)

const (
	remoteCheckInterval = time.Second
	// remoteStreamGrace lets a finite stream finish in a drain, of which a remote
	// handler cannot be told.
	remoteStreamGrace = 500 * time.Millisecond
)

// remote is the connection to another program's gRPC server. Each generation dials anew.
type remote struct {
	config  Config
	current lifecycle.Handle[link]
}

type link struct {
	conn     *grpc.ClientConn
	stopping <-chan struct{}
}

func (r *remote) run(ctx context.Context, ready func()) error {
	creds := insecure.NewCredentials()
	if r.config.TLS.on() {
		first, err := r.readTLS()
		if err != nil {
			return err
		}
		creds = renewing{first, r}
	}
	target := r.config.Remote
	if !strings.HasPrefix(target, "unix:") && !strings.HasPrefix(target, "dns:///") {
		target = "dns:///" + target // or a host might be read as a scheme
	}
	conn, err := grpc.NewClient(target,
		grpc.WithTransportCredentials(creds),
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`),
		// By default a server that is back could go unnoticed for two minutes.
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 2 * time.Second},
			MinConnectTimeout: 20 * time.Second,
		}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 5 * time.Minute}), // the most often that a default server allows
	)
	if err != nil {
		return fmt.Errorf("%s.remote: %w", r.config.Name, err)
	}
	defer conn.Close()
	r.current.Publish(ctx, link{conn, ctx.Done()})
	ready()
	<-ctx.Done()
	drain, cancel := context.WithTimeout(lifecycle.StopContext(ctx), serving.DefaultRestartDrain)
	defer cancel()
	_ = r.current.Withdraw(drain) // closing ends the calls that outlast it
	return nil
}

func (r *remote) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	lease, err := r.current.Acquire(ctx)
	if err != nil {
		return relay.Unavailable(ctx, err)
	}
	defer lease.Release()
	return cutOff(ctx, lease.Value().conn.Invoke(ctx, method, request, reply, opts...), lease.Value().stopping)
}

// cutOff corrects the code of a call whose connection was closed under it.
func cutOff(ctx context.Context, err error, stopping <-chan struct{}) error {
	select {
	case <-stopping:
		if status.Code(err) == codes.Canceled && ctx.Err() == nil {
			return errDraining()
		}
	default:
	}
	return err
}

func (r *remote) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	lease, err := r.current.Acquire(ctx)
	if err != nil {
		return nil, relay.Unavailable(ctx, err)
	}
	for _, opt := range opts {
		if end, asked := opt.(endWith); asked && desc.ServerStreams {
			go end.atDrain(ctx, lease.Value().stopping)
		}
	}
	return relay.OpenStream(ctx, lease.Value().conn, desc, method, opts, func(error) { lease.Release() })
}

// endWith is how a server's stream is ended when the HTTP server or the gateway drains.
type endWith struct {
	grpc.EmptyCallOption
	cancel context.CancelCauseFunc
}

func (e endWith) atDrain(ctx context.Context, stopping <-chan struct{}) {
	select {
	case <-serving.Draining(ctx):
	case <-stopping:
	case <-ctx.Done():
		return
	}
	select {
	case <-time.After(remoteStreamGrace):
		e.cancel(errDraining())
	case <-ctx.Done():
	}
}

func errDraining() error { return status.Error(codes.Unavailable, "the gateway is draining") }

func (r *remote) readTLS() (credentials.TransportCredentials, error) {
	name, files := r.config.Name, r.config.TLS
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: files.ServerName}
	if files.CAFile != "" {
		text, err := os.ReadFile(files.CAFile)
		if err != nil {
			return nil, fmt.Errorf("%s.tls.ca-file: %w", name, err)
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(text) {
			return nil, fmt.Errorf("%s.tls.ca-file: %s holds no PEM certificate", name, files.CAFile)
		}
	}
	if files.CertFile != "" {
		pair, err := tls.LoadX509KeyPair(files.CertFile, files.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("%[1]s.tls.cert-file and %[1]s.tls.key-file: %w", name, err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return credentials.NewTLS(config), nil
}

// renewing reads the files for each connection. One that finds them half replaced
// fails, and grpc-go tries again.
type renewing struct {
	credentials.TransportCredentials
	remote *remote
}

func (c renewing) ClientHandshake(ctx context.Context, authority string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	latest, err := c.remote.readTLS()
	if err != nil {
		return nil, nil, err
	}
	return latest.ClientHandshake(ctx, authority, conn)
}

func (c renewing) Clone() credentials.TransportCredentials { return c }
