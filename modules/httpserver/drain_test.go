package httpserver_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpserver"
)

func descriptors(t *testing.T) int {
	open, err := os.ReadDir("/dev/fd")
	check(t, err)
	return len(open)
}

func TestAHundredRestartsUnderSixteenClientsLoseNothing(t *testing.T) {
	for _, c := range []struct {
		protocol protocol
		fresh    bool // a new connection for each request
		restarts int
	}{{http1, true, 100}, {http1, false, 100}, {http1TLS, false, 20}, {http2TLS, false, 20}, {h2c, false, 20}} {
		t.Run(fmt.Sprintf("%s, fresh %v", c.protocol, c.fresh), func(t *testing.T) {
			r := newRig(t, c.protocol, routes{"POST /": echo})
			r.transport.DisableKeepAlives = c.fresh
			check(t, r.start().stop()) // so that the runtime's own descriptors are counted
			before, goroutines := descriptors(t), goleak.IgnoreCurrent()
			r.start()

			var served, retired atomic.Int64
			var done atomic.Bool
			var clients sync.WaitGroup
			defer clients.Wait()
			defer done.Store(true)
			for range 16 {
				own := r.otherClient()
				clients.Go(func() {
					defer own.CloseIdleConnections()
					for !done.Load() {
						// net/http never repeats a POST that a server may have seen. It does
						// move one that HTTP/2's GOAWAY has refused, as the protocol intends.
						req := r.request(http.MethodPost, "/", strings.NewReader("order"))
						if !c.protocol.multiplexed() {
							req.GetBody = nil
						}
						a := send(own, req)
						a.want(t, http.StatusOK, "order")
						if a.closing {
							retired.Add(1)
						}
						served.Add(1)
					}
				})
			}
			for i := 0; i < c.restarts && !t.Failed(); i++ {
				from := served.Load()
				eventually(t, "the generation has served", func() bool { return served.Load() >= from+32 })
				check(t, r.restart())
			}
			done.Store(true)
			clients.Wait()
			t.Logf("%d requests, %d told to close", served.Load(), retired.Load())
			if !c.protocol.multiplexed() && retired.Load() < int64(c.restarts) {
				t.Error("connections were not retired by Connection: close")
			}
			check(t, r.stop())
			eventually(t, "the descriptors are closed", func() bool { return descriptors(t) <= before })
			eventually(t, "the goroutines have ended", func() bool { return goleak.Find(goroutines) == nil })
		})
	}
}

func TestACallInFlightFinishesWithALiveContextWhileTheNextGenerationServes(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		began, draining, release := make(chan bool, 1), make(chan bool, 1), make(chan bool)
		r := serve(t, p, routes{"/": say("new"), "/slow": func(w http.ResponseWriter, r *http.Request) {
			began <- true
			<-httpserver.Draining(r.Context())
			draining <- true
			<-release
			fmt.Fprint(w, r.Context().Err(), " ", lifecycle.Ended(r.Context()))
		}})
		slow := later(func() answer { return r.get("/slow") })
		receive(t, began)
		check(t, r.restart())
		receive(t, draining)
		other := r.otherClient()
		defer other.CloseIdleConnections()
		send(other, r.request(http.MethodGet, "/", nil)).want(t, http.StatusOK, "new")
		close(release)
		a := receive(t, slow)
		a.want(t, http.StatusOK, "<nil> false")
		if !p.multiplexed() && !a.closing {
			t.Error("the reply did not say Connection: close")
		}
	})
}

func TestAStopTellsAwaitsAndClosesAnEventStream(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		release := make(chan bool)
		r := serve(t, p, routes{"/": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			push(w, "data: hello")
			<-httpserver.Draining(r.Context())
			push(w, "data: told")
			<-release
			push(w, "data: goodbye")
		}})
		stream := r.open(http.MethodGet, "/", nil)
		wantLine(t, stream, "data: hello")
		stopped := later(r.stop)
		wantLine(t, stream, "data: told")
		if _, err := net.Dial("tcp", r.Addr().String()); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("a new connection during the last drain got %v, want a refusal", err)
		}
		wantPending(t, stopped)
		close(release)
		wantLine(t, stream, "data: goodbye")
		wantEnd(t, stream)
		check(t, receive(t, stopped))
	})
}

