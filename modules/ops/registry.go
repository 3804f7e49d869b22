package ops

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"go.uber.org/fx"
)

// These two are named for how they read in fx's error about a second provider.

func orListModuleOnRegistry() *prometheus.Registry { return prometheus.NewRegistry() }

func orListModuleOnRegisterer(r *prometheus.Registry) prometheus.Registerer { return r }

// metricsParams are the forms in which a program may provide its registry.
type metricsParams struct {
	fx.In
	Registerer prometheus.Registerer
	Registry   *prometheus.Registry `optional:"true"`
	Gatherer   prometheus.Gatherer  `optional:"true"`
}

func (p metricsParams) registry() (*prometheus.Registry, error) {
	asRegisterer, _ := p.Registerer.(*prometheus.Registry)
	asGatherer, _ := p.Gatherer.(*prometheus.Registry)
	if registry := cmp.Or(p.Registry, asRegisterer, asGatherer); registry != nil {
		return registry, nil
	}
	return nil, errors.New("cannot serve the program's prometheus.Registerer: provide the *prometheus.Registry behind it too")
}

// withDefaultRegistry gathers from the application's registry and from Prometheus's default
// one. A program's own registry may be the default one, and often has the same collectors
// for the Go runtime and the process, so neither of those counts as a clash.
type withDefaultRegistry struct{ own *prometheus.Registry }

func (g withDefaultRegistry) Gather() ([]*dto.MetricFamily, error) {
	own, ownErr := g.own.Gather()
	if prometheus.DefaultGatherer == prometheus.Gatherer(g.own) {
		return own, ownErr
	}
	others, othersErr := prometheus.DefaultGatherer.Gather()
	others = slices.DeleteFunc(others, func(other *dto.MetricFamily) bool {
		name := other.GetName()
		standard := strings.HasPrefix(name, "go_") || strings.HasPrefix(name, "process_")
		return standard && slices.ContainsFunc(own, func(family *dto.MetricFamily) bool { return family.GetName() == name })
	})
	return prometheus.Gatherers{
		prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) { return own, ownErr }),
		prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) { return others, othersErr }),
	}.Gather()
}
