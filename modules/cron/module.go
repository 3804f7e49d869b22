// Package cron runs jobs on a schedule, once for each slot in the whole fleet.
//
// There is no leader. Every replica computes the slots by the broker's clock, and tries to
// claim each with a conditional publish. The one publish that succeeds also puts the slot in a
// stream, from which a durable subscription of the bus runs it on some replica. That
// replica holds a lease during the run, and ends the run if it loses the lease.
package cron

import (
	"errors"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/fleet"
	"github.com/keelson/keelson/modules/fleet/lease"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/probes"
)

// Module runs a [*Scheduler] as the service "cron", and its leases as "cron.leases", from the
// section "cron". It needs fleet.Module and natsbus.Module.
var Module = fx.Module("cron",
	kernel.Once("cron.Module"),
	kernel.Needs("cron", "fleet.Module"),
	kernel.Needs("cron", "natsbus.Module"),
	bus.Stream(Stream()),
	kernel.Config("cron", DefaultConfig()),
	kernel.Service("cron.leases", fx.Annotate(provideLeases, fx.ResultTags(`name:"cron.leases"`))),
	kernel.Service("cron", provide),
)

// provideLeases gives the jobs a heartbeat of their own, because the fleet's is too short to
// outlast an election. Its service is in an earlier phase than the runs, and so stops after them.
func provideLeases(cfg Config, f *fleet.Fleet, nats *natsclient.Client, log kernel.Logger) (*lease.Client, error) {
	return lease.New(lease.Config{Scope: "cron/" + f.Name(), Duration: cfg.Lease}, nats, lease.Options{Logger: log.Named("cron")})
}

type params struct {
	fx.In
	Fleet      *fleet.Fleet
	Leases     *lease.Client `name:"cron.leases"`
	NATS       *natsclient.Client
	Bus        *bus.Bus
	Probes     *probes.Registry
	Logger     kernel.Logger
	Registerer prometheus.Registerer `optional:"true"`
}

func provide(p params) (*Scheduler, error) {
	return New(p.Fleet, p.Leases, p.NATS, p.Bus, Options{Logger: p.Logger.Named("cron"), Probes: p.Probes, Registerer: p.Registerer})
}

// Job adds a job. The constructor gives a func(ctx context.Context, slot time.Time) error;
// such a function can also be given as it is.
//
// spec has five fields, as in "30 2 * * MON-FRI", or is one of @hourly, @daily, @weekly,
// @monthly, @yearly and "@every 90s". It is in UTC, unless it begins with "CRON_TZ=Zone/Name ".
func Job(name, spec string, constructor any, opts ...Option) fx.Option {
	label := fmt.Sprintf("cron.Job(%q)", name)
	_, specErr := parseSchedule(spec)
	_, optionErr := newSettings(opts)
	if err := errors.Join(specErr, optionErr); err != nil {
		return fx.Error(fmt.Errorf("%s: %w", label, err))
	}
	return fx.Options(
		kernel.Needs(label, "cron.Module"),
		kernel.Contribute(label, constructor, func(s *Scheduler, run Func) error { return s.Add(name, spec, run, opts...) }),
	)
}
