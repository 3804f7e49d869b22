package outbound

import (
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// Metrics counts one client's calls. A nil one counts nothing.
type Metrics struct {
	calls    *prometheus.CounterVec
	duration *prometheus.HistogramVec
	retries  prometheus.Counter
}

// NewMetrics returns nil if registerer is. protocol is "grpc" or "http".
func NewMetrics(registerer prometheus.Registerer, protocol, client string) (*Metrics, error) {
	if registerer == nil {
		return nil, nil
	}
	prefix, labels := "keelson_"+protocol+"_client_", prometheus.Labels{"client": client}
	m := &Metrics{
		calls: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: prefix + "requests_total", Help: "Calls that have ended. A call that was retried counts once.", ConstLabels: labels,
		}, []string{"method", "code"}),
		duration: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: prefix + "request_duration_seconds", Help: "How long calls took, with their retries.", ConstLabels: labels,
		}, []string{"method"}),
		retries: prometheus.NewCounter(prometheus.CounterOpts{Name: prefix + "retries_total", Help: "Retries.", ConstLabels: labels}),
	}
	return m, errors.Join(registerer.Register(m.calls), registerer.Register(m.duration), registerer.Register(m.retries))
}

// Ended counts a call.
func (m *Metrics) Ended(method, code string, began time.Time) {
	if m != nil {
		m.calls.WithLabelValues(method, code).Inc()
		m.duration.WithLabelValues(method).Observe(time.Since(began).Seconds())
	}
}

// Retried counts a retry.
func (m *Metrics) Retried() {
	if m != nil {
		m.retries.Inc()
	}
}
