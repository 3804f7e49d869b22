package grpcserver

import (
	"encoding/binary"
	"net"
	"sync"
	"time"

	"golang.org/x/net/http2"
	"google.golang.org/grpc/credentials"

	"github.com/keelson/keelson/modules/serving"
)

// followedConn is a client's connection, above TLS. It follows the HTTP/2 frames that pass
// to learn what grpc-go does not tell: whether any call is in flight, counting one
// whose handler has returned but whose reply is still being sent. A drain can then
// wait for a slow reader, and yet not for an idle peer that ignores its ping.
type followedConn struct {
	net.Conn
	busy func(bool)

	mu      sync.Mutex // guards the rest
	in, out frameScanner
	open    map[uint32]struct{} // streams
	latest  uint32              // the highest stream opened
	writing bool
	closed  bool
}

func (w *followedConn) Read(p []byte) (int, error) {
	n, err := w.Conn.Read(p)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed { // the client has been told that these calls were not seen
		return 0, net.ErrClosed
	}
	w.in.scan(p[:n], func(kind http2.FrameType, _ http2.Flags, stream uint32) {
		switch {
		case kind == http2.FrameHeaders && stream > w.latest:
			w.latest, w.open[stream] = stream, struct{}{}
			w.busy(true)
		case kind == http2.FrameRSTStream:
			w.ended(stream)
		case kind == http2.FrameWindowUpdate && stream != 0: // it is still reading a reply
			w.ended(0)
		}
	})
	return n, err
}

func (w *followedConn) Write(p []byte) (int, error) {
	w.mu.Lock()
	w.writing = true
	w.mu.Unlock()
	n, err := w.Conn.Write(p)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.writing = false
	w.out.scan(p[:n], func(kind http2.FrameType, flags http2.Flags, stream uint32) {
		if kind == http2.FrameRSTStream || kind == http2.FrameHeaders && flags.Has(http2.FlagHeadersEndStream) {
			w.ended(stream)
		}
	})
	return n, err
}

func (w *followedConn) ended(stream uint32) {
	delete(w.open, stream)
	if len(w.open) == 0 && w.latest > 0 {
		w.busy(false)
	}
}

// goAwayTimeout keeps a peer that does not read from holding up a drain.
const goAwayTimeout = 50 * time.Millisecond

// sendGoAway names the last call seen in a GOAWAY, so that a client safely sends any
// later one again on its next connection. It refuses if a call has just arrived.
func (w *followedConn) sendGoAway() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.open) > 0 {
		return false
	}
	if !w.closed && !w.writing && w.out.between() && w.SetWriteDeadline(time.Now().Add(goAwayTimeout)) == nil {
		_ = http2.NewFramer(w.Conn, nil).WriteGoAway(w.latest, http2.ErrCodeNo, nil) // the peer may be gone
	}
	w.closed = true
	return true
}

// frameScanner finds the frame headers in one direction of a connection.
type frameScanner struct {
	header [9]byte
	have   int // bytes of the next header
	skip   int // bytes before it
	seen   bool
}

func (f *frameScanner) scan(p []byte, each func(http2.FrameType, http2.Flags, uint32)) {
	for len(p) > f.skip {
		p, f.skip = p[f.skip:], 0
		n := copy(f.header[f.have:], p)
		p, f.have = p[n:], f.have+n
		if f.have == len(f.header) {
			f.have, f.skip, f.seen = 0, int(binary.BigEndian.Uint32(f.header[:])>>8), true
			each(http2.FrameType(f.header[3]), http2.Flags(f.header[4]), binary.BigEndian.Uint32(f.header[5:])&^(1<<31))
		}
	}
	f.skip -= len(p)
}

// between reports whether a whole frame has just passed.
func (f *frameScanner) between() bool { return f.seen && f.have == 0 && f.skip == 0 }

// followedCredentials is transport credentials that make each connection a followedConn.
type followedCredentials struct {
	credentials.TransportCredentials
}

func (c followedCredentials) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := c.TransportCredentials.ServerHandshake(raw)
	if err != nil {
		return nil, nil, err
	}
	w := &followedConn{Conn: conn, in: frameScanner{skip: len(http2.ClientPreface)}, open: map[uint32]struct{}{}}
	w.busy = serving.Follow(raw, w.sendGoAway)
	return w, info, nil
}
