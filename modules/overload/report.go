package overload

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/keelson/keelson/probes"
)

// reason is why something was shed.
type reason int

const (
	reasonCPU reason = iota
	reasonPileUp
	reasonMaxCalls
	reasonMemory
	reasonConnClosed
	reasonConnDelayed
	reasonDeadline
	reasonStalled
	reasons
)

// description is how a reason reads in the metrics, the status and the log.
type description struct {
	label string
	what  string // completes a sentence that begins with the server's name
	why   string
	key   string // that tunes it; empty if any client can cause it, and so it is only counted
}

func (r reason) describe() description {
	return [reasons]description{
		reasonCPU:         {"cpu", "is refusing calls", "they wait too long for the CPU", "max-wait"},
		reasonPileUp:      {"pile-up", "is refusing calls", "they pile up in their handlers", "max-wait"},
		reasonMaxCalls:    {"max-calls", "is refusing calls", "a route has too many in flight", "max-calls"},
		reasonMemory:      {"memory", "is refusing large requests", "others hold all the memory for them", "request-memory"},
		reasonConnClosed:  {"connection-closed", "is closing idle connections", "the limit on descriptors or memory is near", "descriptor-reserve"},
		reasonConnDelayed: {"connection-delayed", "is delaying new connections", "the limit on descriptors or memory is near, and none is idle", "descriptor-reserve"},
		reasonDeadline:    {label: "deadline"},
		reasonStalled:     {label: "stalled-client"},
	}[r]
}

// tally counts what was shed for one reason. Its times are by the limiter's clock.
type tally struct {
	total       atomic.Int64
	since, last atomic.Int64 // of the latest episode
	logged      atomic.Int64 // the total at the last line in the log
}

const (
	// episodeGap is the pause after which shedding counts as over.
	episodeGap = 5 * time.Second
	// findingAge is how long the status remembers shedding that is over.
	findingAge  = 10 * time.Minute
	logInterval = 30 * time.Second
)

func (l *Limiter) refuse(why reason) error {
	l.count(why)
	return ErrOverloaded
}

func (l *Limiter) count(why reason) {
	t, now := &l.shed[why], int64(l.clock())
	t.total.Add(1)
	if last := t.last.Swap(now); last == 0 || now-last > int64(episodeGap) {
		t.since.Store(now)
	}
	due := l.nextLog.Load()
	if now < due || why.describe().key == "" || !l.nextLog.CompareAndSwap(due, now+int64(logInterval)) {
		return
	}
	fields := []zap.Field{zap.String("why", l.explain(why))}
	for r := range reasons { // each count is since the last line
		total := l.shed[r].total.Load()
		if more := total - l.shed[r].logged.Swap(total); more > 0 {
			fields = append(fields, zap.Int64(strings.ReplaceAll(r.describe().label, "-", "_"), more))
		}
	}
	l.log.Warn("the server "+why.describe().what, fields...)
}

func (l *Limiter) explain(why reason) string {
	const maxNamed = 5
	d := why.describe()
	if why == reasonPileUp {
		var names []string
		l.routes.Range(func(_, value any) bool {
			route, _ := value.(*Route)
			if last := route.lastRefusal.Load(); last > 0 && last >= l.shed[why].since.Load() {
				names = append(names, route.name)
			}
			return true
		})
		slices.Sort(names)
		if len(names) > 0 {
			d.why += ", on " + strings.Join(names[:min(len(names), maxNamed)], ", ")
		}
	}
	return fmt.Sprintf("%s (see %s.overload.%s)", d.why, l.server, d.key)
}

func statusColumns() []string { return []string{"shed"} }

// statusRows has a row for each reason that has ever applied.
func (l *Limiter) statusRows(yield func(probes.Row) bool) {
	for why := range reasons {
		t, d := &l.shed[why], why.describe()
		total, last := t.total.Load(), l.began.Add(time.Duration(t.last.Load()))
		if total == 0 {
			continue
		}
		row := probes.Row{Name: d.label, State: "over", Cells: []probes.Cell{probes.Count(total)}, Rank: total}
		finding := probes.Finding{Name: l.server, What: d.what, Why: l.explain(why)}
		switch age := time.Since(last); {
		case age <= episodeGap:
			row.State, finding.Severity, finding.Since = "shedding", probes.SeverityWarn, l.began.Add(time.Duration(t.since.Load()))
		case age <= findingAge:
			finding.Severity, finding.What, finding.Last = probes.SeverityNote, "was"+strings.TrimPrefix(d.what, "is"), last
		}
		if d.key != "" && finding.Severity != probes.SeverityGood {
			row.Severity, row.Findings = finding.Severity, []probes.Finding{finding}
		}
		if !yield(row) {
			return
		}
	}
}

func (l *Limiter) registerMetrics(with prometheus.Registerer) error {
	var errs []error
	for why := range reasons {
		errs = append(errs, with.Register(prometheus.NewCounterFunc(prometheus.CounterOpts{
			Name: "keelson_overload_shed_total", Help: "Calls and connections that were refused, dropped or delayed, by reason.",
			ConstLabels: prometheus.Labels{"server": l.server, "reason": why.describe().label},
		}, func() float64 { return float64(l.shed[why].total.Load()) })))
	}
	gauge := func(name, help string, value func() int64) {
		opts := prometheus.GaugeOpts{Name: name, Help: help, ConstLabels: prometheus.Labels{"server": l.server}}
		errs = append(errs, with.Register(prometheus.NewGaugeFunc(opts, func() float64 { return float64(value()) })))
	}
	gauge("keelson_overload_calls", "Calls in flight, not counting streams.", l.callsInFlight)
	gauge("keelson_overload_request_bytes", "Memory that large requests have reserved.", l.memory.held.Load)
	gauge("keelson_overload_requests_waiting", "Large requests that wait for memory.", l.memory.waiting.Load)
	gauge("keelson_overload_connections", "Open connections.", l.conns.Load)
	return errors.Join(errs...)
}

func (l *Limiter) callsInFlight() (total int64) {
	l.routes.Range(func(_, value any) bool {
		route, _ := value.(*Route)
		total += route.inFlight.Load()
		return true
	})
	return total
}
