package pprof_test

import (
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"os"
	"reflect"
	"strings"
	"testing"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/ops"
	"github.com/keelson/keelson/modules/ops/pprof"
)

// start returns the URL of the profiles on each server, by its service's name.
func start(t *testing.T, opts ...fx.Option) map[string]string {
	var c *lifecycle.Controller
	app := fxtest.New(t, fx.NopLogger, kernel.Module, kernel.Set("log.level", "error"), kernel.Set("ops.listen", "127.0.0.1:0"),
		pprof.Module, ops.Module, fx.Options(opts...), fx.Populate(&c))
	t.Cleanup(app.RequireStart().RequireStop)
	urls := map[string]string{}
	for _, s := range c.Status().Services {
		urls[s.Name] = "http://" + s.Address + pprof.Prefix
	}
	return urls
}

func fetch(t *testing.T, method, url, body string, code int) string {
	t.Helper()
	req, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		t.Fatal(err)
	}
	resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != code {
		t.Fatalf("%s %s = %d, %v, want %d: %.200s", method, url, resp.StatusCode, err, code, answer)
	}
	return string(answer)
}

func TestProfilesAreOffUntilAskedFor(t *testing.T) {
	url := start(t)["ops"]
	for _, path := range []string{"", "profile?seconds=3", "heap", "symbol"} {
		fetch(t, http.MethodGet, url+path, "", http.StatusNotFound)
	}
}

func TestAReloadTurnsProfilesOnAndOff(t *testing.T) {
	app := kerneltest.Start(t, ops.Module, pprof.Module)
	for _, step := range []struct {
		on   bool
		code int
	}{{true, http.StatusOK}, {false, http.StatusNotFound}} {
		app.Set("ops.pprof", step.on)
		fetch(t, http.MethodGet, app.URL("ops")+pprof.Prefix, "", step.code)
	}
}

func TestAProfileLongerThanTheWriteTimeoutArrivesWhole(t *testing.T) {
	url := start(t, kernel.Set("ops.pprof", true), kernel.Set("ops.write-timeout", "1s"), kernel.Set("ops.read-timeout", "1s"))["ops"]
	profile, err := gzip.NewReader(strings.NewReader(fetch(t, http.MethodGet, url+"profile?seconds=3", "", http.StatusOK)))
	if err != nil {
		t.Fatal(err)
	}
	// Reading to the end checks gzip's length and checksum.
	if data, err := io.ReadAll(profile); err != nil || !strings.Contains(string(data), "nanoseconds") {
		t.Errorf("the profile has %d bytes: %v", len(data), err)
	}
}

func TestProfilesAreNeverOnTheApplicationsPort(t *testing.T) {
	urls := start(t, kernel.Set("ops.pprof", true), httpserver.Module, kernel.Set("http.listen", "127.0.0.1:0"))
	fetch(t, http.MethodGet, urls["ops"], "", http.StatusOK)
	for _, path := range []string{"", "profile?seconds=3"} {
		fetch(t, http.MethodGet, urls["http"]+path, "", http.StatusNotFound)
	}
}

func TestEveryRouteIsServed(t *testing.T) {
	url := start(t, kernel.Set("ops.pprof", true))["ops"]
	for path, want := range map[string]string{
		"": "Types of profiles", "heap?debug=1": "heap profile", "goroutine?debug=1": `"service":"ops"`, "trace?seconds=0.01": " trace",
	} {
		if got := fetch(t, http.MethodGet, url+path, "", http.StatusOK); !strings.Contains(got, want) {
			t.Errorf("%s has no %q", path, want)
		}
	}
	address := fmt.Sprintf("%#x", reflect.ValueOf(pprof.Handler).Pointer())
	if got := fetch(t, http.MethodPost, url+"symbol", address, http.StatusOK); !strings.Contains(got, "pprof.Handler") {
		t.Errorf("the symbol at %s is %q", address, got)
	}
	if got := fetch(t, http.MethodGet, url+"cmdline", "", http.StatusOK); got != os.Args[0] {
		t.Errorf("cmdline is %q, want the executable without its arguments", got)
	}
}

func TestItNeedsOps(t *testing.T) {
	if err := fx.New(fx.NopLogger, kernel.Module, pprof.Module).Err(); err == nil || !strings.Contains(err.Error(), "pprof needs ops.Module") {
		t.Errorf("without ops: %v", err)
	}
}
