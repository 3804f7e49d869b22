package grpcclient

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/credentials"
)

// A peer that is frozen, or whose machine is gone, leaves its connection open, and would keep its
// share of the calls. grpc's keepalive cannot find that in time, since a server with grpc's defaults
// hangs up on a client that pings more often than every five minutes. But every HTTP/2 server must
// acknowledge a SETTINGS frame, and an empty one changes nothing.
const (
	// silenceStep is how often a connection is looked at. After one step in which nothing was read the
	// peer is asked, and after silentSteps the connection is closed.
	silenceStep = 5 * time.Second
	silentSteps = 3

	// These are from RFC 9113.
	prefaceSize       = 24
	frameHeaderSize   = 9
	frameHeaders      = 1
	frameContinuation = 9
	flagEndHeaders    = 4
	emptySettings     = "\x00\x00\x00\x04\x00\x00\x00\x00\x00"
)

// watchingCredentials puts a [watchedConn] above TLS, where the frames can be seen.
type watchingCredentials struct {
	credentials.TransportCredentials
}

func (c watchingCredentials) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := c.TransportCredentials.ClientHandshake(ctx, authority, raw)
	if err != nil {
		return nil, nil, err
	}
	watched := &watchedConn{Conn: conn, closed: make(chan struct{}), frames: frames{left: prefaceSize}}
	go watched.watch()
	return watched, info, nil
}

func (c watchingCredentials) Clone() credentials.TransportCredentials { return c }

// watchedConn closes itself when its peer no longer answers.
type watchedConn struct {
	net.Conn
	heard   atomic.Bool
	closed  chan struct{}
	closing sync.Once

	mu     sync.Mutex // is held during a write, and guards frames
	frames frames
}

func (c *watchedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.heard.Store(true)
	return n, err
}

func (c *watchedConn) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n, err := c.Conn.Write(p)
	c.frames.pass(p[:n])
	return n, err
}

func (c *watchedConn) Close() error {
	c.closing.Do(func() { close(c.closed) })
	return c.Conn.Close()
}

// watch counts steps and not time, so that a pause of this process is not held against the peer.
func (c *watchedConn) watch() {
	for silent := 0; ; {
		select {
		case <-time.After(silenceStep):
		case <-c.closed:
			return
		}
		if c.heard.Swap(false) {
			silent = 0
			continue
		}
		silent++
		if silent == silentSteps {
			c.Close()
			return
		}
		go c.ask() // a write can block until Close
	}
}

// ask leaves the question to the next step if grpc is in the middle of a frame.
func (c *watchedConn) ask() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.frames.atBoundary() {
		_, _ = c.Conn.Write([]byte(emptySettings)) // grpc's next read or write fails too
	}
}

// frames follows what an HTTP/2 client writes.
type frames struct {
	left      int    // of the preface, or of the current frame's payload
	header    []byte // what has been written of the next frame's header
	inHeaders bool   // a CONTINUATION frame must come next
}

func (f *frames) atBoundary() bool { return f.left == 0 && len(f.header) == 0 && !f.inHeaders }

func (f *frames) pass(p []byte) {
	for len(p) > 0 {
		n := min(f.left, len(p))
		f.left, p = f.left-n, p[n:]
		n = min(frameHeaderSize-len(f.header), len(p))
		f.header, p = append(f.header, p[:n]...), p[n:]
		if h := f.header; len(h) == frameHeaderSize {
			f.left, f.header = int(h[0])<<16|int(h[1])<<8|int(h[2]), h[:0]
			f.inHeaders = (h[3] == frameHeaders || h[3] == frameContinuation) && h[4]&flagEndHeaders == 0
		}
	}
}
