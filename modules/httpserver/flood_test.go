package httpserver

import (
	"net/http"
	"net/http/httptest"
	"runtime"
	"testing"
	"testing/synctest"
	"time"
)

// A proxy has only so many connections. If refusals waited, all of its calls would queue behind them.
func TestAFloodIsRefusedWithoutDelay(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // the limiter's rates are for each CPU
	synctest.Test(t, func(t *testing.T) {
		cfg := DefaultConfig()
		cfg.Overload.MaxCalls, cfg.Overload.MaxWait = 1, 0
		server, err := New(cfg, Options{})
		if err != nil {
			t.Fatal(err)
		}
		if err := server.Handle("/", http.HandlerFunc(func(http.ResponseWriter, *http.Request) { <-t.Context().Done() })); err != nil {
			t.Fatal(err)
		}
		p, err := server.newPipeline(cfg)
		if err != nil {
			t.Fatal(err)
		}
		get := func() int {
			reply := httptest.NewRecorder()
			p.ServeHTTP(reply, httptest.NewRequest(http.MethodGet, "/", nil))
			return reply.Code
		}
		go get()
		synctest.Wait()
		began := time.Now()
		for range 10_000 {
			if code := get(); code != http.StatusServiceUnavailable {
				t.Fatalf("got %d", code)
			}
		}
		if waited := time.Since(began); waited > 0 {
			t.Errorf("the refusals waited for %v", waited)
		}
	})
}
