package postgres

import (
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus"
)

// collector reads the current pool at each scrape. The pool's counters begin again at zero
// when the service restarts, which Prometheus takes as an ordinary reset.
type collector struct {
	db      *DB
	metrics []poolMetric
}

type poolMetric struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
	read func(*pgxpool.Stat) float64
}

func newCollector(db *DB) *collector {
	c := &collector{db: db}
	add := func(kind prometheus.ValueType, name, help string, read func(*pgxpool.Stat) float64) {
		c.metrics = append(c.metrics, poolMetric{prometheus.NewDesc(name, help, nil, nil), kind, read})
	}
	add(prometheus.GaugeValue, "keelson_postgres_connections_in_use", "Connections that a call holds.",
		func(s *pgxpool.Stat) float64 { return float64(s.AcquiredConns()) })
	add(prometheus.GaugeValue, "keelson_postgres_connections_idle", "Open connections that wait in the pool.",
		func(s *pgxpool.Stat) float64 { return float64(s.IdleConns()) })
	add(prometheus.GaugeValue, "keelson_postgres_connections_max", "The size of the pool.",
		func(s *pgxpool.Stat) float64 { return float64(s.MaxConns()) })
	add(prometheus.CounterValue, "keelson_postgres_connects_total", "Tries to open a connection.",
		func(s *pgxpool.Stat) float64 { return float64(s.NewConnsCount()) })
	add(prometheus.CounterValue, "keelson_postgres_acquires_total", "Connections taken from the pool.",
		func(s *pgxpool.Stat) float64 { return float64(s.AcquireCount()) })
	add(prometheus.CounterValue, "keelson_postgres_acquire_wait_seconds_total", "Time that calls waited because no connection was idle.",
		func(s *pgxpool.Stat) float64 { return s.EmptyAcquireWaitTime().Seconds() })
	add(prometheus.CounterValue, "keelson_postgres_tx_retries_total", "Transactions run again after a serialization failure or a deadlock.",
		func(*pgxpool.Stat) float64 { return float64(db.txRetries.Load()) })
	return c
}

func (c *collector) Describe(ch chan<- *prometheus.Desc) {
	for _, m := range c.metrics {
		ch <- m.desc
	}
}

func (c *collector) Collect(ch chan<- prometheus.Metric) {
	opened := c.db.current.Load()
	if opened == nil {
		return
	}
	stat := opened.main.Stat()
	for _, m := range c.metrics {
		ch <- prometheus.MustNewConstMetric(m.desc, m.kind, m.read(stat))
	}
}
