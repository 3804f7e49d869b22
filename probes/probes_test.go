package probes_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/keelson/keelson/probes"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func get(h http.Handler) (int, string) {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	return w.Code, w.Body.String()
}

func expect(t *testing.T, r *probes.Registry, kind probes.Kind, code int, parts ...string) {
	t.Helper()
	got, body := get(r.Handler(kind))
	if got != code {
		t.Errorf("%v is %d, want %d: %s", kind, got, code, body)
	}
	for _, part := range parts {
		if !strings.Contains(body, part) {
			t.Errorf("%v lacks %q: %s", kind, part, body)
		}
	}
}

func TestAGateStartsClosedAndKeepsWhatItIsTold(t *testing.T) {
	r := probes.NewRegistry()
	expect(t, r, probes.Readiness, 200, `{"status":"ok"}`)
	g := must(r.Gate("cache", probes.Readiness))
	expect(t, r, probes.Readiness, 503, "cache", "no result yet")
	g.Degrade("half warm")
	expect(t, r, probes.Readiness, 200, "degraded", "half warm")
	g.Close("cold")
	expect(t, r, probes.Readiness, 503, "cold")
	expect(t, r, probes.Liveness, 200)
	g.Remove()
	expect(t, r, probes.Readiness, 200)
	must(r.Gate("cache", probes.Readiness))
	g.Remove() // no longer the owner of the name
	expect(t, r, probes.Readiness, 503)
}

func TestBadChecksAreRefused(t *testing.T) {
	r := probes.NewRegistry()
	must(r.Gate("taken", probes.Readiness))
	second := func(_ any, err error) error { return err }
	for want, err := range map[string]error{
		"two checks":  second(r.Heartbeat("taken", time.Second)),
		"name":        second(r.Gate("", probes.Readiness)),
		"neither":     second(r.Gate("odd", 7)),
		"negative":    second(r.Heartbeat("loop", -1)),
		"needs a Run": second(r.Poll(probes.Check{Name: "db"})),
		"is taken":    r.Section("checks", nil),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestAHoldFailsReadinessAndExcusesLiveness(t *testing.T) {
	r := probes.NewRegistry()
	must(r.Gate("loop", probes.Liveness))
	r.Hold("starting")
	expect(t, r, probes.Readiness, 503, "starting")
	expect(t, r, probes.Liveness, 200, "degraded")
	r.Release()
	expect(t, r, probes.Readiness, 200)
	expect(t, r, probes.Liveness, 503, "loop")
}

func TestAHeartbeatFailsOnlyWhenSilentAfterABeat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := probes.NewRegistry()
		h, unlimited := must(r.Heartbeat("loop", time.Second)), must(r.Heartbeat("quiet", 0))
		after := func(d time.Duration, code int) {
			t.Helper()
			time.Sleep(d)
			synctest.Wait()
			expect(t, r, probes.Liveness, code)
		}
		after(time.Hour, 200)
		unlimited.Beat()
		for range 10 {
			h.Beat()
			after(900*time.Millisecond, 200)
		}
		after(100*time.Millisecond, 503)
		h.Beat()
		after(0, 200)
		h.Pause()
		after(time.Hour, 200)
	})
}

func TestACheckThatHangsTurnsDownWithOneRunOutstandingAndRecovers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, release := probes.NewRegistry(), make(chan struct{})
		var runs atomic.Int32
		p := must(r.Poll(probes.Check{Name: "db", Run: func(context.Context) error {
			if runs.Add(1) > 1 {
				<-release
			}
			return nil
		}}))
		expect(t, r, probes.Readiness, 503, "no result yet")
		go p.Run(t.Context(), nil)
		synctest.Wait()
		expect(t, r, probes.Readiness, 200)

		time.Sleep(8 * time.Second)
		for range 1000 {
			expect(t, r, probes.Readiness, 503, "db", "no answer within 2s")
			time.Sleep(time.Second)
		}
		n := runs.Load()
		if n != 2 {
			t.Errorf("the check ran %d times, want 2", n)
		}
		close(release)
		time.Sleep(6 * time.Second)
		expect(t, r, probes.Readiness, 200)
	})
}

