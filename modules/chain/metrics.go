package chain

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
)

// RegisterMetrics adds the chain's counters, which outlast its generations.
func (c *Chain[T]) RegisterMetrics(registerer prometheus.Registerer) error {
	count := func(name, help string, n *atomic.Uint64, labels prometheus.Labels) error {
		labels["chain"] = c.name
		opts := prometheus.CounterOpts{Name: name, Help: help, ConstLabels: labels}
		return registerer.Register(prometheus.NewCounterFunc(opts, func() float64 { return float64(n.Load()) }))
	}
	err := count("keelson_chain_events_total", "Payloads and commands that entered the chain.", &c.entered, prometheus.Labels{})
	for i := 0; err == nil && i < len(c.plugins); i++ {
		err = count("keelson_chain_dropped_total", "Events that a plugin dropped or superseded.", &c.dropped[i], prometheus.Labels{"plugin": c.plugins[i].Name})
	}
	return err
}
