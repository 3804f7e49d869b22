package ops_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/ops"
	"github.com/keelson/keelson/probes"
)

// TestMain lets the test binary stand in for a program that lists ops.Module.
func TestMain(m *testing.M) {
	if os.Getenv("OPS_TEST_PROGRAM") != "" {
		kernel.Main("shop", ops.Module, fx.Invoke(func() { panic("a command built the application") }))
	}
	m.Run()
}

// command runs the program, and checks its exit code and output.
func command(t *testing.T, listen, args string, code int, texts ...string) string {
	t.Helper()
	return commandWithInput(t, "", listen, args, code, texts...)
}

func commandWithInput(t *testing.T, input, listen, args string, code int, texts ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, os.Args[0], strings.Fields(args)...)
	cmd.Env = append(os.Environ(), "OPS_TEST_PROGRAM=1", "GORACE=atexit_sleep_ms=0", "SHOP_OPS_LISTEN="+listen)
	cmd.Stdin = strings.NewReader(input)
	out, err := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != code {
		t.Fatalf("shop %s: %v, want exit %d:\n%s", args, err, code, out)
	}
	contains(t, string(out), texts...)
	return string(out)
}

func TestReloadWaitsForTheInstanceToNoticeANewToken(t *testing.T) {
	t.Parallel()
	var asked atomic.Int64
	instance := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case asked.Add(1) == 1:
			w.WriteHeader(http.StatusUnauthorized)
		case r.Method == http.MethodGet:
			fmt.Fprint(w, `[{"name":"reload"}]`)
		default:
			fmt.Fprint(w, `{"message":"reloaded"}`)
		}
	}))
	defer instance.Close()
	command(t, instance.Listener.Addr().String(), "reload --ops.admin-token new", 0, "reloaded")
}

func TestProbeExitsAsTheProbeAnswers(t *testing.T) {
	a := start(t)
	listen := a.service("ops").Address
	command(t, listen, "probe ready", 0, "ready: ok")
	gate, err := a.controller.Probes().Gate("db", probes.Readiness)
	must(t, err)
	gate.Close("connection refused")
	command(t, listen, "probe ready", 1, "ready: down", "db: connection refused")
	command(t, listen, "probe health", 0, "health: ok")
	gate.Degrade("slow")
	command(t, "", "probe ready --ops.listen "+listen, 0, "ready: degraded", "db: slow")
	_, err = a.controller.Probes().Gate("loop", probes.Liveness)
	must(t, err)
	command(t, listen, "probe health", 1, "loop: no result yet")
}

func TestCommandsReachAUnixSocket(t *testing.T) {
	dir, err := os.MkdirTemp("", "ops") // short enough for a socket's path
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	listen := "unix:" + filepath.Join(dir, "ops.sock")
	start(t, kernel.Set("ops.listen", listen))
	command(t, listen, "probe ready", 0)
	command(t, listen, "status", 0, "Ready", "ops.sock")
}

func TestCommandsReachAWildcardAddress(t *testing.T) {
	for _, host := range []string{"", "0.0.0.0", "::"} {
		a := start(t, kernel.Set("ops.listen", net.JoinHostPort(host, "0")))
		_, port, err := net.SplitHostPort(a.service("ops").Address)
		must(t, err)
		command(t, net.JoinHostPort(host, port), "probe ready", 0)
		command(t, net.JoinHostPort(host, port), "status", 0, "Ready")
	}
}

func TestCommandsSayWhyTheyGotNoAnswer(t *testing.T) {
	gone := "unix:" + filepath.Join(t.TempDir(), "s")
	command(t, gone, "probe ready", 1, "no answer at "+gone)
	command(t, "", "probe ready", 1, "ops.listen is empty")
	command(t, "127.0.0.1:0", "status", 1, "port 0")
	command(t, gone, "probe", 2, "usage: shop probe ready|health")
	command(t, gone, "probe steady", 2, "usage: shop probe ready|health")
	command(t, gone, "--help", 0, "probe ready|health", "status [FILTER]")

	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "{}") }))
	defer other.Close()
	command(t, other.Listener.Addr().String(), "probe ready", 1, "no probe report")
	command(t, other.Listener.Addr().String(), "status", 1, "no status document")
}

func TestStatusPrintsTheTreeAsPlainText(t *testing.T) {
	tenants, withTenants := supervisor("tenants")
	a := start(t, withTenants, service("db", idle()))
	must(t, tenants.Attach("good", idle()))
	must(t, tenants.Attach("bad\tname", failing(errors.New("two\nlines\x1b[31m")), lifecycle.NoRestart()))
	a.await("/ready", http.StatusOK, "degraded")
	eventually(t, "good is up", func() bool { return tenants.Status().States[lifecycle.Up] == 1 })

	out := command(t, a.address, "status", 0)
	t.Log("\n" + out)
	lacks(t, out, "\x1b", "\t")
	contains(t, strings.Join(strings.Fields(out), " "),
		"Degraded (3 of 3 services up", "▲ tenants/bad name gave up", "two lines", "[workers] ▲ tenants up", "2 children: 1 failed, 1 up ✕ bad name failed", "✓ good up", "[core] ✓ db up")
	lacks(t, command(t, a.address, "status db", 0, "[core]"), "[workers]")
}
