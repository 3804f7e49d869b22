package ops

import (
	"fmt"
	"net/http"
	"runtime"
	"runtime/debug"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// metricsHandler serves the application's registry and Prometheus's default one. A
// collector that fails costs only its own series, and one that hangs is run once.
func metricsHandler(own *prometheus.Registry, log *zap.Logger) http.Handler {
	return promhttp.HandlerFor(withDefaultRegistry{own}, promhttp.HandlerOpts{
		ErrorHandling:  promhttp.ContinueOnError,
		ErrorLog:       scrapeLog{log},
		Registry:       own,
		CoalesceGather: true,
	})
}

type scrapeLog struct{ *zap.Logger }

func (l scrapeLog) Println(v ...any) {
	l.Warn("the scrape is incomplete", zap.String("error", strings.TrimSpace(fmt.Sprintln(v...))))
}

// collector reads the controller at each scrape. It keeps no counts of its own, so
// it cannot miss an event or disagree with the probes.
type collector struct {
	controller *lifecycle.Controller
	reloader   *kernel.Reloader // may be nil
	build      []string         // the label values of buildInfo
	all        []*prometheus.Desc

	buildInfo, programState, startDuration, ready, live, checkStatus metric
	state, restarts, panics, abandoned, serviceStart, serviceStop    metric
	children, troubled, childRestarts, childPanics, childAbandoned   metric
	reloads, configRefused, configWaiting                            metric
}

type metric struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
}

func newCollector(controller *lifecycle.Controller, reloader *kernel.Reloader, program string) *collector {
	c := &collector{controller: controller, reloader: reloader, build: buildLabels(program)}
	define := func(name, help string, labels ...string) metric {
		m := metric{prometheus.NewDesc("keelson_"+name, help, labels, nil), prometheus.GaugeValue}
		if strings.HasSuffix(name, "_total") {
			m.kind = prometheus.CounterValue
		}
		c.all = append(c.all, m.desc)
		return m
	}
	c.buildInfo = define("build_info", "Always 1. The labels describe the binary.", "program", "version", "revision", "goversion", "keelson_version")
	c.programState = define("program_state", "1 for the state that the program is in, and 0 for the others.", "state")
	c.startDuration = define("start_duration_seconds", "How long the program took to bring every service up.")
	c.ready = define("ready", "1 if the readiness probe passes, and 0 if not.")
	c.live = define("live", "1 if the liveness probe passes, and 0 if not.")
	c.checkStatus = define("check_status", "1 for the latest result of a check, and 0 for the others.", "check", "kind", "status")

	c.state = define("service_state", "1 for the state that a service is in, and 0 for the others.", "service", "phase", "state")
	c.restarts = define("service_restarts_total", "Restarts of a service, after a failure or on request.", "service")
	c.panics = define("service_panics_total", "Panics that ended a generation of a service.", "service")
	c.abandoned = define("service_abandoned_stops_total", "Generations of a service that did not stop in time.", "service")
	c.serviceStart = define("service_start_duration_seconds", "How long a service took to come up when the program started.", "service")
	c.serviceStop = define("service_stop_duration_seconds", "How long the latest stop of a service took.", "service")

	c.children = define("children", "Children of a supervisor, by state.", "service", "state")
	c.troubled = define("children_troubled", "Children that have given up, are abandoned, are backing off or fail a check.", "service")
	c.childRestarts = define("children_restarts_total", "Restarts of a supervisor's children.", "service")
	c.childPanics = define("children_panics_total", "Panics of a supervisor's children.", "service")
	c.childAbandoned = define("children_abandoned_stops_total", "Generations of a supervisor's children that did not stop in time.", "service")

	c.reloads = define("config_reloads_total", "Reloads of the configuration that have ended.", "result")
	c.configRefused = define("config_refused", "1 while the program runs on the last good values, because the latest were refused.")
	c.configWaiting = define("config_keys_needing_restart", "Changed keys that wait for a restart of the program.")
	return c
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range c.all {
		out <- desc
	}
}

