package httpserver_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/net/http2"
	wrapper "golang.org/x/net/http2/h2c" //nolint:staticcheck // deprecated, but many programs still use it

	"github.com/keelson/keelson/modules/httpserver"
)

func TestEachStreamUnderTheH2CWrapperIsARequestOfItsOwn(t *testing.T) {
	t.Parallel()
	r := newRig(t, h2c, routes{"/": echo, "/stream": func(w http.ResponseWriter, r *http.Request) {
		push(w, "hello")
		<-httpserver.Draining(r.Context())
		push(w, "goodbye")
	}}, func(r *rig) { r.config.H2C, r.config.MaxRequestSize = false, 8 })
	check(t, r.Use(func(next http.Handler) http.Handler { return wrapper.NewHandler(next, &http2.Server{}) })) //nolint:staticcheck // as above
	r.start()

	first, second := r.do(http.MethodPost, "/", unsized("one")), r.do(http.MethodPost, "/", unsized("two"))
	second.want(t, http.StatusOK, "two")
	if id := first.header.Get("X-Request-Id"); id == "" || id == second.header.Get("X-Request-Id") {
		t.Errorf("the ids are %q and %q", id, second.header.Get("X-Request-Id"))
	}
	r.do(http.MethodPost, "/", unsized(strings.Repeat("x", 9))).want(t, http.StatusRequestEntityTooLarge, "")

	// Frames that arrive with the preface make the wrapper use a connection of its own type.
	idle := r.dial(http2.ClientPreface + "\x00\x00\x00\x04\x00\x00\x00\x00\x00")
	_, err := http2.NewFramer(nil, idle.Reader).ReadFrame()
	check(t, err)

	stream := r.open(http.MethodGet, "/stream", nil)
	wantLine(t, stream, "hello")
	stopped := later(r.stop)
	wantLine(t, stream, "goodbye")
	wantEnd(t, stream)
	check(t, receive(t, stopped))
	if r.logs.Len() > 0 {
		t.Errorf("logged %v", r.logs.All())
	}
}

func TestAStreamOfMessagesFromAClientMayPause(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		r := serve(t, p, routes{"/": echo}, func(r *rig) { r.config.ReadTimeout = short })
		body, sender := io.Pipe()
		go func() {
			defer sender.Close()
			fmt.Fprint(sender, "early ")
			<-later(func() answer { // outlasts the timeout
				stalled, keep := io.Pipe()
				defer keep.Close()
				return r.do(http.MethodPost, "/", stalled)
			})
			fmt.Fprint(sender, "late")
		}()
		req := r.request(http.MethodPost, "/", body)
		req.Header.Set("Content-Type", "application/connect+proto")
		send(r.transport, req).want(t, http.StatusOK, "early late")
	})
}