// wantPending outwaits the allowance of a connection that has no call in flight.
func wantPending(t *testing.T, stopped <-chan error) {
	t.Helper()
	select {
	case err := <-stopped:
		t.Fatalf("the stop did not wait, and returned %v", err)
	case <-time.After(600 * time.Millisecond):
	}
}

func TestAStopTellsAndAwaitsAHijackedConnectionThatOutlivesItsHandler(t *testing.T) {
	t.Parallel()
	r := serve(t, http1, routes{"/": func(w http.ResponseWriter, r *http.Request) {
		conn, buffered, _ := w.(http.Hijacker).Hijack()
		go func() {
			defer conn.Close()
			fmt.Fprintln(conn, "hello")
			<-httpserver.Draining(r.Context())
			fmt.Fprintln(conn, "told")
			line, _ := buffered.ReadString('\n')
			fmt.Fprint(conn, line)
		}()
	}})
	conn := r.dial("GET / HTTP/1.1\r\nHost: a\r\n\r\n")
	wantLine(t, conn.Reader, "hello")
	stopped := later(r.stop)
	wantLine(t, conn.Reader, "told")
	wantPending(t, stopped)
	fmt.Fprintln(conn, "goodbye")
	wantLine(t, conn.Reader, "goodbye")
	wantEnd(t, conn.Reader)
	check(t, receive(t, stopped))
}

func TestAtTheDeadlineCallsAreCancelledAndTheirRepliesCut(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		r := serve(t, p, routes{"/": say("next"), "/deaf": func(w http.ResponseWriter, r *http.Request) {
			push(w, "hello")
			<-r.Context().Done()
		}}, func(r *rig) { r.config.RestartDrain = 50 * time.Millisecond })
		stream := r.open(http.MethodGet, "/deaf", nil)
		check(t, r.restart())
		if _, err := io.ReadAll(stream); err == nil {
			t.Error("a reply that was cut looks complete")
		}
		if r.logs.FilterMessageSnippet("the drain ran out of time").Len() != 1 {
			t.Errorf("the cut was not logged: %v", r.logs.All())
		}
		r.get("/").want(t, http.StatusOK, "next")
	})
}

func TestAtTheDeadlineAHijackedConnectionIsClosed(t *testing.T) {
	t.Parallel()
	r := serve(t, http1, routes{"/": func(w http.ResponseWriter, _ *http.Request) {
		conn, buffered, _ := http.NewResponseController(w).Hijack()
		fmt.Fprintln(conn, "hello")
		_, _ = buffered.ReadByte()
	}}, func(r *rig) { r.config.RestartDrain = 50 * time.Millisecond })
	conn := r.dial("GET / HTTP/1.1\r\nHost: a\r\n\r\n")
	wantLine(t, conn.Reader, "hello")
	check(t, r.restart())
	wantEnd(t, conn.Reader)
}

func stuck(t *testing.T) routes {
	return routes{"/": say("next"), "/stuck": func(w http.ResponseWriter, _ *http.Request) {
		push(w, "hello")
		<-t.Context().Done()
	}}
}

func TestAHandlerStuckForEverEndsTheStopOnTimeAndNamesTheServer(t *testing.T) {
	t.Parallel()
	r := serve(t, http1, stuck(t), func(r *rig) { r.options = append(r.options, lifecycle.StopTimeout(3*time.Second)) })
	r.open(http.MethodGet, "/stuck", nil)
	err := r.stop()
	wantError(t, err, "http", "handlers still running")
	if _, abandoned := errors.AsType[*lifecycle.AbandonedError](err); abandoned {
		t.Error("the server overran its deadline")
	}
}

