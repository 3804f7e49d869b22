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
	deadLetters, stuck, paused, standby     *prometheus.Desc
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
		deadLetters:   desc("dead_letters", "Dead letters that are stored now, by any process.", label),
		stuck:         desc("stuck_subscriptions", "Subscriptions with a handler that has run for longer than AckWait.", label),
		paused:        desc("paused_subscriptions", "Subscriptions that are paused.", label),
		standby:       desc("standby_subscriptions", "Subscriptions with OrderBy that this process does not own at the moment.", label),
		lastError:     desc("last_error_timestamp_seconds", "When the subscription last had an error, or 0.", label),
		subscriptions: desc("subscriptions", "Subscriptions that are attached."),
		published:     desc("published_total", "Publishes, requests and replies that succeeded."),
		publishFailed: desc("publish_errors_total", "Publishes, requests and replies that returned an error."),
	}
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, d := range append(c.outcomes[:], c.lag, c.deadLetters, c.stuck, c.paused, c.standby, c.lastError, c.subscriptions, c.published, c.publishFailed) {
		out <- d
	}
}

// detachedLabel stands for the subscriptions that have dead letters and are not attached.
const detachedLabel = "*detached"

// gauges is the present state of a subscription, or the sum of several.
type gauges struct{ lag, deadLetters, stuck, paused, standby int64 }

func (g gauges) plus(s *subscription, deadLetters int64) gauges {
	lag, _ := s.progress()
	g.lag += lag
	g.deadLetters += deadLetters
	if s.stuckHandler() != nil {
		g.stuck++
	}
	if s.paused() {
		g.paused++
	}
	if _, standby := s.standby(); standby {
		g.standby++
	}
	return g
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	gauge := func(d *prometheus.Desc, value float64, label string) {
		out <- prometheus.MustNewConstMetric(d, prometheus.GaugeValue, value, label)
	}
	series := func(label string, n *counters, now gauges) {
		for what, d := range c.outcomes {
			out <- prometheus.MustNewConstMetric(d, prometheus.CounterValue, float64(n.n[what].Load()), label)
		}
		gauge(c.lag, float64(now.lag), label)
		gauge(c.deadLetters, float64(now.deadLetters), label)
		gauge(c.stuck, float64(now.stuck), label)
		gauge(c.paused, float64(now.paused), label)
		gauge(c.standby, float64(now.standby), label)
		gauge(c.lastError, time.Duration(n.lastError.Load()).Seconds(), label)
	}
	t := &c.bus.table
	all, letters, pooledGauges := t.all(), c.bus.letters.snapshot(), map[*counters]gauges{}
	for _, s := range all {
		if s.pooled != nil {
			pooledGauges[s.pooled] = pooledGauges[s.pooled].plus(s, letters[s.Name])
		} else {
			series(s.Name, &s.counters, gauges{}.plus(s, letters[s.Name]))
		}
		delete(letters, s.Name)
	}
	t.mu.Lock()
	pooled := maps.Clone(t.pooled)
	t.mu.Unlock()
	for label, n := range pooled {
		series(label, n, pooledGauges[n])
	}
	if len(letters) > 0 {
		var detached int64
		for _, n := range letters {
			detached += n
		}
		gauge(c.deadLetters, float64(detached), detachedLabel)
	}
	out <- prometheus.MustNewConstMetric(c.subscriptions, prometheus.GaugeValue, float64(len(all)))
	out <- prometheus.MustNewConstMetric(c.published, prometheus.CounterValue, float64(c.bus.published.Load()))
	out <- prometheus.MustNewConstMetric(c.publishFailed, prometheus.CounterValue, float64(c.bus.publishFailed.Load()))
}
