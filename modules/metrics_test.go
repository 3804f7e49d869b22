package modules_test

import (
	"bytes"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"testing"
)

func TestEveryModulesMetricsAreInTheManualAndPassPromtool(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	app, use := startAll(t)
	must(use(t.Context()))
	var metrics []byte
	app.WaitFor("the request to be counted", func() bool {
		response, err := http.Get(app.URL("ops") + "/metrics")
		must(err)
		defer response.Body.Close()
		metrics, err = io.ReadAll(response.Body)
		must(err)
		return bytes.Contains(metrics, []byte("keelson_http_request_duration_seconds"))
	})
	manual, err := os.ReadFile("../docs/metrics.md")
	must(err)
	for _, m := range regexp.MustCompile(`# TYPE (keelson_\w+)`).FindAllStringSubmatch(string(metrics), -1) {
		if !bytes.Contains(manual, []byte("`"+m[1]+"`")) {
			t.Errorf("docs/metrics.md lacks %s", m[1])
		}
	}

	if _, err := exec.LookPath("promtool"); err != nil && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	promtool := exec.CommandContext(t.Context(), "promtool", "check", "metrics")
	promtool.Stdin = bytes.NewReader(metrics)
	if out, err := promtool.CombinedOutput(); err != nil {
		t.Errorf("promtool: %v\n%s", err, out)
	}
}