func TestAHandlerStuckForEverDoesNotKeepTheNextGenerationAway(t *testing.T) {
	t.Parallel()
	r := serve(t, http1, stuck(t), func(r *rig) { r.config.RestartDrain = 10 * time.Millisecond })
	r.open(http.MethodGet, "/stuck", nil)
	check(t, r.restart())
	r.get("/").want(t, http.StatusOK, "next")
	eventually(t, "it is logged", func() bool { return r.logs.FilterMessage("the drain after a restart failed").Len() == 1 })
	wantError(t, r.stop(), "handlers still running")
}

// The deadlines and timeouts here are all past the test's patience.
func TestConnectionsWithNoCallInFlightDoNotHoldAStop(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		r := serve(t, p, routes{"/": say("ok")}, func(r *rig) { r.config.HeaderTimeout = time.Hour })
		idle := []wire{r.dial("")}
		if r.scheme == "http" {
			idle = append(idle, r.dial("GET / HTTP/1.1\r\nHost:"))
		}
		if p == h2c { // it ignores GOAWAY
			idle = append(idle, r.dial("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\x00\x00\x00\x04\x00\x00\x00\x00\x00"))
		}
		r.get("/").want(t, http.StatusOK, "ok") // so those before it have been accepted
		check(t, receive(t, later(r.stop)))
		for _, conn := range idle {
			if _, err := io.ReadAll(conn.Reader); errors.Is(err, os.ErrDeadlineExceeded) {
				t.Error("a connection was left open")
			}
		}
	})
}

func TestAConnectionThatWasJustAcceptedMayStillSendItsRequest(t *testing.T) {
	conns := make(chan wire, 1)
	r := serve(t, http1, routes{"/": say("ok"), "/signal": func(w http.ResponseWriter, r *http.Request) {
		push(w, "hello")
		<-httpserver.Draining(r.Context())
		fmt.Fprint(<-conns, "GET / HTTP/1.1\r\nHost: a\r\n\r\n")
	}})
	conn := r.dial("")
	conns <- conn
	r.open(http.MethodGet, "/signal", nil)
	stopped := later(r.stop)
	a := conn.answer()
	a.want(t, http.StatusOK, "ok")
	if !a.closing {
		t.Error("the reply did not say Connection: close")
	}
	r.transport.CloseIdleConnections()
	check(t, receive(t, stopped))
}

func TestADrainWaitsForASlowClientToTakeItsReply(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		large := strings.Repeat("x", 12<<20)
		r := serve(t, p, routes{"/": say(large)})
		body := r.open(http.MethodGet, "/", nil)
		stopped := later(r.stop)
		wantPending(t, stopped)
		if n, err := io.Copy(io.Discard, body); err != nil || int(n) != len(large) {
			t.Errorf("read %d bytes, %v", n, err)
		}
		check(t, receive(t, stopped))
	})
}

func TestTheDefaultMiddlewareAllocatesLittle(t *testing.T) {
	handler := say("ok")
	cost := func(address string) float64 {
		conn, err := net.Dial("tcp", address)
		check(t, err)
		defer conn.Close()
		request, reply := []byte("GET / HTTP/1.1\r\nHost: a\r\n\r\n"), make([]byte, 1024)
		return testing.AllocsPerRun(500, func() {
			_, _ = conn.Write(request) // the read reports it
			_, err := conn.Read(reply)
			check(t, err)
		})
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	mux := http.NewServeMux()
	mux.Handle("/", handler)
	bare := &http.Server{Handler: mux}
	go func() { _ = bare.Serve(l) }()
	defer bare.Shutdown(context.Background()) //nolint:errcheck // it has no deadline to miss
	runtime.GC()
	floor, ours := cost(l.Addr().String()), cost(serve(t, http1, routes{"/": handler}).Addr().String())
	t.Logf("%v allocations, to the bare server's %v", ours, floor)
	if ours > floor+8 {
		t.Error("too many")
	}
}
