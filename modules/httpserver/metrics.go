package httpserver

import (
	"errors"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// metrics are one server's. They outlive its generations.
type metrics struct {
	requests *prometheus.CounterVec
	duration *prometheus.HistogramVec
	series   sync.Map // of *series, by labels; it spares each request two lookups under locks
}

type labels struct {
	method, route string
	status        int
}

type series struct {
	requests prometheus.Counter
	duration prometheus.Observer
}

func newMetrics(server string) *metrics {
	own := prometheus.Labels{"server": server}
	return &metrics{
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "keelson_http_requests_total", Help: "HTTP requests that have ended, by route pattern and status code.", ConstLabels: own,
		}, []string{"method", "route", "code"}),
		duration: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "keelson_http_request_duration_seconds", Help: "How long HTTP handlers took, by route pattern.", ConstLabels: own,
		}, []string{"method", "route"}),
	}
}

func (m *metrics) register(with prometheus.Registerer) error {
	return errors.Join(with.Register(m.requests), with.Register(m.duration))
}

func (m *metrics) observe(l labels, took time.Duration) {
	found, _ := m.series.Load(l)
	s, known := found.(*series)
	if !known {
		s = &series{m.requests.WithLabelValues(l.method, l.route, strconv.Itoa(l.status)), m.duration.WithLabelValues(l.method, l.route)}
		m.series.Store(l, s)
	}
	s.requests.Inc()
	s.duration.Observe(took.Seconds())
}
