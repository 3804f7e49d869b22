package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"net"
	"strconv"
	"sync"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/protobuf/proto"
)

// lightClient makes small unary gRPC calls on one connection. A call with grpc-go costs three
// times what its refusal does, so that client could not overload a server with equal cores.
type lightClient struct {
	net.Conn
	streams chan struct{} // has an element for each call in flight
	unsent  chan struct{} // tells the writer to flush

	mu      sync.Mutex // guards the rest
	out     *bufio.Writer
	frames  *http2.Framer
	header  bytes.Buffer
	encoder *hpack.Encoder
	next    uint32
	waiting map[uint32]chan bool
}

// maxStreams is the default of grpc.max-streams. More calls wait in the client.
const maxStreams = 1000

func dialLightClient(address string) *lightClient {
	const bufferSize = 64 << 10
	conn := must(net.Dial("tcp", address))
	c := &lightClient{
		Conn: conn, streams: make(chan struct{}, maxStreams), unsent: make(chan struct{}, 1),
		out: bufio.NewWriterSize(conn, bufferSize), next: 1, waiting: map[uint32]chan bool{},
	}
	c.frames, c.encoder = http2.NewFramer(c.out, nil), hpack.NewEncoder(&c.header)
	must(c.out.WriteString(http2.ClientPreface))
	check(c.frames.WriteSettings())
	check(c.frames.WriteWindowUpdate(0, 1<<30))
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		c.readReplies(http2.NewFramer(nil, bufio.NewReaderSize(conn, bufferSize)))
	}()
	go c.flushUntil(closed)
	return c
}

// write ignores errors: the calls on a broken connection time out, and are not counted as served.
func (c *lightClient) write(frames func() error) {
	c.mu.Lock()
	_ = frames()
	c.mu.Unlock()
	select {
	case c.unsent <- struct{}{}:
	default:
	}
}

func (c *lightClient) flushUntil(closed <-chan struct{}) {
	for {
		select {
		case <-c.unsent:
			time.Sleep(time.Millisecond) // so that calls share a write
			c.mu.Lock()
			_ = c.out.Flush()
			c.mu.Unlock()
		case <-closed:
			return
		}
	}
}

func (c *lightClient) readReplies(from *http2.Framer) {
	var served bool
	decoder := hpack.NewDecoder(4096, func(f hpack.HeaderField) { served = served || f.Name == "grpc-status" && f.Value == "0" })
	for {
		frame, err := from.ReadFrame()
		if err != nil {
			return
		}
		served = false
		switch frame := frame.(type) {
		case *http2.SettingsFrame:
			if !frame.IsAck() {
				c.write(c.frames.WriteSettingsAck)
			}
		case *http2.RSTStreamFrame:
			c.end(frame.StreamID, false)
		case *http2.HeadersFrame:
			must(decoder.Write(frame.HeaderBlockFragment()))
			if frame.StreamEnded() {
				c.end(frame.StreamID, served)
			}
		}
	}
}

func (c *lightClient) end(stream uint32, served bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if result, waits := c.waiting[stream]; waits {
		delete(c.waiting, stream)
		result <- served
	}
}

// call reports whether the status was OK.
func (c *lightClient) call(ctx context.Context, method string, request proto.Message) bool {
	select {
	case c.streams <- struct{}{}:
		defer func() { <-c.streams }()
	case <-ctx.Done():
		return false
	}
	const prefix = 5
	data := must(proto.MarshalOptions{}.MarshalAppend(make([]byte, prefix, 64), request))
	binary.BigEndian.PutUint32(data[1:], uint32(len(data)-prefix))
	result := make(chan bool, 1)
	var stream uint32
	c.write(func() error {
		stream, c.next = c.next, c.next+2
		c.waiting[stream] = result
		_ = c.frames.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, BlockFragment: c.encodeHeader(ctx, method), EndHeaders: true})
		return c.frames.WriteData(stream, true, data)
	})
	select {
	case served := <-result:
		return served
	case <-ctx.Done():
		c.write(func() error { return c.frames.WriteRSTStream(stream, http2.ErrCodeCancel) })
		c.end(stream, false)
		return false
	}
}

func (c *lightClient) encodeHeader(ctx context.Context, method string) []byte {
	c.header.Reset()
	for _, f := range [][2]string{{":method", "POST"}, {":scheme", "http"}, {":path", method}, {":authority", "server"}, {"content-type", "application/grpc"}, {"te", "trailers"}} {
		check(c.encoder.WriteField(hpack.HeaderField{Name: f[0], Value: f[1]}))
	}
	if deadline, has := ctx.Deadline(); has {
		check(c.encoder.WriteField(hpack.HeaderField{Name: "grpc-timeout", Value: strconv.FormatInt(max(0, time.Until(deadline).Microseconds()), 10) + "u"}))
	}
	return c.header.Bytes()
}
