// Package relay is what the gateway and the gRPC server agree on beyond gRPC itself.
package relay

import (
	"context"
	"maps"
	"slices"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// Metadata keys.
const (
	// RequestID carries a request's id, in both directions.
	RequestID = "x-request-id"
	// HeadersWithin, on a streaming call, asks the server to send the headers once the
	// handler has been silent for that duration. HTTP has to choose a status before
	// the first message, and only the server knows when the interceptors are through.
	HeadersWithin = "keelson-headers-within"
	// Opened, in the headers of such a call, says that they begin a stream, and do not
	// merely come before its error.
	Opened = "keelson-opened"
	// StatusDetails is where gRPC puts the details of a status.
	StatusDetails = "grpc-status-details-bin"
)

// ForHTTP marks a call made for an HTTP request, which spares a direct one some work.
// Nobody waits for the caller once it is cancelled, so with no deadline the handler may
// run on its goroutine; and it has no use for the metadata that the server itself adds.
type ForHTTP struct{ grpc.EmptyCallOption }

// OpenStream is NewStream, and calls finished once when the stream is over, even if it
// never opened.
func OpenStream(ctx context.Context, conn grpc.ClientConnInterface, desc *grpc.StreamDesc, method string, opts []grpc.CallOption, finished func(error)) (grpc.ClientStream, error) {
	var once sync.Once
	finish := func(err error) { once.Do(func() { finished(err) }) }
	stream, err := conn.NewStream(ctx, desc, method, append([]grpc.CallOption{grpc.OnFinish(finish)}, opts...)...)
	if err != nil {
		finish(err)
	}
	return stream, err
}

// Unavailable is the status of a call that could not acquire a handle within ctx.
func Unavailable(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return status.FromContextError(ctx.Err()).Err()
	}
	return status.Error(codes.Unavailable, err.Error())
}

// Carrier lets a trace travel in metadata.
type Carrier metadata.MD

// Get returns the first value of key.
func (c Carrier) Get(key string) string {
	if values := c[key]; len(values) > 0 {
		return values[0]
	}
	return ""
}

// Set replaces the values of key.
func (c Carrier) Set(key, value string) { c[key] = []string{value} }

// Keys lists the keys.
func (c Carrier) Keys() []string { return slices.Collect(maps.Keys(c)) }
