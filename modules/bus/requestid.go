package bus

import (
	"context"
	"maps"

	"github.com/keelson/keelson/kernel/requestid"
)

// withRequestID returns a copy of header that has the request id of ctx. An id that the
// header already has is kept.
func withRequestID(ctx context.Context, header Header) Header {
	id := requestid.From(ctx)
	if id == "" || carrier(header).Get(requestid.Header) != "" {
		return header
	}
	with := make(Header, len(header)+1)
	maps.Copy(with, header)
	with[requestid.Header] = []string{id}
	return with
}

// requestContext gives a handler the request id that came with its message.
func requestContext(ctx context.Context, header Header) context.Context {
	if len(header) == 0 {
		return ctx
	}
	return requestid.With(ctx, carrier(header).Get(requestid.Header))
}
