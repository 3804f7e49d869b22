package main

import (
	"bufio"
	"bytes"
	"context"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
)

// lightHTTPClient makes small HTTP/1 calls, each on an idle connection or else a new one. A call
// with net/http's client costs more than its refusal does, so that could not overload a server.
type lightHTTPClient struct {
	address string
	calls   atomic.Int64 // in flight

	mu   sync.Mutex // guards idle
	idle []*lightHTTPConn
}

// maxHTTPConns bounds the client, like a proxy's pool. A call that would pass it fails at once.
const maxHTTPConns = 5000

type lightHTTPConn struct {
	net.Conn
	in *bufio.Reader
}

// call sends a whole request, and reports whether the status was 200.
func (c *lightHTTPClient) call(ctx context.Context, request []byte) bool {
	defer c.calls.Add(-1)
	if c.calls.Add(1) > maxHTTPConns {
		return false
	}
	conn := c.takeIdle()
	if conn == nil {
		dialled, err := new(net.Dialer).DialContext(ctx, "tcp", c.address)
		if err != nil {
			return false
		}
		conn = &lightHTTPConn{dialled, bufio.NewReaderSize(dialled, 1024)}
	}
	deadline, _ := ctx.Deadline()
	check(conn.SetDeadline(deadline))
	served, reusable := conn.exchange(request)
	if !reusable {
		conn.Close()
		return served
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.idle = append(c.idle, conn)
	return served
}

func (c *lightHTTPClient) takeIdle() (conn *lightHTTPConn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := len(c.idle) - 1; last >= 0 {
		conn, c.idle = c.idle[last], c.idle[:last]
	}
	return conn
}

func (c *lightHTTPClient) close() {
	for conn := c.takeIdle(); conn != nil; conn = c.takeIdle() {
		conn.Close()
	}
}

// exchange reads only replies that have a Content-Length, as net/http gives every short one.
func (c *lightHTTPConn) exchange(request []byte) (served, reusable bool) {
	if _, err := c.Write(request); err != nil {
		return false, false
	}
	length, closing := 0, false
	for {
		line, err := c.in.ReadSlice('\n')
		if err != nil {
			return false, false
		}
		line = bytes.TrimSpace(line)
		if len(line) == 0 {
			_, err := c.in.Discard(length)
			return served && err == nil, !closing && err == nil
		}
		if value, is := bytes.CutPrefix(line, []byte("Content-Length: ")); is {
			length = must(strconv.Atoi(string(value)))
		}
		served = served || string(line) == "HTTP/1.1 200 OK"
		closing = closing || string(line) == "Connection: close"
	}
}
