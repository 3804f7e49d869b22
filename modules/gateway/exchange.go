package gateway

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"strings"
	"sync/atomic"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/modules/overload"
)

// exchange is one REST request. It stands in for the request's context and its
// ResponseWriter, which lets the generated code do what it cannot alone: tell an
// oversize body from a malformed one, begin a stream before its first message, and
// frame server-sent events.
type exchange struct {
	context.Context
	http.ResponseWriter
	request http.Request // what the mux gets
	mux     *runtime.ServeMux
	gen     *generation
	body    body
	failure *status.Status // of the call; nil unless it has failed

	routingOnly, matched bool // see hasRoute

	head           bool    // it is a HEAD request, routed as GET
	begun          bool    // a stream's headers have been sent
	framing        framing // of a stream's messages
	delimiter      []byte  // that the mux writes after each message
	messageWritten bool    // since the last was received
	truncated      bool    // a download has failed after its first bytes
}

// framing is how the messages of a stream are told apart in the reply.
type framing uint8

const (
	delimited framing = iota // as the mux writes them, with the marshaler's delimiter
	events                   // as server-sent events
	download                 // not at all: they are pieces of one google.api.HttpBody
)

type exchangeKey struct{}

func exchangeOf(ctx context.Context) *exchange {
	x, _ := ctx.Value(exchangeKey{}).(*exchange)
	return x
}

func (x *exchange) Value(key any) any {
	if key == (exchangeKey{}) {
		return x
	}
	return x.Context.Value(key)
}

func (x *exchange) Unwrap() http.ResponseWriter { return x.ResponseWriter }

func (x *exchange) WriteHeader(code int) {
	if x.begun {
		return
	}
	if refusal := x.body.refusal.Load(); refusal != nil && code >= http.StatusBadRequest {
		code = refusal.HTTPStatus
	}
	if code >= http.StatusBadRequest {
		x.completeErrorHeaders(code)
	}
	x.ResponseWriter.WriteHeader(code)
}

// Write is given each message of a stream, and then its delimiter.
func (x *exchange) Write(p []byte) (int, error) {
	if x.framing == delimited {
		return x.ResponseWriter.Write(p)
	}
	if x.truncated || x.messageWritten && bytes.Equal(p, x.delimiter) {
		return len(p), nil
	}
	x.messageWritten = true
	if x.framing == download {
		return x.ResponseWriter.Write(p)
	}
	event := make([]byte, 0, len(p)+len("data: \n\n"))
	for line := range bytes.Lines(p) {
		event = append(append(event, "data: "...), line...)
	}
	if _, err := x.ResponseWriter.Write(append(event, "\n\n"...)); err != nil {
		return 0, err
	}
	return len(p), nil
}

// begin sends the headers of a stream whose messages are of the given type.
func (x *exchange) begin(contentType string) {
	h := x.Header()
	if contentType == "application/json" {
		contentType = "application/x-ndjson"
		if acceptsEvents(&x.request) {
			contentType, x.framing = "text/event-stream", events
		}
		h.Add("Vary", "Accept")
	}
	h.Set("Content-Type", contentType)
	h.Set("X-Accel-Buffering", "no") // or nginx holds the messages back
	if h.Get("Cache-Control") == "" {
		h.Set("Cache-Control", "no-store")
	}
	x.WriteHeader(http.StatusOK)
	x.begun = true
	_ = http.NewResponseController(x).Flush() // the next write reports a client that has gone
}

func acceptsEvents(r *http.Request) bool {
	for choice := range strings.SplitSeq(strings.Join(r.Header.Values("Accept"), ","), ",") {
		kind, params, _ := strings.Cut(strings.ReplaceAll(strings.ToLower(choice), " ", ""), ";")
		if kind == "text/event-stream" {
			_, weight, weighted := strings.Cut(params, "q=")
			return !weighted || strings.Trim(weight, "0.") != ""
		}
	}
	return false
}

// body remembers why a request's body was refused, which the generated code loses.
type body struct {
	io.ReadCloser
	duplex  bool // it is decoded in the background, where errors are dropped
	refusal atomic.Pointer[runtime.HTTPStatusError]
}

func (b *body) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err == nil || errors.Is(err, io.EOF) {
		return n, err
	}
	tooLarge, isTooLarge := errors.AsType[*http.MaxBytesError](err)
	switch {
	case isTooLarge:
		b.refuse(http.StatusRequestEntityTooLarge, status.Errorf(codes.ResourceExhausted, "the request body is over the limit of %d bytes", tooLarge.Limit))
	case errors.Is(err, overload.ErrOverloaded):
		b.refuse(http.StatusServiceUnavailable, status.Error(codes.Unavailable, err.Error()))
	case errors.Is(err, os.ErrDeadlineExceeded):
		b.refuse(http.StatusRequestTimeout, status.Error(codes.DeadlineExceeded, "the request body did not arrive in time"))
	default:
		b.refuse(http.StatusBadRequest, status.Errorf(codes.InvalidArgument, "reading the request body: %v", err))
	}
	return n, err
}

func (b *body) refuse(code int, err error) {
	b.refusal.CompareAndSwap(nil, &runtime.HTTPStatusError{HTTPStatus: code, Err: err})
}

// err returns the refusal as a gRPC status, or nil.
func (b *body) err() error {
	if refusal := b.refusal.Load(); refusal != nil {
		return refusal.Err
	}
	return nil
}

// jsonMarshaler is grpc-gateway's default, except that a malformed message in a
// two-way stream is not taken for the stream's end.
type jsonMarshaler struct{ runtime.Marshaler }

func (m jsonMarshaler) NewDecoder(r io.Reader) runtime.Decoder {
	decoder := m.Marshaler.NewDecoder(r)
	b, ours := r.(*body)
	if !ours || !b.duplex {
		return decoder
	}
	return runtime.DecoderFunc(func(v any) error {
		err := decoder.Decode(v)
		if err != nil && !errors.Is(err, io.EOF) {
			b.refuse(http.StatusBadRequest, status.Error(codes.InvalidArgument, err.Error()))
		}
		return err
	})
}
