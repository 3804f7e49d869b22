// Package relay is what the gateway and the gRPC server agree on beyond gRPC itself.
package relay

import (
	"maps"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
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

// Inline says that nobody waits for the caller once it is cancelled, so that a call
// with no deadline may run its handler on the caller's goroutine.
type Inline struct{ grpc.EmptyCallOption }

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
