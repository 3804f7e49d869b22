package httpserver_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/keelson/keelson/modules/overload"
)

// measured sums the series of one of the server's metrics.
func (r *rig) measured(name string) (sum float64) {
	families, err := r.registry.Gather()
	check(r.t, err)
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			if family.GetName() == name {
				sum += metric.GetGauge().GetValue() + metric.GetCounter().GetValue()
			}
		}
	}
	return sum
}

func TestAShedRequestIsAnsweredBeforeItsBodyAndProbesStillPass(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		release := make(chan struct{})
		r := newRig(t, p, routes{"/": func(http.ResponseWriter, *http.Request) { <-release }, "/other": say("free")},
			func(r *rig) { r.config.Overload.MaxCalls, r.config.AccessLog = 1, true })
		check(t, r.HandleProbes(r.controller.Probes()))
		r.start()
		first := later(func() answer { return r.get("/") })
		eventually(t, "a call is in flight", func() bool { return r.measured("keelson_overload_calls") == 1 })

		stalled, writer := io.Pipe()
		defer writer.Close()
		request := r.request(http.MethodPost, "/", stalled)
		request.ContentLength = 100
		for _, got := range []answer{send(r.transport, request), r.get("/")} {
			got.want(t, http.StatusServiceUnavailable, "overloaded")
			if got.header.Get("Retry-After") != "1" {
				t.Errorf("the header is %v", got.header)
			}
		}
		r.get("/ready").want(t, http.StatusOK, "")
		if shed, logged := r.measured("keelson_overload_shed_total"), r.logs.FilterMessage("request").Len(); shed != 2 || logged != 0 {
			t.Errorf("%v were counted, and %d are in the access log", shed, logged)
		}
		r.get("/other").want(t, http.StatusOK, "free")
		if p == http1 { // a body that came with its header costs no connection
			conn := r.dial("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nhi" + "GET /other HTTP/1.1\r\nHost: a\r\n\r\n")
			conn.answer().want(t, http.StatusServiceUnavailable, "overloaded")
			conn.answer().want(t, http.StatusOK, "free")
		}
		close(release)
		receive(t, first).want(t, http.StatusOK, "")
	})
}

func TestStreamsAndExemptRequestsAreNotCounted(t *testing.T) {
	t.Parallel()
	waiting := make(chan struct{})
	r := serve(t, http1, routes{"/": func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/poll" {
			overload.Exempt(r.Context())
			close(waiting)
		} else {
			push(w, "open")
		}
		<-t.Context().Done()
	}}, func(r *rig) { r.config.Overload.MaxCalls = 1 })
	later(func() answer { return r.get("/poll") })
	receive(t, waiting)
	for range 5 {
		wantLine(t, r.open(http.MethodGet, "/stream", nil), "open")
	}
}

func TestLargeBodiesWaitForMemoryWhileSmallOnesPass(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		const uploads, size = 12, 512 << 10
		goOn := make(chan struct{})
		r := serve(t, p, routes{"/small": echo, "/large": func(w http.ResponseWriter, r *http.Request) {
			body, err := io.ReadAll(r.Body)
			<-goOn
			fmt.Fprint(w, len(body), err)
		}}, func(r *rig) { r.config.MaxRequestSize, r.config.Overload.RequestMemory = size, 4*size })
		r.get("/small").want(t, http.StatusOK, "") // so that HTTP/2 has one connection for all
		var running sync.WaitGroup
		defer running.Wait()
		defer close(goOn)
		for range uploads {
			running.Go(func() {
				r.do(http.MethodPost, "/large", strings.NewReader(strings.Repeat("x", size))).want(t, http.StatusOK, fmt.Sprint(size, nil))
			})
		}
		eventually(t, "most of them wait", func() bool { return r.measured("keelson_overload_requests_waiting") >= uploads-4 })
		if held := r.measured("keelson_overload_request_bytes"); held > 4*size {
			t.Errorf("%v bytes are held", held)
		}
		r.do(http.MethodPost, "/small", unsized("small")).want(t, http.StatusOK, "small")
	})
}

func TestABodyThatFindsNoMemoryIs503WhateverItsHandlerSays(t *testing.T) {
	t.Parallel()
	const size = 128 << 10
	r := serve(t, http1, routes{"/": func(w http.ResponseWriter, r *http.Request) {
		if _, err := io.ReadAll(r.Body); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		<-t.Context().Done()
	}}, func(r *rig) { r.config.MaxRequestSize, r.config.Overload.RequestMemory = size, 1 })
	answers := make(chan answer, 20)
	for range cap(answers) {
		go func() { answers <- r.do(http.MethodPost, "/", strings.NewReader(strings.Repeat("x", size))) }()
	}
	got := receive(t, answers)
	got.want(t, http.StatusServiceUnavailable, "overloaded")
	if got.header.Get("Retry-After") != "1" {
		t.Errorf("the header is %v", got.header)
	}
}

func TestTheDefaultDeadlineIsOptInAndSparesStreams(t *testing.T) {
	t.Parallel()
	handlers := routes{"/": func(w http.ResponseWriter, r *http.Request) {
		_, has := r.Context().Deadline()
		fmt.Fprint(w, has)
	}}
	serve(t, http1, handlers).get("/").want(t, http.StatusOK, "false")
	r := serve(t, http1, handlers, func(r *rig) { r.config.Overload.DefaultDeadline = time.Hour })
	r.get("/").want(t, http.StatusOK, "true")
	events := r.request(http.MethodGet, "/", nil)
	events.Header.Set("Accept", "text/event-stream")
	send(r.transport, events).want(t, http.StatusOK, "false")
}
