package grpcserver

import (
	"encoding/binary"
	"reflect"

	"go.uber.org/zap"
	"golang.org/x/net/http2"
	"google.golang.org/grpc"

	"github.com/keelson/keelson/modules/overload"
)

// inbound follows the messages that a client sends on one stream. grpc-go tells the size of
// a message only when all of it is in memory, which is too late to make room for it. The
// connection's lock guards it.
type inbound struct {
	prefix [5]byte // of the next message: a flag, and its size
	have   int     // bytes of that prefix
	skip   int64   // bytes before it

	seen, taken uint64         // messages
	large       []largeMessage // those that are seen and not taken; flow control bounds them
	compressed  bool           // the last that was seen
	ended       bool
	changed     chan struct{} // nil unless the call is waiting
}

type largeMessage struct {
	number uint64
	size   int64
}

func (in *inbound) scan(p []byte) {
	for int64(len(p)) > in.skip {
		p, in.skip = p[in.skip:], 0
		n := copy(in.prefix[in.have:], p)
		p, in.have = p[n:], in.have+n
		if in.have == len(in.prefix) {
			in.have, in.skip = 0, int64(binary.BigEndian.Uint32(in.prefix[1:]))
			in.seen++
			in.compressed = in.prefix[0] != 0
			if in.skip > overload.SmallRequest {
				in.large = append(in.large, largeMessage{in.seen, in.skip})
			}
			in.wake()
		}
	}
	in.skip -= int64(len(p))
}

func (in *inbound) end() {
	in.ended = true
	in.wake()
}

func (in *inbound) wake() {
	if in.changed != nil {
		close(in.changed)
		in.changed = nil
	}
}

// take returns the size of the next message if it is large, and otherwise zero. If nothing
// is known of it yet, take returns what to wait for.
func (in *inbound) take() (size int64, wait <-chan struct{}) {
	if in.taken == in.seen {
		if !in.ended {
			in.changed = make(chan struct{})
		}
		return 0, in.changed
	}
	in.taken++
	if len(in.large) > 0 && in.large[0].number == in.taken {
		size, in.large = in.large[0].size, in.large[1:]
	}
	return size, nil
}

// scanPayload is given each piece of a frame from the client, and how much of it is left.
func (w *followedConn) scanPayload(frame http2.FrameHeader, p []byte, left int) {
	in := w.open[frame.StreamID]
	if in == nil || frame.Type != http2.FrameData && frame.Type != http2.FrameHeaders {
		return
	}
	if frame.Type == http2.FrameData {
		if first := len(p)+left == int(frame.Length); first {
			w.padding = 0
			if frame.Flags.Has(http2.FlagDataPadded) && len(p) > 0 {
				w.padding, p = int(p[0]), p[1:]
			}
		}
		in.scan(p[:max(0, min(len(p), len(p)+left-w.padding))])
	}
	if left == 0 && frame.Flags.Has(http2.FlagDataEndStream) { // HEADERS has the same flag
		in.end()
	}
}

// nextMessageSize waits for the start of the call's next message, and returns its size if it
// is large. It is zero if the message is small, if none comes, or if that cannot be known.
func (c *call) nextMessageSize() int64 {
	if c.conn == nil {
		return 0
	}
	if c.streamID == 0 {
		c.streamID = c.findStreamID()
	}
	for {
		var size int64
		var wait <-chan struct{}
		c.conn.mu.Lock()
		if in := c.conn.open[c.streamID]; in != nil {
			size, wait = in.take()
			c.compressed = in.compressed
		}
		c.conn.mu.Unlock()
		if wait == nil {
			return size
		}
		select {
		case <-wait:
		case <-c.Done(): // the read that follows has the right error for this
			return 0
		}
	}
}

// streamIDField is where grpc-go keeps a stream's id, which it has no method to tell.
type streamIDField struct {
	of    reflect.Type
	index []int // nil if there is no such field
}

// findStreamID returns zero, which no stream has, if the id cannot be found.
func (c *call) findStreamID() uint32 {
	s := c.gen.server
	transport := reflect.Indirect(reflect.ValueOf(grpc.ServerTransportStreamFromContext(c.Context)))
	if transport.Kind() != reflect.Struct {
		return 0
	}
	field := s.streamID.Load()
	if field == nil || field.of != transport.Type() {
		field = &streamIDField{of: transport.Type()}
		if id, has := field.of.FieldByName("id"); has && id.Type.Kind() == reflect.Uint32 {
			field.index = id.Index
		}
		if s.streamID.Swap(field) == nil && field.index == nil {
			s.log.Warn("this version of grpc hides its streams, so request-memory is not enforced", zap.String("version", grpc.Version))
		}
	}
	if field.index == nil {
		return 0
	}
	return uint32(transport.FieldByIndex(field.index).Uint())
}
