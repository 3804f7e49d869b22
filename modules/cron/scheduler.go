package cron

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/fleet"
	"github.com/keelson/keelson/modules/fleet/lease"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/probes"
)

// Options are what a [Scheduler] can do without.
type Options struct {
	Logger     *zap.Logger
	Probes     *probes.Registry      // gets the status table "jobs" and the control "run-job"
	Registerer prometheus.Registerer // gets the metrics
}

// Scheduler is the [lifecycle.Service] that claims the slots of a program's jobs. The jobs
// themselves run as subscriptions of the bus. It is safe for concurrent use.
type Scheduler struct {
	fleet   string
	leases  *lease.Client
	bus     *bus.Bus
	store   *store
	log     *zap.Logger
	recheck chan struct{} // wakes the check

	mu      sync.Mutex // guards the rest
	jobs    []*job
	started bool
}

// New returns a scheduler with no jobs. The bus must have been given [Stream]. Each run holds one
// of leases, whose scope must be the same on every replica, and which must run until the last run has returned.
func New(f *fleet.Fleet, leases *lease.Client, nats *natsclient.Client, b *bus.Bus, opts Options) (*Scheduler, error) {
	s := &Scheduler{fleet: f.Name(), leases: leases, bus: b, store: &store{nats: nats}, log: cmp.Or(opts.Logger, zap.NewNop()), recheck: make(chan struct{}, 1)}
	var errs []error
	if opts.Probes != nil {
		errs = append(errs, s.addStatus(opts.Probes))
	}
	if opts.Registerer != nil {
		errs = append(errs, opts.Registerer.Register(newCollector(s)))
	}
	return s, errors.Join(errs...)
}

// Add adds a job to a scheduler that has not started. See [Job].
func (s *Scheduler) Add(name, spec string, run Func, opts ...Option) error {
	next, specErr := parseSchedule(spec)
	settings, optionErr := newSettings(opts)
	if err := errors.Join(specErr, optionErr); err != nil {
		return err
	}
	subject := jobSubject(s.fleet, name)
	j := &job{Scheduler: s, settings: settings, name: name, spec: spec, next: next, run: run, subject: subject, claims: subject + ".claims", results: subject + ".result"}
	if err := s.add(j); err != nil {
		return err
	}
	// Before the Workers phase this does not wait.
	return s.bus.Subscribe(context.Background(), "cron."+token(s.fleet)+"."+token(name), j.claims, bus.JSON(j.handle), settings.subscriptionOptions(s.leases.Duration())...)
}

func (s *Scheduler) add(j *job) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case j.name == "" || !utf8.ValidString(j.name) || j.run == nil:
		return errors.New("a job needs a name in UTF-8, and a function")
	case s.started:
		return fmt.Errorf("job %s: jobs must be added before the scheduler starts", j.name)
	case slices.ContainsFunc(s.jobs, func(other *job) bool { return other.name == j.name }):
		return fmt.Errorf("job %s: %w", j.name, lifecycle.ErrDuplicate)
	}
	s.jobs = append(s.jobs, j)
	return nil
}

func (s *Scheduler) allJobs() []*job {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.jobs
}

// LifecycleOptions puts the scheduler in the Workers phase. Its check is degraded while a
// job's latest run has failed, on any replica, or its slots cannot be claimed.
func (s *Scheduler) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{lifecycle.InPhase(lifecycle.Workers), lifecycle.Checks(probes.Check{Wake: s.recheck, Run: s.check})}
}

// Run claims slots until ctx ends. An outage of the broker does not make it fail.
func (s *Scheduler) Run(ctx context.Context, ready func()) error {
	s.mu.Lock()
	s.started = true
	s.mu.Unlock()

	var running, triedOnce sync.WaitGroup
	for _, j := range s.allJobs() {
		triedOnce.Add(1)
		running.Go(func() { j.keepClaiming(ctx, sync.OnceFunc(triedOnce.Done)) })
	}
	triedOnce.Wait()
	ready()
	<-ctx.Done()
	running.Wait()
	return nil
}

// Fire enqueues a run of the named job now, which is told the given slot. It is for tests and
// operators, and does not wait for the run. The schedule is not affected.
func (s *Scheduler) Fire(ctx context.Context, name string, slot time.Time) error {
	jobs := s.allJobs()
	i := slices.IndexFunc(jobs, func(j *job) bool { return j.name == name })
	if i < 0 {
		return fmt.Errorf("there is no job %q: %w", name, lifecycle.ErrNotFound)
	}
	return jobs[i].fire(ctx, slot)
}

// job is one job on this replica.
type job struct {
	*Scheduler
	settings
	name, spec               string
	next                     schedule
	run                      Func
	subject, claims, results string

	stateMu sync.Mutex // guards state
	state   jobState
}

// jobState is what this replica last learnt of a job.
type jobState struct {
	result
	nextSlot time.Time
	missed   int64
	claimErr error
	// running counts the runs on this replica, and abandoned those of them that have outlasted their lease.
	running, abandoned int
}

func (j *job) update(change func(*jobState)) {
	j.stateMu.Lock()
	defer j.stateMu.Unlock()
	change(&j.state)
}

func (j *job) currentState() jobState {
	j.stateMu.Lock()
	defer j.stateMu.Unlock()
	return j.state
}
