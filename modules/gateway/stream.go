package gateway

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/genproto/googleapis/api/httpbody"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/keelson/keelson/modules/internal/relay"
)

// stream is a streaming call made for a REST request.
//
// HTTP wants a status before the first message. A call that is refused must get the
// refusal's, and one that is merely quiet must get its 200 without waiting. A Keelson
// server says which is which (see relay.Opened); any other is given a little time.
type stream struct {
	grpc.ClientStream
	gateway *Gateway
	x       *exchange
	ctx     context.Context
	cancel  context.CancelCauseFunc
	many    bool // the server sends a stream

	asked  bool // the first message has been asked for
	opened bool // the call will not be refused, or we have waited long enough
}

// remoteHeaderWaits, in units of stream-header-wait, leaves a remote Keelson server the
// time to answer first.
const remoteHeaderWaits = 4

func (s *stream) Header() (metadata.MD, error) {
	type result struct {
		md  metadata.MD
		err error
	}
	var giveUp <-chan time.Time
	if s.many && s.x.gen.remote != nil {
		giveUp = time.After(remoteHeaderWaits * s.x.gen.config.StreamHeaderWait)
	}
	arrived := make(chan result, 1)
	go func() { // ends with the call, at the latest
		md, err := s.ClientStream.Header()
		arrived <- result{md, err}
	}()
	select {
	case r := <-arrived:
		s.opened = r.md[relay.Opened] != nil
		return forHTTP(r.md), r.err
	case <-giveUp:
		s.opened = true
		return nil, nil
	}
}

func (s *stream) Trailer() metadata.MD {
	trailer := forHTTP(s.ClientStream.Trailer())
	if !s.x.begun && s.x.framing == delimited {
		s.x.moveReplyHeaders(trailer)
	}
	return trailer
}

func (s *stream) SendMsg(m any) error {
	if err := s.x.body.err(); err != nil {
		return err
	}
	return s.x.explain(s.ClientStream.SendMsg(m), m)
}

// CloseSend does not let the handler take a body that broke off for a whole one.
func (s *stream) CloseSend() error {
	if err := s.x.body.err(); err != nil {
		s.cancel(err)
		return nil
	}
	return s.ClientStream.CloseSend()
}

func (s *stream) RecvMsg(m any) error {
	err := s.receive(m)
	s.x.messageWritten = false
	if err == nil {
		return nil
	}
	if !errors.Is(err, io.EOF) {
		err = s.explain(err)
		s.x.failure, s.x.truncated = status.Convert(err), s.x.framing == download
	}
	if s.many && !s.x.head {
		s.forwardTrailers()
	}
	return err
}

// explain prefers the reason for which the gateway itself has cancelled the call.
func (s *stream) explain(err error) error {
	if _, ours := status.FromError(context.Cause(s.ctx)); ours && s.ctx.Err() != nil {
		return context.Cause(s.ctx)
	}
	return s.x.explain(s.gateway.hideConnectionError(s.ctx, s.x, err, s.ClientStream.Trailer()), nil)
}

func (s *stream) receive(m any) error {
	first := !s.asked
	s.asked = true
	if first && s.many {
		s.x.delimiter = []byte("\n")
		if delimited, is := s.marshaler().(runtime.Delimited); is {
			s.x.delimiter = delimited.Delimiter()
		}
	}
	_, raw := m.(*httpbody.HttpBody)
	switch {
	case !s.many:
		return s.ClientStream.RecvMsg(m)
	case !first && s.x.head: // the headers are known, and the stream may never end
		s.cancel(context.Canceled)
		return io.EOF
	case raw: // it brings its own type, so the headers wait for it
		err := s.ClientStream.RecvMsg(m)
		if err == nil {
			s.x.framing = download
		}
		return err
	case first:
		return s.receiveFirst(m)
	}
	return s.ClientStream.RecvMsg(m)
}

func (s *stream) marshaler() runtime.Marshaler {
	_, outbound := runtime.MarshalerForRequest(s.x.mux, &s.x.request)
	return outbound
}

func (s *stream) receiveFirst(m any) error {
	contentType := s.marshaler().ContentType(m)
	begin := func() {
		s.x.begin(contentType)
		if s.x.head {
			s.cancel(context.Canceled)
		}
	}
	if s.opened {
		begin()
		return s.ClientStream.RecvMsg(m)
	}
	// Either the call is over, or its server is not Keelson's and may be silent.
	begun := make(chan struct{})
	quiet := time.AfterFunc(s.x.gen.config.StreamHeaderWait, func() {
		defer close(begun)
		begin()
	})
	err := s.ClientStream.RecvMsg(m)
	if !quiet.Stop() {
		<-begun
	} else if err == nil || errors.Is(err, io.EOF) {
		begin()
	}
	return err
}

// forwardTrailers does for a stream what the mux does only for a single reply. The
// mux keeps its rules for trailers private, so it is shown such a reply.
func (s *stream) forwardTrailers() {
	trailer := s.Trailer()
	if len(trailer) == 0 {
		return
	}
	shown := headerOnly{}
	ctx := runtime.NewServerMetadataContext(s.ctx, runtime.ServerMetadata{TrailerMD: trailer})
	runtime.ForwardResponseMessage(ctx, s.x.mux, &runtime.JSONPb{}, shown, &s.x.request, &emptypb.Empty{})
	for _, name := range shown["Trailer"] {
		s.x.Header()[http.TrailerPrefix+name] = shown[name]
	}
}

// headerOnly is a ResponseWriter that keeps nothing else.
type headerOnly http.Header

func (h headerOnly) Header() http.Header       { return http.Header(h) }
func (headerOnly) Write(p []byte) (int, error) { return len(p), nil }
func (headerOnly) WriteHeader(int)             {}
