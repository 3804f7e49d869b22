package gateway

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/grpcclient"
	"github.com/keelson/keelson/modules/internal/outbound"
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
	files := cfg.TLS
	conn, err := grpcclient.Dial(grpcclient.Config{Name: cfg.Name, Address: cfg.Remote, TLS: grpcclient.TLS{
		Enabled: files.on(), CAFile: files.CAFile, ServerName: files.ServerName, CertFile: files.CertFile, KeyFile: files.KeyFile,
	}})
	if err != nil {
		return nil, err
	}
	return &remote{conn: conn, draining: make(chan struct{})}, nil
}

// drain closes the connection when its requests have ended, or at the stop deadline of
// the generation of ctx. If another generation may follow, it does so in the background.
func (r *remote) drain(ctx context.Context) {
	r.deadline, _ = lifecycle.StopContext(ctx).Deadline()
	close(r.draining)
	outbound.CloseWhenUnused(ctx, &r.users, func() { r.conn.Close() })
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