func TestHowAPollEndsDecidesItsResult(t *testing.T) {
	for want, run := range map[string]func(){
		"down: panic: boom":           func() { panic("boom") },
		"down: called runtime.Goexit": runtime.Goexit,
		"degraded: degraded: slow":    func() {},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		r := probes.NewRegistry()
		p := must(r.Poll(probes.Check{Name: "db", Kind: probes.Liveness, Run: func(context.Context) error {
			run()
			return fmt.Errorf("%w: slow", probes.ErrDegraded)
		}}))
		var got string
		p.Run(ctx, func(res probes.Result) { got = fmt.Sprintf("%v: %s", res.Status, res.Reason); cancel() })
		if !strings.HasPrefix(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
		expect(t, r, probes.Liveness, 200, `{"status":"ok"}`) // paused
	}
}

func TestChangedWakesAFollower(t *testing.T) {
	r := probes.NewRegistry()
	g := must(r.Gate("cache", probes.Readiness))
	g.Open()
	changed := r.Changed()
	g.Open()
	select {
	case <-changed:
		t.Fatal("woken with no change")
	default:
	}
	g.Close("cold")
	<-changed
	if r.Report(probes.Readiness).Passes() {
		t.Error("the report is stale")
	}
}

func TestHandlersAnswerGetAndHeadAndAreNeverCached(t *testing.T) {
	r, mux := probes.NewRegistry(), http.NewServeMux()
	must(r.Gate("<db>", probes.Readiness))
	if err := r.Section("extra", func() any { return 7 }); err != nil {
		t.Fatal(err)
	}
	for path, h := range r.Routes() {
		mux.Handle(path, h)
	}
	mux.Handle("/status", r.StatusHandler())
	server := httptest.NewServer(mux)
	defer server.Close()

	for path, code := range map[string]int{"/health": 200, "/healthz": 200, "/livez": 200, "/ready": 503, "/readyz": 503, "/status": 200} {
		for method, code := range map[string]int{"GET": code, "HEAD": code, "POST": 405} {
			resp, err := server.Client().Do(must(http.NewRequest(method, server.URL+path, nil)))
			if err != nil {
				t.Fatal(err)
			}
			body := must(io.ReadAll(resp.Body))
			resp.Body.Close()
			if resp.StatusCode != code || method != "POST" && resp.Header.Get("Cache-Control") != "no-store" || method == "GET" && !json.Valid(body) {
				t.Errorf("%s %s: %d %v %s", method, path, resp.StatusCode, resp.Header, body)
			}
		}
	}
	var doc struct {
		Readiness probes.Report
		Checks    []probes.Result
		Extra     int
	}
	_, body := get(r.StatusHandler())
	if err := json.Unmarshal([]byte(body), &doc); err != nil || doc.Readiness.Passes() || doc.Checks[0].Name != "<db>" || doc.Extra != 7 {
		t.Errorf("status: %v %s", err, body)
	}
}

type sink struct{ header http.Header }

func (s sink) Header() http.Header       { return s.header }
func (sink) Write(p []byte) (int, error) { return len(p), nil }
func (sink) WriteHeader(int)             {}

func TestHotPathsAllocateNextToNothing(t *testing.T) {
	r := probes.NewRegistry()
	for i := range 1000 {
		must(r.Gate(fmt.Sprint(i), probes.Readiness)).Open()
	}
	g, h := must(r.Gate("gate", probes.Readiness)), must(r.Heartbeat("loop", time.Hour))
	defer h.Remove()
	var w http.ResponseWriter = sink{http.Header{}}
	handler, req := r.Handler(probes.Readiness), httptest.NewRequest(http.MethodGet, "/", nil)
	if n := testing.AllocsPerRun(100, func() { g.Open(); h.Beat(); handler.ServeHTTP(w, req) }); n > 1 {
		t.Errorf("%v allocations, want at most 1", n)
	}
}

func ExampleRegistry_Poll() {
	registry := probes.NewRegistry()
	poller, _ := registry.Poll(probes.Check{Name: "db", Run: func(context.Context) error {
		return errors.New("connection refused")
	}})
	ctx, stop := context.WithCancel(context.Background())
	poller.Run(ctx, func(probes.Result) {
		report := registry.Report(probes.Readiness)
		fmt.Println(report.Status, report.Problems[0].Name, report.Problems[0].Reason)
		stop()
	})
	// Output: down db connection refused
}
