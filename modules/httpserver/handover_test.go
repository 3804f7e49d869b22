package httpserver_test

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/keelson/keelson/modules/httpserver"
)

func TestAnIdleConnectionOutlastsRestartsAndIsClosedByAStop(t *testing.T) {
	for _, p := range []protocol{http1, http1TLS, h2c} {
		// With h2c, the server looks at the first bytes twice.
		t.Run(string(p), func(t *testing.T) {
			t.Parallel()
			generations := make(chan (<-chan struct{}), 1)
			r := serve(t, p, routes{"/": func(w http.ResponseWriter, r *http.Request) {
				select {
				case <-httpserver.Draining(r.Context()):
					fmt.Fprint(w, "draining ")
				default:
				}
				fmt.Fprint(w, r.Context().Err(), " ", r.TLS != nil)
			}, "/generation": func(_ http.ResponseWriter, r *http.Request) {
				server, _ := r.Context().Value(http.ServerContextKey).(*http.Server)
				shutDown := make(chan struct{})
				server.RegisterOnShutdown(func() { close(shutDown) })
				generations <- shutDown
			}})
			dial := func() wire {
				w := r.dial("")
				if p == http1TLS {
					config := r.transport.TLSClientConfig.Clone()
					config.ServerName = "localhost"
					secure := tls.Client(w.Conn, config)
					check(t, secure.Handshake())
					w = wire{secure, bufio.NewReader(secure)}
				}
				return w
			}
			ask := func(w wire, path, header, want string) {
				t.Helper()
				_, err := io.WriteString(w.Conn, "POST "+path+" HTTP/1.1\r\nHost: x\r\n"+header+"\r\n")
				check(t, err)
				w.answer().want(t, http.StatusOK, want)
			}
			restart := func() {
				ask(dial(), "/generation", "Connection: close\r\n", "")
				check(t, r.restart())
				receive(t, receive(t, generations))
			}
			want := fmt.Sprint("<nil> ", p == http1TLS)
			used, neverAgain, unused := dial(), dial(), dial()
			ask(used, "/", "", want)
			ask(neverAgain, "/", "", want)
			restart()
			ask(unused, "/", "Connection: close\r\n", want)
			restart()
			ask(used, "/", "", want)
			ask(used, "/", "", want)
			check(t, r.stop())
			wantEnd(t, used.Reader)
			wantEnd(t, neverAgain.Reader)
		})
	}
}

func TestCallsThatARestartCutsAreCounted(t *testing.T) {
	began, release := make(chan bool), make(chan bool)
	r := serve(t, http1, routes{"/": func(http.ResponseWriter, *http.Request) {
		began <- true
		<-release
	}}, func(r *rig) { r.config.RestartDrain = time.Millisecond })
	wantMetrics := func(stuck float64) {
		t.Helper()
		eventually(t, fmt.Sprint("one call is cut, and ", stuck, " stuck"), func() bool {
			families, err := r.registry.Gather()
			check(t, err)
			values := map[string]float64{}
			for _, family := range families {
				first := family.GetMetric()[0]
				values[family.GetName()] = first.GetCounter().GetValue() + first.GetGauge().GetValue()
			}
			return values["keelson_drain_cut_calls_total"] == 1 && values["keelson_drain_stuck_handlers"] == stuck
		})
	}
	r.dial("GET / HTTP/1.1\r\nHost: x\r\n\r\n")
	receive(t, began)
	check(t, r.restart())
	wantMetrics(1)
	close(release)
	wantMetrics(0)
}
