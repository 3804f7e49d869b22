package ops_test

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
)

const token = "open-sesame"

var withToken = kernel.Set("ops.admin-token", token)

func (a *app) admin(method, path, body string, code int, texts ...string) {
	a.t.Helper()
	got, answer := a.call(method, path, body, "Authorization", "Bearer "+token)
	if got != code {
		a.t.Fatalf("%s %s = %d, want %d: %s", method, path, got, code, answer)
	}
	contains(a.t, answer, texts...)
}

func TestNothingCanBeChangedWithoutAConfiguredToken(t *testing.T) {
	a := start(t, service("db", idle()))
	a.admin(http.MethodPost, "/services/db/restart", "", http.StatusNotFound)
	a.admin(http.MethodPut, "/log/level", "debug", http.StatusNotFound)
}

func TestChangesNeedTheToken(t *testing.T) {
	a := start(t, withToken, service("db", idle()))
	for _, header := range []string{"", "Bearer", "Bearer wrong", "Bearer " + token + "x", "Basic " + token, token} {
		for path, method := range map[string]string{"/services/db/restart": http.MethodPost, "/log/level": http.MethodPut} {
			if code, _ := a.call(method, path, "debug", "Authorization", header); code != http.StatusUnauthorized {
				t.Errorf("%s with %q = %d, want 401", path, header, code)
			}
		}
	}
	a.admin(http.MethodGet, "/services/db/restart", "", http.StatusMethodNotAllowed)
	a.admin(http.MethodGet, "/log/level", "", http.StatusOK, "info")
	if n := a.service("db").Generation; n != 1 {
		t.Errorf("db is at generation %d", n)
	}
	lacks(t, a.expect("/status", http.StatusOK)+a.expect("/metrics", http.StatusOK), token)
}

func TestARestartAnswersOnceTheNextGenerationIsUp(t *testing.T) {
	const name, timeout = "shard/1#a", 500 * time.Millisecond
	var starts atomic.Int32
	slow := lifecycle.Hooks(func(context.Context) error {
		if starts.Add(1) > 1 {
			time.Sleep(2 * timeout) // longer than the server's timeouts
		}
		return nil
	}, nil)
	a := start(t, withToken, kernel.Set("ops.write-timeout", timeout), kernel.Set("ops.read-timeout", timeout), service(name, slow))
	a.admin(http.MethodPost, "/services/"+url.PathEscape(name)+"/restart", "", http.StatusOK, `"generation":2`, `"state":"up"`)
	if a.logs.FilterMessage("an operator used a control").FilterField(zap.Strings("args", []string{name})).Len() != 1 {
		t.Errorf("the restart is not in the log: %v", a.logs.All())
	}
}

func TestARefusedRestartSaysWhy(t *testing.T) {
	var starts atomic.Int32
	once := lifecycle.Hooks(func(context.Context) error {
		if starts.Add(1) > 1 {
			return errors.New("disk full")
		}
		return nil
	}, nil)
	a := start(t, withToken, service("fixed", idle(), lifecycle.NoRestart()),
		service("once", once, lifecycle.Restart(lifecycle.Policy{Initial: time.Millisecond, Limit: 1})))
	a.admin(http.MethodPost, "/services/nobody/restart", "", http.StatusNotFound, "nobody: not found")
	a.admin(http.MethodPost, "/services/fixed/restart", "", http.StatusConflict, "NoRestart")
	a.admin(http.MethodPost, "/services/once/restart", "", http.StatusInternalServerError, "disk full")
}

func TestOpsCanRestartItself(t *testing.T) {
	a := start(t, withToken)
	a.admin(http.MethodPost, "/services/ops/restart", "", http.StatusAccepted)
	a.await("/metrics", http.StatusOK, `keelson_service_restarts_total{service="ops"} 1`)
	if s := a.service("ops"); s.LastError != "" {
		t.Errorf("ops did not stop cleanly: %s", s.LastError)
	}
}

func TestTheLogLevelChangesWhileRunning(t *testing.T) {
	var log *zap.Logger
	a := start(t, withToken, fx.Populate(&log))
	log.Debug("before")
	a.admin(http.MethodPut, "/log/level", "debug\n", http.StatusOK, `{"level":"debug"}`)
	log.Debug("during")
	for _, bad := range []string{"", "loud", "fatal", `{"level":"info"}`} {
		a.admin(http.MethodPut, "/log/level", bad, http.StatusBadRequest, "debug, info, warn or error")
	}
	a.admin(http.MethodPut, "/log/level", "error", http.StatusOK, `{"level":"error"}`)
	log.Warn("after")
	for message, want := range map[string]int{"before": 0, "during": 1, "after": 0, "an operator used a control": 6, "the operator's control did not complete": 4} {
		if got := a.logs.FilterMessage(message).Len(); got != want {
			t.Errorf("%q was logged %d times, want %d", message, got, want)
		}
	}
}

func TestALoggerWithItsOwnLevelIsNotSaidToChange(t *testing.T) {
	core, _ := observer.New(zap.WarnLevel)
	a := start(t, withToken, fx.Replace(zap.New(core)))
	a.admin(http.MethodPut, "/log/level", "debug", http.StatusConflict, "kernel.LogLevel")
	a.admin(http.MethodGet, "/log/level", "", http.StatusOK, "warn")
}

func TestControlsAreLoggedAtEveryLevel(t *testing.T) {
	a := start(t, withToken, kernel.Set("log.level", "error"), service("db", idle()))
	a.admin(http.MethodPost, "/services/db/restart", "", http.StatusOK)
	a.admin(http.MethodPost, "/services/nobody/restart", "", http.StatusNotFound)
	a.call(http.MethodPost, "/services/db/restart", "")
	for message, want := range map[string]int{"an operator used": 2, "did not complete": 1, "without the admin token": 1} {
		if got := a.logs.FilterMessageSnippet(message).Len(); got != want {
			t.Errorf("%q was logged %d times, want %d", message, got, want)
		}
	}
}
