package ops_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/ops"
	"github.com/keelson/keelson/probes"
)

func TestProbesAnswerThroughASlowStartAndASlowStop(t *testing.T) {
	started, stopped := make(chan struct{}), make(chan struct{})
	a := newApp(t, service("db", lifecycle.Hooks(until(started), until(stopped))))
	poll := func(state lifecycle.State, ready int, why ...string) {
		t.Helper()
		eventually(t, "db is "+state.String(), func() bool { return a.service("db").State == state })
		for range 10 {
			for _, path := range []string{"/health", "/healthz", "/livez", "/metrics", "/status"} {
				a.expect(path, http.StatusOK)
			}
			a.expect("/ready", ready, why...)
			a.expect("/readyz", ready, why...)
		}
	}
	done := make(chan error)
	go func() { done <- a.Start(t.Context()) }()
	poll(lifecycle.Starting, http.StatusServiceUnavailable, "service:db", "starting")
	contains(t, a.page(""), "Starting", "db is holding up the start", "has held it up longest")

	close(started)
	must(t, <-done)
	poll(lifecycle.Up, http.StatusOK)

	go func() { done <- a.Stop(t.Context()) }()
	poll(lifecycle.Stopping, http.StatusServiceUnavailable, "service:db", "stopping")
	contains(t, a.page(""), "Stopping", "db is holding up the stop")
	close(stopped)
	must(t, <-done)
}

func TestABlockedCheckIsNamedAndRunsOnce(t *testing.T) {
	var blocking atomic.Bool
	var blocked atomic.Int32
	release := make(chan struct{})
	a := start(t, kernel.Check("db", func() probes.Check {
		return probes.Check{Interval: time.Millisecond, Timeout: 100 * time.Millisecond, Run: func(context.Context) error {
			if blocking.Load() {
				blocked.Add(1)
				<-release
			}
			return nil
		}}
	}))
	a.await("/ready", http.StatusOK, "ok")
	blocking.Store(true)
	eventually(t, "the check blocks", func() bool { return blocked.Load() > 0 })
	a.await("/ready", http.StatusServiceUnavailable, "no answer within")
	for range 1000 {
		a.expect("/ready", http.StatusServiceUnavailable, `"name":"db"`)
	}
	if n := blocked.Load(); n != 1 {
		t.Errorf("%d runs are outstanding, want 1", n)
	}
	close(release)
	a.await("/ready", http.StatusOK, "ok")
}

func TestALostDependencyCostsReadinessButNotLiveness(t *testing.T) {
	var away atomic.Bool
	a := start(t, service("db", idle(), lifecycle.Checks(probes.Check{Name: "ping", Interval: time.Millisecond, Run: func(context.Context) error {
		if away.Load() {
			return errors.New("connection refused")
		}
		return nil
	}})))
	a.expect("/ready", http.StatusOK)
	away.Store(true)
	a.await("/ready", http.StatusServiceUnavailable, "connection refused")
	a.expect("/health", http.StatusOK)
	a.expect("/metrics", http.StatusOK, "keelson_ready 0", "keelson_live 1", `keelson_check_status{check="db/ping",kind="readiness",status="down"} 1`)
	away.Store(false)
	a.await("/ready", http.StatusOK, "ok")
	a.expect("/health", http.StatusOK)
}

func TestRestartingOpsLosesNoProbe(t *testing.T) {
	a := start(t)
	a.expect("/health", http.StatusOK)
	done := make(chan error, 1)
	go func() {
		var err error
		for range 20 {
			err = errors.Join(err, a.controller.Restart(t.Context(), "ops"))
		}
		done <- err
	}()
	for len(done) == 0 {
		a.expect("/health", http.StatusOK)
	}
	must(t, <-done)
}

func TestOpsIsRestartable(t *testing.T) {
	running := kerneltest.Start(t, ops.Module)
	a := &app{t: t, address: running.Address("ops")}
	running.Restartable("ops")
	a.expect("/ready", http.StatusOK)
}

func TestAStuckRequestHoldsTheStopOnlyForTheShutdownTimeout(t *testing.T) {
	entered := make(chan struct{})
	a := start(t, kernel.Set("ops.shutdown-timeout", "50ms"), ops.Route("/wait", func() http.Handler {
		return http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) {
			close(entered)
			<-req.Context().Done()
		})
	}))
	conn, err := net.Dial("tcp", a.service("ops").Address)
	must(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, "GET /wait HTTP/1.1\r\nHost: ops\r\n\r\n")
	must(t, err)
	<-entered
	must(t, a.Stop(t.Context()))
	if took := a.service("ops").StopDuration; took < 50*time.Millisecond || took > lifecycle.DefaultStopLimit/2 {
		t.Errorf("the stop took %v", took)
	}
}

func TestAnEmptyListenServesNothingAndRunsOn(t *testing.T) {
	a := start(t, kernel.Set("ops.listen", ""))
	if s := a.service("ops"); s.State != lifecycle.Up || s.Address != "" {
		t.Errorf("ops is %v at %q, want up at no address", s.State, s.Address)
	}
}

func TestATakenPortNamesTheKey(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer taken.Close()
	app := fx.New(fx.NopLogger, kernel.Module, ops.Module, kernel.Set("ops.listen", taken.Addr().String()), kernel.Set("log.level", "error"))
	err = app.Start(t.Context())
	if err == nil {
		t.Fatal("it started")
	}
	contains(t, err.Error(), taken.Addr().String(), "ops.listen")
}

func TestBadConfigurationNamesTheKey(t *testing.T) {
	for key, value := range map[string]string{"ops.listen": "8081", "ops.write-timeout": "0s", "ops.admin-token": "secret\n"} {
		err := fx.New(fx.NopLogger, kernel.Module, ops.Module, kernel.Set(key, value)).Err()
		if err == nil || !strings.Contains(err.Error(), key) {
			t.Errorf("%s=%q: %v", key, value, err)
		}
	}
}

func TestARequestThatNeverEndsIsCutAtTheReadTimeout(t *testing.T) {
	a := start(t, kernel.Set("ops.read-timeout", "50ms"))
	conn, err := net.Dial("tcp", a.service("ops").Address)
	must(t, err)
	defer conn.Close()
	must(t, conn.SetDeadline(time.Now().Add(patience)))
	_, err = io.WriteString(conn, "GET /ready HTTP/1.1\r\n")
	must(t, err)
	_, err = io.ReadAll(conn)
	must(t, err)
}

func TestRoutesAreAddedInOneLine(t *testing.T) {
	hello := func(cfg ops.Config) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, cfg.Listen) })
	}
	a := start(t, ops.Route("GET /listen", hello))
	a.expect("/listen", http.StatusOK, "127.0.0.1:0")
	a.expect("/", http.StatusFound)
	a.expect("/debug/pprof/", http.StatusNotFound)

	err := fx.New(fx.NopLogger, kernel.Module, ops.Module, ops.Route("GET /status", hello)).Err()
	if err == nil || !strings.Contains(err.Error(), "conflicts") {
		t.Errorf("a second /status: %v", err)
	}
}
