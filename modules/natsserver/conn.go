package natsserver

import (
	"bytes"
	"errors"
	"io"
	"net"
	"sync"
	"time"
)

const (
	// handshakeWrites covers a client's writes up to its first PING, with or without TLS.
	handshakeWrites = 6
	closeWait       = 100 * time.Millisecond
)

// inProcessConn is the client's end of a pipe to the server.
//
// A pipe has no buffer, and a handshake assumes one. A server that refuses a client stops
// reading and writes why, while the client is still writing and reads only afterwards.
// Both would wait until a deadline, and the reason would be lost. So the first writes
// return at once, and reach the pipe in the background.
type inProcessConn struct {
	net.Conn
	onWrite func()

	mu      sync.Mutex // guards the rest
	writes  int
	written chan struct{} // closed once the background writes so far have ended
}

func newInProcessConn(pipe net.Conn, onWrite func()) *inProcessConn {
	c := &inProcessConn{Conn: pipe, onWrite: onWrite, written: make(chan struct{})}
	close(c.written)
	return c
}

func (c *inProcessConn) Write(p []byte) (int, error) {
	c.onWrite()
	c.mu.Lock()
	previous := c.written
	if c.writes == handshakeWrites {
		c.mu.Unlock()
		<-previous
		return c.Conn.Write(p)
	}
	c.writes++
	written := make(chan struct{})
	c.written = written
	c.mu.Unlock()

	data := bytes.Clone(p)
	go func() {
		defer close(written)
		<-previous
		// The reader learns of a failure: from the server if that closed the pipe, and else from this.
		if _, err := c.Conn.Write(data); err != nil && !errors.Is(err, io.ErrClosedPipe) {
			_ = c.Conn.Close()
		}
	}()
	return len(p), nil
}

// Close gives the background writes a moment, and then ends them.
func (c *inProcessConn) Close() error {
	c.mu.Lock()
	written := c.written
	c.mu.Unlock()
	select {
	case <-written:
	case <-time.After(closeWait):
	}
	err := c.Conn.Close()
	<-written
	return err
}