func (c *collector) Collect(to chan<- prometheus.Metric) {
	out, life, registry := samples(to), c.controller.Status(), c.controller.Probes()
	out.add(c.buildInfo, 1, c.build...)
	for _, state := range []lifecycle.State{lifecycle.Pending, lifecycle.Starting, lifecycle.Up, lifecycle.Stopping, lifecycle.Stopped} {
		out.flag(c.programState, state == life.State, state.String())
	}
	if life.State == lifecycle.Up {
		out.duration(c.startDuration, life.Since.Sub(life.Began))
	}
	out.flag(c.ready, registry.Report(probes.Readiness).Passes())
	out.flag(c.live, registry.Report(probes.Liveness).Passes())
	for _, check := range registry.Results() {
		if check.About != probes.AboutCheck {
			continue
		}
		for result := probes.OK; result <= probes.Down; result++ {
			out.flag(c.checkStatus, result == check.Status, check.Name, check.Kind.String(), result.String())
		}
	}
	for _, s := range life.Services {
		c.collectService(out, s)
	}
	if c.reloader != nil {
		reloads := c.reloader.Status()
		out.add(c.reloads, float64(reloads.Finished-reloads.Refused), "applied")
		out.add(c.reloads, float64(reloads.Refused), "refused")
		out.flag(c.configRefused, reloads.Refusal != "")
		out.add(c.configWaiting, float64(len(reloads.NeedRestart)))
	}
}

func (c *collector) collectService(out samples, s lifecycle.ServiceStatus) {
	for state := lifecycle.Pending; state <= lifecycle.Abandoned; state++ {
		out.flag(c.state, state == s.State, s.Name, s.Phase.String(), state.String())
		if s.Children != nil {
			out.add(c.children, float64(s.Children.States[state]), s.Name, state.String())
		}
	}
	out.add(c.restarts, float64(s.Restarts), s.Name)
	out.add(c.panics, float64(s.Panics), s.Name)
	out.add(c.abandoned, float64(s.Abandonments), s.Name)
	out.duration(c.serviceStart, s.StartDuration, s.Name)
	out.duration(c.serviceStop, s.StopDuration, s.Name)
	if sum := s.Children; sum != nil {
		out.add(c.troubled, float64(sum.Troubled), s.Name)
		out.add(c.childRestarts, float64(sum.Restarts), s.Name)
		out.add(c.childPanics, float64(sum.Panics), s.Name)
		out.add(c.childAbandoned, float64(sum.Abandonments), s.Name)
	}
}

type samples chan<- prometheus.Metric

func (out samples) add(m metric, value float64, labels ...string) {
	sample, err := prometheus.NewConstMetric(m.desc, m.kind, value, labels...)
	if err != nil { // a name that is not UTF-8
		sample = prometheus.NewInvalidMetric(m.desc, err)
	}
	out <- sample
}

func (out samples) flag(m metric, set bool, labels ...string) {
	value := 0.0
	if set {
		value = 1
	}
	out.add(m, value, labels...)
}

// duration leaves out what has not been timed yet.
func (out samples) duration(m metric, d time.Duration, labels ...string) {
	if d > 0 {
		out.add(m, d.Seconds(), labels...)
	}
}

func buildLabels(program string) []string {
	b := readBuild()
	return []string{program, b.version, b.revision, runtime.Version(), b.keelson}
}

// build is what the linker recorded about the binary.
type build struct{ version, revision, keelson string }

func readBuild() build {
	info, ok := debug.ReadBuildInfo()
	if !ok {
		return build{}
	}
	b := build{version: kernel.Version()}
	for _, setting := range info.Settings {
		if setting.Key == "vcs.revision" {
			b.revision = setting.Value
		}
	}
	for _, module := range append([]*debug.Module{&info.Main}, info.Deps...) {
		if strings.HasSuffix(module.Path, "/keelson") {
			b.keelson = module.Version
		}
	}
	return b
}
