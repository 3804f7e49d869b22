package httpserver_test

import (
	"io"
	"net/http"
	"testing"
	"time"
)

// unfinished runs a test for each way in which an HTTP/1 stream can end before its body.
func unfinished(t *testing.T, timeout time.Duration, test func(*testing.T, *rig, wire)) {
	t.Parallel()
	for framing, rest := range map[string]string{"sized": "Content-Length: 100\r\n\r\nx", "chunked": "Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n"} {
		for _, reader := range []string{"idle", "waiting"} {
			t.Run(framing+" "+reader, func(t *testing.T) {
				t.Parallel()
				r := serve(t, http1, routes{"/": say("another request"), "/stream": func(w http.ResponseWriter, r *http.Request) {
					check(t, http.NewResponseController(w).EnableFullDuplex())
					_, _ = r.Body.Read(make([]byte, 1))
					if reader == "waiting" { // as the gateway's generated code is
						go io.Copy(io.Discard, r.Body) //nolint:errcheck // it fails when the handler returns
						time.Sleep(short)
					}
					push(w, "over")
				}}, func(r *rig) { r.config.ReadTimeout = timeout })
				client := r.dial("POST /stream HTTP/1.1\r\nHost: a\r\n" + rest)
				reply, err := http.ReadResponse(client.Reader, nil)
				collect(reply, err).want(t, http.StatusOK, "over")
				if err == nil && !reply.Close {
					t.Error("the client was not told that the connection would close")
				}
				test(t, r, client)
			})
		}
	}
}

func TestTheRestOfAStreamsBodyIsNeverTakenForARequest(t *testing.T) {
	unfinished(t, short, func(t *testing.T, _ *rig, client wire) {
		time.Sleep(4 * short)
		_, _ = io.WriteString(client.Conn, "GET / HTTP/1.1\r\nHost: a\r\n\r\n") // the connection should be closed
		if got := client.answer(); got.err == nil {
			t.Errorf("got %v", got)
		}
	})
}

func TestAStreamThatHasEndedBeforeItsBodyDoesNotHoldAStop(t *testing.T) {
	unfinished(t, time.Hour, func(t *testing.T, r *rig, _ wire) { check(t, receive(t, later(r.stop))) })
}

func TestAReadThatOutlivesItsHandlerHoldsNeitherTheReplyNorAStop(t *testing.T) {
	for name, expect := range map[string]string{"plain": "", "after 100 Continue": "Expect: 100-continue\r\n"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := serve(t, http1, routes{"/": http.TimeoutHandler(http.HandlerFunc(echo), 5*short, "too slow").ServeHTTP},
				func(r *rig) { r.config.ReadTimeout = time.Hour })
			client := r.dial("POST / HTTP/1.1\r\nHost: a\r\n" + expect + "Content-Length: 100\r\n\r\nx")
			got := client.answer()
			if got.status == http.StatusContinue {
				got = client.answer()
			}
			got.want(t, http.StatusServiceUnavailable, "too slow")
			check(t, receive(t, later(r.stop)))
		})
	}
}
