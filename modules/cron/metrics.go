package cron

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// collector reads the jobs at each scrape. The values are the fleet's, so every replica gives the same.
type collector struct {
	scheduler                                      *Scheduler
	lastSuccess, nextRun, failing, skipped, missed *prometheus.Desc
}

func newCollector(s *Scheduler) *collector {
	// Prometheus gives the label "job" to every target, so this one has another name.
	desc := func(name, help string) *prometheus.Desc {
		return prometheus.NewDesc("keelson_cron_"+name, help, []string{"cron_job"}, nil)
	}
	return &collector{
		scheduler:   s,
		lastSuccess: desc("last_success_timestamp_seconds", "When the latest successful run finished, or 0."),
		nextRun:     desc("next_run_timestamp_seconds", "The next slot, or 0."),
		failing:     desc("failing", "1 if the latest run failed, a run has outlasted its lease or the slots cannot be claimed, and 0 if not."),
		skipped:     desc("skipped_total", "Slots that were skipped because an earlier run was unfinished."),
		missed:      desc("missed_total", "Slots that never ran because no replica could claim them in time."),
	}
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{c.lastSuccess, c.nextRun, c.failing, c.skipped, c.missed} {
		out <- desc
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	for _, j := range c.scheduler.allJobs() {
		add := func(desc *prometheus.Desc, kind prometheus.ValueType, value float64) {
			out <- prometheus.MustNewConstMetric(desc, kind, value, j.name)
		}
		state, failing := j.currentState(), 0.0
		if state.problem() != "" {
			failing = 1
		}
		add(c.lastSuccess, prometheus.GaugeValue, unixSeconds(state.FinishedAt))
		add(c.nextRun, prometheus.GaugeValue, unixSeconds(state.nextSlot))
		add(c.failing, prometheus.GaugeValue, failing)
		add(c.skipped, prometheus.CounterValue, float64(state.Skipped))
		add(c.missed, prometheus.CounterValue, float64(state.missed))
	}
}

func unixSeconds(t time.Time) float64 {
	if t.IsZero() {
		return 0
	}
	return float64(t.UnixMilli()) / 1000
}
