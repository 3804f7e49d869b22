package bus

import (
	"maps"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// collector reads the bus's own counters at each scrape, so that a subscription's
// series go when it does.
type collector struct {
	bus                                     *Bus
	outcomes                                [outcomes]*prometheus.Desc
	lag, lastError                          *prometheus.Desc
	subscriptions, published, publishFailed *prometheus.Desc
}

func newCollector(b *Bus) *collector {
	desc := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc("keelson_bus_"+name, help, labels, nil)
	}
	const label = "subscription"
	return &collector{
		bus: b,
		outcomes: [outcomes]*prometheus.Desc{
			handled:          desc("handled_total", "Calls of a handler that succeeded.", label),
			failed:           desc("failed_total", "Calls of a handler that failed or panicked.", label),
			discarded:        desc("discarded_total", "At-most-once messages dropped for want of room or time.", label),
			deadLettered:     desc("dead_lettered_total", "Durable messages made dead letters.", label),
			expiredUnhandled: desc("expired_total", "Durable messages that MaxAge removed before they were handled.", label),
		},
		lag:           desc("lag_messages", "Messages that wait for the handler, or for a retry.", label),
		lastError:     desc("last_error_timestamp_seconds", "When the subscription last had an error, or 0.", label),
		subscriptions: desc("subscriptions", "Subscriptions that are attached."),
		published:     desc("published_total", "Publishes, requests and replies that succeeded."),
		publishFailed: desc("publish_errors_total", "Publishes, requests and replies that returned an error."),
	}
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, d := range append(c.outcomes[:], c.lag, c.lastError, c.subscriptions, c.published, c.publishFailed) {
		out <- d
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	series := func(label string, n *counters, lag int64) {
		for what, d := range c.outcomes {
			out <- prometheus.MustNewConstMetric(d, prometheus.CounterValue, float64(n.n[what].Load()), label)
		}
		out <- prometheus.MustNewConstMetric(c.lag, prometheus.GaugeValue, float64(lag), label)
		out <- prometheus.MustNewConstMetric(c.lastError, prometheus.GaugeValue, time.Duration(n.lastError.Load()).Seconds(), label)
	}
	t := &c.bus.table
	all, pooledLag := t.all(), map[*counters]int64{}
	for _, s := range all {
		if lag, _ := s.progress(); s.pooled != nil {
			pooledLag[s.pooled] += lag
		} else {
			series(s.Name, &s.counters, lag)
		}
	}
	t.mu.Lock()
	pooled := maps.Clone(t.pooled)
	t.mu.Unlock()
	for label, n := range pooled {
		series(label, n, pooledLag[n])
	}
	out <- prometheus.MustNewConstMetric(c.subscriptions, prometheus.GaugeValue, float64(len(all)))
	out <- prometheus.MustNewConstMetric(c.published, prometheus.CounterValue, float64(c.bus.published.Load()))
	out <- prometheus.MustNewConstMetric(c.publishFailed, prometheus.CounterValue, float64(c.bus.publishFailed.Load()))
}
