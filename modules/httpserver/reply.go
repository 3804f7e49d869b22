package httpserver

import (
	"bufio"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/keelson/keelson/modules/overload"
	"github.com/keelson/keelson/modules/serving"
)

// reply is the ResponseWriter that handlers get. It notes what was sent, and bounds
// each wait for the client.
type reply struct {
	http.ResponseWriter
	x          *exchange
	status     int // zero until the final header is written
	bytes      int64
	hijacked   net.Conn
	flushed    bool
	replaced   bool        // the handler's body is dropped
	aborted    bool        // with http.ErrAbortHandler
	writeTimer *time.Timer // runs during a write that may block

	discardBegan    time.Time // when net/http may have begun to discard the body
	discardTimedOut bool      // that outlasted the read timeout

	ownDeadline atomic.Bool // the handler has set one for writes
	mu          sync.Mutex  // guards finished, against writeTimer and a body that is read in the background
	finished    bool
}

func (w *reply) WriteHeader(code int) {
	if w.replaced {
		return
	}
	if w.status != 0 || w.hijacked != nil || code < http.StatusOK && code != http.StatusSwitchingProtocols {
		w.ResponseWriter.WriteHeader(code)
		return
	}
	if refusal := w.x.body.refusal.Load(); refusal != 0 && code >= http.StatusBadRequest {
		code = int(refusal)
	}
	if code == http.StatusServiceUnavailable && w.x.admission.Refused() {
		w.prepareRefusal()
	}
	if code != http.StatusSwitchingProtocols && (w.streamIsUnfinished() || serving.Closing(w.x.original)) {
		w.Header().Set("Connection", "close")
	}
	if code == http.StatusNotFound && w.wrongMethod() {
		return
	}
	w.ResponseWriter.WriteHeader(code)
	w.status = code
}

// begin writes the header that a first write implies.
func (w *reply) begin() {
	if w.status == 0 && w.hijacked == nil {
		w.WriteHeader(http.StatusOK)
	}
}

// maxWrite is how much a client must take within one write timeout.
const maxWrite = 256 << 10

func (w *reply) Write(p []byte) (n int, err error) {
	w.begin()
	if w.replaced {
		return len(p), nil
	}
	for {
		next := p[n:min(n+maxWrite, len(p))]
		reading := w.startTimeout(len(next))
		wrote, err := w.ResponseWriter.Write(next)
		w.stopTimeout(reading)
		w.bytes += int64(wrote)
		n += wrote
		if err != nil || n == len(p) {
			return n, err
		}
	}
}

// ReadFrom keeps sendfile for files. Other sources may pause, which is no fault of the client's.
func (w *reply) ReadFrom(r io.Reader) (n int64, err error) {
	rest, limited := r.(*io.LimitedReader)
	direct, can := w.ResponseWriter.(io.ReaderFrom)
	if !limited || !can || w.status == 0 || w.replaced || !isRegularFile(rest.R) {
		return io.Copy(struct{ io.Writer }{w}, r)
	}
	for sent := int64(maxWrite); sent == maxWrite && err == nil; n += sent {
		reading := w.startTimeout(maxWrite)
		sent, err = direct.ReadFrom(io.LimitReader(rest.R, min(rest.N, maxWrite)))
		w.stopTimeout(reading)
		rest.N, w.bytes = rest.N-sent, w.bytes+sent
	}
	return n, err
}

func isRegularFile(r io.Reader) bool {
	file, is := r.(fs.File)
	if !is {
		return false
	}
	info, err := file.Stat()
	return err == nil && info.Mode().IsRegular()
}

func (w *reply) FlushError() error {
	w.begin()
	if w.hijacked != nil {
		return http.ErrHijacked
	}
	if w.x.original.ProtoMajor > 1 { // which is always full duplex
		w.x.body.makeStream()
	}
	defer w.stopTimeout(w.startTimeout(maxWrite))
	w.flushed = true
	w.x.admission.Exempt() // it is a stream
	return w.controller().Flush()
}

func (w *reply) Flush() { _ = w.FlushError() } // the next write reports a client that has gone

func (w *reply) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := w.controller().Hijack()
	if err == nil {
		w.hijacked = conn
		w.x.admission.Exempt()
		w.x.carriesStreams.Store(asksForH2C(w.x.original))
		w.x.body.unread.Store(false)
	}
	return conn, buffered, err
}

// CloseNotify is deprecated, but gin and others still assert it.
func (w *reply) CloseNotify() <-chan bool {
	notifier, _ := w.ResponseWriter.(interface{ CloseNotify() <-chan bool })
	return notifier.CloseNotify()
}

// asksForH2C reports whether r is the preface of HTTP/2, or an upgrade to it.
func asksForH2C(r *http.Request) bool {
	return r.Method == "PRI" || httpguts.HeaderValuesContainsToken(r.Header["Upgrade"], "h2c")
}

func (w *reply) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *reply) controller() *http.ResponseController {
	return http.NewResponseController(w.ResponseWriter)
}

// refuse answers for a request that is past a limit.
func (w *reply) refuse(code int) {
	if code == http.StatusServiceUnavailable {
		http.Error(w, overload.ErrOverloaded.Error(), code)
		return
	}
	text := "the request body did not arrive in time"
	if code == http.StatusRequestEntityTooLarge {
		text = fmt.Sprintf("the request body is over the limit of %v", w.x.pipeline.config.MaxRequestSize)
	}
	if w.x.original.ProtoMajor == 1 { // or net/http would wait for the body before it answers
		w.Header().Set("Connection", "close")
	}
	http.Error(w, text, code)
}

// fail answers 500 for a handler that did not return, and reports whether it could.
func (w *reply) fail() bool {
	if w.hijacked != nil {
		w.hijacked.Close()
		return false
	}
	if w.status != 0 || w.aborted {
		w.aborted = true
		return false
	}
	clear(w.Header()) // they describe a reply that never came
	w.Header().Set(requestIDHeader, w.x.ID)
	http.Error(w, http.StatusText(http.StatusInternalServerError), http.StatusInternalServerError)
	return true
}

// finish follows the handler. net/http then sends what is buffered and reads what is
// left of the body, under the deadlines that are set here.
func (w *reply) finish() {
	if w.hijacked == nil && !w.aborted {
		if refusal := w.x.body.refusal.Load(); refusal != 0 && w.status == 0 {
			w.refuse(int(refusal))
		}
		w.begin()
		w.setFinalDeadlines()
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.finished = true
}
