package gateway

import (
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
)

// pausingStream is a one-way stream from a client that may pause for any time.
//
// The generated code asks for the reply only after the body has ended. If the method
// returns first, as it does in a drain, a silent client would hold the request open. So
// the reply is awaited from the start, and the body is ended soon after it has come.
type pausingStream struct {
	grpc.ClientStream
	received chan struct{}
	reply    emptypb.Empty // its type is not yet known, so it is held as unknown fields
	err      error
}

// bodyEndDelay lets a client that is still sending finish its message, so that the
// method's status is reported, and not a message that was cut in two.
const bodyEndDelay = 250 * time.Millisecond

func newPausingStream(inner grpc.ClientStream, b *body) *pausingStream {
	s := &pausingStream{ClientStream: inner, received: make(chan struct{})}
	source := b.ReadCloser
	reader, writer := io.Pipe()
	b.ReadCloser = reader
	go func() { // ends with the request, at the latest
		_, err := io.Copy(writer, source)
		writer.CloseWithError(err)
	}()
	go func() { // ends with the call
		s.err = inner.RecvMsg(&s.reply)
		close(s.received)
		time.AfterFunc(bodyEndDelay, func() { writer.Close() })
	}()
	return s
}

func (s *pausingStream) RecvMsg(m any) error {
	<-s.received
	if s.err != nil {
		return s.err
	}
	s.err = io.EOF
	reply, _ := m.(proto.Message) // the generated code has no other kind
	return proto.Unmarshal(s.reply.ProtoReflect().GetUnknown(), reply)
}
