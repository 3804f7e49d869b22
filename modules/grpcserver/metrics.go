package grpcserver

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/codes"
)

// metrics are one server's. They outlive its generations.
type metrics struct {
	calls    *prometheus.CounterVec
	duration *prometheus.HistogramVec
}

func newMetrics(server string, registerer prometheus.Registerer) (*metrics, error) {
	labels := prometheus.Labels{"server": server}
	m := &metrics{
		calls: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "keelson_grpc_requests_total", Help: "gRPC calls that have ended, by method and status code.", ConstLabels: labels,
		}, []string{"method", "code"}),
		duration: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "keelson_grpc_request_duration_seconds", Help: "How long gRPC calls took, by method.", ConstLabels: labels,
		}, []string{"method"}),
	}
	return m, errors.Join(registerer.Register(m.calls), registerer.Register(m.duration))
}

// series is where calls of one method that end with one code are counted.
type series struct {
	calls    prometheus.Counter
	duration prometheus.Observer
}

// seriesByCode spares each call the hashing of its labels.
type seriesByCode [codes.Unauthenticated + 1]atomic.Pointer[series]

func (m *metrics) observe(of *method, code codes.Code, took time.Duration) {
	if int(code) >= len(of.series) {
		code = codes.Unknown
	}
	s := of.series[code].Load()
	if s == nil {
		s = &series{m.calls.WithLabelValues(of.name, code.String()), m.duration.WithLabelValues(of.name)}
		of.series[code].Store(s)
	}
	s.calls.Inc()
	s.duration.Observe(took.Seconds())
}
