package httpserver

import (
	"io"
	"net/http"
	"strings"

	"github.com/keelson/keelson/modules/serving"
)

func (w *reply) EnableFullDuplex() error {
	w.x.body.makeStream()
	w.x.admission.Exempt()
	return w.controller().EnableFullDuplex()
}

// streamIsUnfinished reports whether this is an HTTP/1 stream whose body has not ended.
func (w *reply) streamIsUnfinished() bool {
	return w.x.original.ProtoMajor == 1 && w.x.body.streaming.Load() && !w.x.body.whole.Load()
}

// promisedReuse reports whether a header has gone out that lets the client send another
// request. net/http reads the body to its end before it sends one.
func (w *reply) promisedReuse() bool {
	return w.headerSent() && w.Header().Get("Connection") != "close" && w.x.original.Header["Expect"] == nil
}

// abandonBody ends the connection with the reply. net/http would wait for the rest of
// the body, with no deadline, and if that failed would read it as the next request.
func (w *reply) abandonBody() {
	serving.StopReading(w.x.original)
	// Once the header has been sent, the only way to make net/http close the connection after
	// the reply is to exceed the limit of a MaxBytesReader.
	_, _ = io.Copy(io.Discard, http.MaxBytesReader(w.ResponseWriter, io.NopCloser(strings.NewReader("x")), 0))
}
