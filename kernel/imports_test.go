package kernel_test

import (
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const root = "github.com/keelson/keelson/"

// TestABinaryLinksOnlyWhatItLists holds each package to the layout's rules.
func TestABinaryLinksOnlyWhatItLists(t *testing.T) {
	const (
		grpc       = `google\.golang\.org/grpc`
		natsClient = `github\.com/nats-io/`
		natsServer = `github\.com/nats-io/nats-server`
		otel       = `go\.opentelemetry\.io/`
		postgres   = `github\.com/(jackc|pressly)/`
		prometheus = `github\.com/prometheus/`
		outside    = `[^/]+\.`
		profiling  = `net/http/pprof`
	)
	banned := map[string][]string{ // by the packages that they apply to
		`probes|lifecycle`:          {outside},
		`lifecycle/bridge|kernel.*`: {grpc, natsClient, otel, prometheus, profiling},
		`modules/(ops|httpserver|httpclient|systemd|chain|bus|bus/membus)`: {grpc, natsClient, otel, profiling},
		`modules/(grpcserver|grpcclient|gateway)`:                          {natsClient, otel, profiling},
		`modules/(natsclient|fleet|cron|bus/natsbus|chain/[a-z]+)`:         {natsServer, grpc, otel},
		`modules/postgres(/outbox)?`:                                       {grpc, natsClient, otel, profiling},
		`(kernel|modules/[^p]).*`:                                          {postgres},
		`modules/tracing`:                                                  {natsClient},
	}
	layers := []string{"probes", "lifecycle", "kernel", "modules", "examples"}
	layerOf := func(pkg string) int { return slices.Index(layers, strings.Split(pkg, "/")[0]) }

	listing, err := exec.CommandContext(t.Context(), "go", "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, root+"...").Output()
	if err != nil {
		t.Fatal(err)
	}
	applied := map[string]bool{}
	for line := range strings.Lines(string(listing)) {
		fields := strings.Fields(line)
		pkg := strings.TrimPrefix(fields[0], root)
		var bans []string
		for pattern, more := range banned {
			if regexp.MustCompile(`^(` + pattern + `)$`).MatchString(pkg) {
				bans, applied[pattern] = append(bans, more...), true
			}
		}
		ban := regexp.MustCompile(`^(` + strings.Join(append(bans, "$"), "|") + `)`)
		for _, dep := range fields[1:] {
			// analyzers is in no layer: it imports none, and none imports it.
			if own, ours := strings.CutPrefix(dep, root); ours && (layerOf(own) > layerOf(pkg) || layerOf(own) < 0 && layerOf(pkg) >= 0) || !ours && ban.MatchString(dep) {
				t.Errorf("%s links %s", pkg, dep)
			}
		}
	}
	expect(t, len(applied), len(banned))
}
