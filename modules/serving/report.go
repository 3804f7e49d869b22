package serving

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/keelson/keelson/probes"
)

// findingAge is how long the status remembers that calls were cut.
const findingAge = 10 * time.Minute

// losses is what the drains of one listener could not end in order.
type losses struct {
	mu      sync.Mutex // guards the rest
	cut     int64
	lastCut time.Time
	stuck   []*Generation // whose drains have ended while handlers were still running
}

func (l *losses) addCut(calls int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cut, l.lastCut = l.cut+calls, time.Now()
}

func (l *losses) addStuck(g *Generation) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stuck = append(slices.DeleteFunc(l.stuck, (*Generation).isOver), g)
}

func (l *losses) read() (cut int64, lastCut time.Time, stuck int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, g := range l.stuck {
		stuck += g.calls.Load()
	}
	return l.cut, l.lastCut, stuck
}

// report adds the calls that drains have cut, and the handlers that ran on after that, to
// the metrics and the status. Either argument may be nil.
func (l *Listener) report(metrics prometheus.Registerer, status *probes.Registry) error {
	name := l.config.Current().Name
	var errs []error
	if status != nil {
		errs = append(errs, status.Table(name+" drains", []string{"calls"}, l.statusRows))
	}
	if metrics != nil {
		server := prometheus.Labels{"server": name}
		cut := prometheus.NewCounterFunc(prometheus.CounterOpts{
			Name: "keelson_drain_cut_calls_total", Help: "Calls that were still in flight when a drain ran out of time.", ConstLabels: server,
		}, func() float64 {
			calls, _, _ := l.losses.read()
			return float64(calls)
		})
		stuck := prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "keelson_drain_stuck_handlers", Help: "Handlers that a drain has cancelled, and that have not returned.", ConstLabels: server,
		}, func() float64 {
			_, _, handlers := l.losses.read()
			return float64(handlers)
		})
		errs = append(errs, metrics.Register(cut), metrics.Register(stuck))
	}
	return errors.Join(errs...)
}

func (l *Listener) statusRows(yield func(probes.Row) bool) {
	name := l.config.Current().Name
	cut, lastCut, stuck := l.losses.read()
	if cut > 0 {
		row := probes.Row{Name: "cut", State: "over", Cells: []probes.Cell{probes.Count(cut)}}
		if time.Since(lastCut) <= findingAge {
			why := fmt.Sprintf("they were still in flight at the end of a drain (%d so far; see stop.timeout, and the server's own limit on a drain)", cut)
			row.Severity = probes.SeverityNote
			row.Findings = []probes.Finding{{Severity: row.Severity, Name: name, What: "has cut calls", Why: why, Last: lastCut}}
		}
		if !yield(row) {
			return
		}
	}
	if stuck > 0 {
		why := fmt.Sprintf("%d did not return when a drain cancelled them, as a handler must", stuck)
		finding := probes.Finding{Severity: probes.SeverityWarn, Name: name, What: "has stuck handlers", Why: why}
		yield(probes.Row{Name: "stuck", State: "running", Severity: finding.Severity, Cells: []probes.Cell{probes.Count(stuck)}, Findings: []probes.Finding{finding}})
	}
}
