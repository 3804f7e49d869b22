package docs_test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/keelson/keelson/probes"
)

// settings is a program's configuration, by section and key.
type settings map[string]map[string]any

func (s settings) text(key string) string {
	section, name, _ := strings.Cut(key, ".")
	return fmt.Sprint(s[section][name])
}

func (s settings) duration(key string) time.Duration { return must(time.ParseDuration(s.text(key))) }

func printConfig(t *testing.T, program folder, env ...string) (s settings) {
	t.Helper()
	program.env = env
	if err := yaml.Unmarshal([]byte(program.run(t, filepath.Join(program.dir, "notes"), "--print-config")), &s); err != nil {
		t.Fatal(err)
	}
	return s
}

// deployed returns the settings of the program under env, each entry of which must take
// effect: a misspelt variable is otherwise ignored.
func deployed(t *testing.T, program folder, env []string) settings {
	t.Helper()
	s := printConfig(t, program, env...)
	var inForce []string
	for section, keys := range s {
		for key, value := range keys {
			inForce = append(inForce, fmt.Sprintf("%s=%v", strings.ToUpper(strings.ReplaceAll("notes_"+section+"_"+key, "-", "_")), value))
		}
	}
	for _, entry := range env {
		if !slices.Contains(inForce, entry) {
			t.Errorf("%s sets no key", entry)
		}
	}
	return s
}

// reachablePort returns the port of a listener, which must be on every interface.
func reachablePort(t *testing.T, s settings, server string) string {
	t.Helper()
	host, port, err := net.SplitHostPort(s.text(server + ".listen"))
	if err != nil || host != "" {
		t.Errorf("%s.listen is %s, which is not on every interface", server, s.text(server+".listen"))
	}
	return port
}

func matches(text, pattern string) (found []string) {
	for _, m := range regexp.MustCompile("(?m)"+pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, m[1])
	}
	return found
}

func checkDockerfile(t *testing.T, program folder) {
	file := read("deploy/Dockerfile")
	s := deployed(t, program, matches(file, `^ENV (.+)`))
	if got, want := matches(file, `^EXPOSE (.+)`)[0], reachablePort(t, s, "http")+" "+reachablePort(t, s, "ops"); got != want {
		t.Errorf("it exposes %s, and the program listens on %s", got, want)
	}
	if got := matches(file, `^VOLUME (.+)`)[0]; got != s.text("db.store-dir") {
		t.Errorf("the volume %s is not the store", got)
	}
	if got := must(time.ParseDuration(matches(file, `--start-period=(\S+)`)[0])); got != s.duration("start.timeout") {
		t.Errorf("the start period is %v, and start.timeout is %s", got, s.text("start.timeout"))
	}
	if got := matches(file, `^FROM golang:(\S+)`)[0]; !strings.Contains(read("../go.mod"), "\ngo "+got) {
		t.Errorf("it builds with Go %s, which go.mod does not name", got)
	}
	var check []string
	if err := json.Unmarshal([]byte(matches(file, `^HEALTHCHECK .* CMD (.+)`)[0]), &check); err != nil {
		t.Fatal(err)
	}
	if help := program.run(t, filepath.Join(program.dir, check[0]), "--help"); !strings.Contains(help, strings.Join(check[1:], " ")) {
		t.Errorf("the program has no command %q", check[1:])
	}
	if got := must(time.ParseDuration(matches(read("deploying.md"), `docker run --stop-timeout (\d+)`)[0] + "s")); got <= s.duration("stop.timeout") {
		t.Errorf("Docker kills after %v, and stop.timeout is %s", got, s.text("stop.timeout"))
	}
}

type probe struct {
	HTTPGet   struct{ Path, Port string } `yaml:"httpGet"`
	Period    int                         `yaml:"periodSeconds"`
	Threshold int                         `yaml:"failureThreshold"`
}

type pod struct {
	Grace      int `yaml:"terminationGracePeriodSeconds"`
	Containers []struct {
		Env   []struct{ Name, Value string }
		Ports []struct {
			Name string
			Port int `yaml:"containerPort"`
		}
		Resources struct{ Limits struct{ Memory string } }
		Readiness probe `yaml:"readinessProbe"`
		Liveness  probe `yaml:"livenessProbe"`
	}
}

