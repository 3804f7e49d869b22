package main

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/alexliesenfeld/health"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

func init() {
	for _, checks := range []int{10, 100, 1000} {
		names := numbered("check", checks)
		add(row{group: 3, name: fmt.Sprintf("`/ready` with %d checks", checks), against: "alexliesenfeld", target: 50, contenders: []contender{
			{keelson, func(m *meter) {
				c := lifecycle.NewController(lifecycle.WithLogger(quietInfoLogger()))
				for _, name := range names {
					check(c.AddCheck(probes.Check{Name: name, Run: nothing}))
				}
				check(c.Start(context.Background()))
				probe(m, 1_000_000, c.Probes().Handler(probes.Readiness))
				check(c.Stop(context.Background()))
			}},
			{"alexliesenfeld", func(m *meter) {
				opts := []health.CheckerOption{health.WithCacheDuration(time.Hour)}
				for _, name := range names {
					opts = append(opts, health.WithCheck(health.Check{Name: name, Check: nothing}))
				}
				checker := health.NewChecker(opts...)
				checker.Check(context.Background())
				probe(m, 100_000/checks, health.NewHandler(checker))
				checker.Stop()
			}},
			{"floor", func(m *meter) {
				probe(m, 1_000_000, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusOK) }))
			}},
		}})
	}
}

func probe(m *meter, ops int, h http.Handler) {
	w, req := &sink{header: http.Header{}}, httptest.NewRequest(http.MethodGet, "/ready", nil)
	m.loop(1, ops, func(int) { h.ServeHTTP(w, req) })
}

// sink is a ResponseWriter that costs nothing, and insists on 200.
type sink struct{ header http.Header }

func (s *sink) Header() http.Header         { return s.header }
func (s *sink) Write(p []byte) (int, error) { return len(p), nil }

func (s *sink) WriteHeader(code int) {
	if code != http.StatusOK {
		panic(fmt.Sprint("status ", code))
	}
}
