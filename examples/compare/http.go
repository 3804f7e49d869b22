package main

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpserver"
)

func init() {
	const pattern = "GET /items/{id}"
	item := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"id":%q}`, r.PathValue("id"))
	})
	for _, callers := range []int{1, 16} {
		add(row{group: 6, name: fmt.Sprintf("HTTP request over loopback, %d at a time", callers), against: "net/http with timeouts and a request id", target: 0.95, contenders: []contender{
			{keelson, func(m *meter) {
				config := httpserver.DefaultConfig()
				config.Listen = "127.0.0.1:0"
				server := must(httpserver.New(config, httpserver.Options{Registerer: prometheus.NewRegistry()}))
				check(server.Handle(pattern, item))
				c := lifecycle.NewController(lifecycle.WithLogger(quietInfoLogger()))
				check(c.Register("http", server))
				check(c.Start(context.Background()))
				getItems(m, callers, "http://"+server.Addr().String())
				check(c.Stop(context.Background()))
			}},
			{"net/http", func(m *meter) {
				fromPlainHTTP(m, callers, &http.Server{}, pattern, item)
			}},
			{"net/http with timeouts and a request id", func(m *meter) {
				server := &http.Server{ReadHeaderTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 2 * time.Minute}
				fromPlainHTTP(m, callers, server, pattern, func(w http.ResponseWriter, r *http.Request) {
					w.Header()["X-Request-Id"] = []string{newRequestID()}
					item(w, r)
				})
			}},
		}})
	}
}

func newRequestID() string {
	var random [16]byte
	binary.LittleEndian.PutUint64(random[:], rand.Uint64())
	binary.LittleEndian.PutUint64(random[8:], rand.Uint64())
	return hex.EncodeToString(random[:])
}

func fromPlainHTTP(m *meter, callers int, server *http.Server, pattern string, handler http.HandlerFunc) {
	mux := http.NewServeMux()
	mux.Handle(pattern, handler)
	server.Handler = mux
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	served := lifecycle.Go(func() error { return server.Serve(l) })
	getItems(m, callers, "http://"+l.Addr().String())
	check(server.Close())
	if err := <-served; !errors.Is(err, http.ErrServerClosed) {
		panic(err)
	}
}

func getItems(m *meter, callers int, base string) {
	client := &http.Transport{MaxIdleConnsPerHost: callers}
	defer client.CloseIdleConnections()
	req := must(http.NewRequest(http.MethodGet, base+"/items/1", nil))
	m.loop(callers, 16_000, func(int) {
		reply, err := client.RoundTrip(req)
		check(err)
		defer reply.Body.Close()
		must(io.Copy(io.Discard, reply.Body))
		if reply.StatusCode != http.StatusOK {
			panic(reply.Status)
		}
	})
}
