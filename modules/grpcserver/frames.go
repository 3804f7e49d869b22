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
	raw    net.Conn // below TLS
	gen    *generation
	busy   func(bool)
	stalls stallWatch

	mu          sync.Mutex // guards the rest
	in, out     frameScanner
	open        map[uint32]*inbound // streams
	latest      uint32              // the highest stream opened
	padding     int                 // of the DATA frame that is being read
	writes      uint64              // that have ended
	replyFrames uint64              // HEADERS and DATA that have been written
	writing     bool
	closed      bool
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
			w.latest, w.open[stream] = stream, &inbound{}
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
	w.writes++
	w.out.scan(p[:n], func(kind http2.FrameType, flags http2.Flags, stream uint32) {
		if kind == http2.FrameHeaders || kind == http2.FrameData {
			w.replyFrames++
		}
		if kind == http2.FrameRSTStream || kind == http2.FrameHeaders && flags.Has(http2.FlagHeadersEndStream) {
			w.ended(stream)
		}
	})
	return n, err
}

func (w *followedConn) Close() error {
	w.stalls.stop()
	w.gen.conns.Delete(w.raw)
	return w.Conn.Close()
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

	// payload, if it is set, is given the pieces of each frame's payload, and how much of that
	// is left. An empty payload is one piece.
	payload func(frame http2.FrameHeader, p []byte, left int)
	frame   http2.FrameHeader // the latest
}

func (f *frameScanner) scan(p []byte, each func(http2.FrameType, http2.Flags, uint32)) {
	for len(p) > 0 {
		if f.skip > 0 {
			n := min(len(p), f.skip)
			f.pass(p[:n])
			p = p[n:]
			continue
		}
		n := copy(f.header[f.have:], p)
		p, f.have = p[n:], f.have+n
		if f.have < len(f.header) {
			return
		}
		f.frame = http2.FrameHeader{
			Length: binary.BigEndian.Uint32(f.header[:]) >> 8, Type: http2.FrameType(f.header[3]), Flags: http2.Flags(f.header[4]),
			StreamID: binary.BigEndian.Uint32(f.header[5:]) &^ (1 << 31),
		}
		f.have, f.skip, f.seen = 0, int(f.frame.Length), true
		each(f.frame.Type, f.frame.Flags, f.frame.StreamID)
		if f.skip == 0 {
			f.pass(nil)
		}
	}
}

func (f *frameScanner) pass(piece []byte) {
	f.skip -= len(piece)
	if f.seen && f.payload != nil {
		f.payload(f.frame, piece, f.skip)
	}
}

// between reports whether a whole frame has just passed.
func (f *frameScanner) between() bool { return f.seen && f.have == 0 && f.skip == 0 }

// followedCredentials is transport credentials that make each connection a followedConn.
type followedCredentials struct {
	credentials.TransportCredentials
	gen *generation
}

func (c followedCredentials) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := c.TransportCredentials.ServerHandshake(raw)
	if err != nil {
		return nil, nil, err
	}
	w := &followedConn{Conn: conn, raw: raw, gen: c.gen, open: map[uint32]*inbound{}}
	w.in = frameScanner{skip: len(http2.ClientPreface), payload: w.scanPayload}
	c.gen.conns.Store(raw, w)
	w.watchForStalls()
	w.busy = serving.Follow(raw, w.sendGoAway)
	return w, info, nil
}