func checkManifest(t *testing.T, program folder) {
	var set struct {
		Spec struct{ Template struct{ Spec pod } }
	}
	if err := yaml.Unmarshal([]byte(read("deploy/kubernetes.yaml")), &set); err != nil {
		t.Fatal(err)
	}
	grace, container := time.Duration(set.Spec.Template.Spec.Grace)*time.Second, set.Spec.Template.Spec.Containers[0]
	var env []string
	var goLimit int
	for _, variable := range container.Env {
		if variable.Name == "GOMEMLIMIT" {
			goLimit = must(strconv.Atoi(strings.TrimSuffix(variable.Value, "MiB")))
			continue
		}
		env = append(env, variable.Name+"="+variable.Value)
	}
	containerLimit := must(strconv.Atoi(strings.TrimSuffix(container.Resources.Limits.Memory, "Mi")))
	if goLimit == 0 || goLimit >= containerLimit {
		t.Errorf("GOMEMLIMIT is %d MiB, and the container has %d", goLimit, containerLimit)
	}
	s := deployed(t, program, env)

	ports := map[string]string{}
	for _, p := range container.Ports {
		ports[p.Name] = strconv.Itoa(p.Port)
	}
	for _, server := range []string{"http", "ops"} {
		if want := reachablePort(t, s, server); ports[server] != want {
			t.Errorf("the port %s is %q, and the program listens on %s", server, ports[server], want)
		}
	}
	for kind, p := range map[probes.Kind]probe{probes.Readiness: container.Readiness, probes.Liveness: container.Liveness} {
		if p.HTTPGet.Port != "ops" || !answers(p.HTTPGet.Path, kind) {
			t.Errorf("the %v probe asks %+v", kind, p.HTTPGet)
		}
	}
	if notices := time.Duration(container.Readiness.Period*container.Readiness.Threshold) * time.Second; notices == 0 || notices >= s.duration("stop.drain-delay") {
		t.Errorf("readiness fails in %v, and the drain delay is %s", notices, s.text("stop.drain-delay"))
	}
	if grace <= s.duration("stop.timeout") {
		t.Errorf("the grace period is %v, and stop.timeout is %s", grace, s.text("stop.timeout"))
	}
}

// answers reports whether path is a route that a check of the kind fails.
func answers(path string, kind probes.Kind) bool {
	registry := probes.NewRegistry()
	route := registry.Routes()[path]
	if route == nil {
		return false
	}
	must(registry.Gate("closed", kind))
	answer := httptest.NewRecorder()
	route.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, path, nil))
	return answer.Code == http.StatusServiceUnavailable
}

func checkUnit(t *testing.T, program folder) {
	file := read("deploy/notes.service")
	s := deployed(t, program, matches(file, `^Environment=(.+)`))
	for name, least := range map[string]time.Duration{
		"TimeoutStartSec": s.duration("start.timeout") + s.duration("stop.timeout"),
		"TimeoutStopSec":  s.duration("stop.timeout"),
	} {
		if got := must(time.ParseDuration(matches(file, "^"+name+"=(.+)")[0])); got <= least {
			t.Errorf("%s is %v, and the program may take %v", name, got, least)
		}
	}
	socket := read("deploy/notes.socket")
	if got := matches(socket, `^ListenStream=(.+)`)[0]; got != s.text("http.listen") {
		t.Errorf("the socket unit listens on %s, which is not the program's address", got)
	}
	deployed(t, program, []string{"NOTES_HTTP_LISTEN=systemd:" + matches(socket, `^FileDescriptorName=(.+)`)[0]})
	if got := "/var/lib/" + matches(file, `^StateDirectory=(.+)`)[0]; got != s.text("db.store-dir") {
		t.Errorf("the state directory %s is not the store", got)
	}
	if !strings.Contains(read(filepath.Join(program.dir, "main.go")), "systemd.Module") {
		t.Error("the unit has Type=notify, and the program does not list systemd.Module")
	}
}
