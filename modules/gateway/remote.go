package gateway

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/serving"
)

const (
	remoteCheckInterval = time.Second
	// newRemoteTimeout is short, since requests wait while a new address is tried.
	newRemoteTimeout = 3 * time.Second
	// remoteStreamGrace lets a finite stream finish in a stop, of which a remote handler
	// cannot be told.
	remoteStreamGrace = 500 * time.Millisecond
)

// remote is one generation's connection to another program's gRPC server.
type remote struct {
	conn     *grpc.ClientConn
	users    sync.WaitGroup // the requests that may call it
	draining chan struct{}
	deadline time.Time // of the drain, or zero; set before draining is closed
}

func dialRemote(cfg Config) (*remote, error) {
	creds := insecure.NewCredentials()
	if cfg.TLS.on() {
		first, err := readTLS(cfg)
		if err != nil {
			return nil, err
		}
		creds = renewing{first, cfg}
	}
	target := cfg.Remote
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
		return nil, fmt.Errorf("%s.remote: %w", cfg.Name, err)
	}
	return &remote{conn: conn, draining: make(chan struct{})}, nil
}

// drain closes the connection when its requests have ended, or at the stop deadline of
// the generation of ctx. If another generation may follow, it does so in the background.
func (r *remote) drain(ctx context.Context) {
	r.deadline, _ = lifecycle.StopContext(ctx).Deadline()
	close(r.draining)
	service, release := lifecycle.Keep(ctx)
	closeWhenUnused := func(stop context.Context) {
		defer release()
		defer r.conn.Close() // which ends the calls that are left
		if !r.deadline.IsZero() {
			var cancel context.CancelFunc
			stop, cancel = context.WithDeadline(stop, r.deadline)
			defer cancel()
		}
		unused := make(chan struct{})
		go func() { // ends with the last request
			r.users.Wait()
			close(unused)
		}()
		select {
		case <-unused:
		case <-stop.Done():
		}
	}
	if service.Err() != nil {
		closeWhenUnused(lifecycle.StopContext(ctx))
	} else {
		go closeWhenUnused(lifecycle.StopContext(service))
	}
}

func (r *remote) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	err := r.conn.Invoke(ctx, method, request, reply, opts...)
	select {
	case <-r.draining:
		if status.Code(err) == codes.Canceled && ctx.Err() == nil { // the connection was closed under it
			return errDraining()
		}
	default:
	}
	return err
}

func (r *remote) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return r.conn.NewStream(ctx, desc, method, opts...)
}

// endStreamInTime cancels a server's stream before a drain of the HTTP server or of the
// gateway would cut it, so that its client is told to call again. After a restart that
// is just before the drain's deadline. In a stop, it is soon after the drain has begun.
func (r *remote) endStreamInTime(ctx context.Context, cancel context.CancelCauseFunc) {
	var deadline time.Time
	select {
	case <-serving.Draining(ctx):
		deadline, _ = serving.DrainDeadline(ctx)
	case <-r.draining:
		deadline = r.deadline
	case <-ctx.Done():
		return
	}
	select {
	case <-lifecycle.ProgramStopping(ctx):
	case <-time.After(time.Until(deadline) - 2*remoteStreamGrace):
	case <-ctx.Done():
		return
	}
	select {
	case <-time.After(remoteStreamGrace):
		cancel(errDraining())
	case <-ctx.Done():
	}
}

func errDraining() error { return status.Error(codes.Unavailable, "the gateway is draining") }

func readTLS(cfg Config) (credentials.TransportCredentials, error) {
	name, files := cfg.Name, cfg.TLS
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: files.ServerName}
	if files.CAFile != "" {
		text, err := os.ReadFile(files.CAFile)
		if err != nil {
			return nil, fmt.Errorf("%s.tls.ca-file: %w", name, err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(text) {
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
	config Config
}

func (c renewing) ClientHandshake(ctx context.Context, authority string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	latest, err := readTLS(c.config)
	if err != nil {
		return nil, nil, err
	}
	return latest.ClientHandshake(ctx, authority, conn)
}

func (c renewing) Clone() credentials.TransportCredentials { return c }
