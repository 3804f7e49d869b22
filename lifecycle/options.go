package lifecycle

import (
	"errors"
	"fmt"
	"time"

	"github.com/keelson/keelson/probes"
)

// Option adjusts how one service is run. One that cannot apply makes Register or
// Attach fail. A limit of zero means the default, as if the option were not given.
type Option func(*spec) error

// spec is a service's options. It does not change once it is built.
type spec struct {
	phase        Phase
	after        []string
	afterEarlier bool
	partOf       string
	policy       Policy
	policySet    bool
	noRestart    bool
	task         bool
	endsProgram  bool
	startTimeout time.Duration
	stopTimeout  time.Duration
	onFailure    func(error)
	checks       []probes.Check
	checkLimit   int
	handles      []AnyHandle

	controllerOnly string // an option that a supervisor cannot honour
}

// defaultSpec serves every service that has no options.
var defaultSpec = &spec{phase: Core}

// After starts the service once the named ones are up, and stops it before them.
// They may be registered later, in the same phase or an earlier one.
func After(names ...string) Option {
	return forController("After", func(s *spec) { s.after = append(s.after, names...) })
}

// AfterEarlier is [After] for every service registered earlier in the same phase,
// unless that is itself After this one. It orders only the start and the stop: a restart
// does not wait for them.
func AfterEarlier() Option {
	return forController("AfterEarlier", func(s *spec) { s.afterEarlier = true })
}

// PartOf is [After], and also makes a requested restart of the named service
// restart this one: it stops first and comes back last.
func PartOf(name string) Option {
	return forController("PartOf", func(s *spec) { s.partOf, s.after = name, append(s.after, name) })
}

// InPhase puts the service in a phase other than [Core].
func InPhase(phase Phase) Option {
	return forController("InPhase", func(s *spec) { s.phase = phase })
}

// EndsProgram stops the controller, with success, when Run returns nil. With
// [Task] the work is part of the start, and within its limit; without, Run calls
// ready and may take as long as it needs.
func EndsProgram() Option {
	return forController("EndsProgram", func(s *spec) { s.endsProgram = true })
}

// Restart replaces the default restart [Policy].
func Restart(policy Policy) Option {
	return func(s *spec) error {
		s.policy, s.policySet = policy, true
		return policy.validate()
	}
}

// NoRestart is for a service that cannot run twice: it gives up at its first
// failure, and a request to restart it is refused.
func NoRestart() Option { return set(func(s *spec) { s.noRestart = true }) }

// Task marks a service that is meant to finish, such as a migration. It is up
// once Run returns nil, and its call to ready is ignored.
func Task() Option { return set(func(s *spec) { s.task = true }) }

// StartTimeout fails any generation that is not up within d. Without it, a restart has
// the controller's start limit, unless it is of a child that is a [Task].
func StartTimeout(d time.Duration) Option {
	return func(s *spec) error {
		s.startTimeout = d
		return notNegative("StartTimeout", d)
	}
}

// StopTimeout abandons any generation that has not returned d after being asked
// to stop. It never extends the controller's stop limit.
func StopTimeout(d time.Duration) Option {
	return func(s *spec) error {
		s.stopTimeout = d
		return notNegative("StopTimeout", d)
	}
}

// OnFailure calls f, on a goroutine of its own and with a [*ServiceError], when
// the service gives up or is abandoned. It may call Attach and Detach.
func OnFailure(f func(error)) Option { return set(func(s *spec) { s.onFailure = f }) }

// Checks polls the checks while the service is up. They are reported as
// "service/name", or as "service" if they have no name. A child's checks can
// only degrade its supervisor.
func Checks(checks ...probes.Check) Option {
	return set(func(s *spec) { s.checks = append(s.checks, checks...) })
}

// RestartOnFailedChecks fails the generation when one of its [Checks] is down n
// times in a row. They then count only toward readiness, so that an orchestrator
// does not kill the program while the service restarts.
func RestartOnFailedChecks(n int) Option {
	return func(s *spec) error {
		s.checkLimit = n
		return notNegative("RestartOnFailedChecks", n)
	}
}

// Provides names the handles that the service publishes to, so that their users
// know whom they are waiting for, even before its first generation.
func Provides(handles ...AnyHandle) Option {
	return set(func(s *spec) { s.handles = append(s.handles, handles...) })
}

// PhaseOf returns the phase in which Register would put svc.
func PhaseOf(svc Service, opts ...Option) Phase {
	s, _ := newSpec(svc, opts) // Register reports what is wrong
	return s.phase
}

// AfterOf returns the names that Register would put svc [After].
func AfterOf(svc Service, opts ...Option) []string {
	s, _ := newSpec(svc, opts) // Register reports what is wrong
	return s.after
}

func set(apply func(*spec)) Option {
	return func(s *spec) error {
		apply(s)
		return nil
	}
}

func forController(name string, apply func(*spec)) Option {
	return func(s *spec) error {
		s.controllerOnly = name
		apply(s)
		return nil
	}
}

func notNegative[T int | time.Duration](option string, v T) error {
	if v < 0 {
		return fmt.Errorf("%s must not be negative, and is %v", option, v)
	}
	return nil
}

func newSpec(svc Service, opts []Option) (*spec, error) {
	configured, _ := svc.(Configured)
	if configured == nil && len(opts) == 0 {
		return defaultSpec, nil
	}
	s := &spec{phase: Core}
	if configured != nil {
		if err := s.apply(configured.LifecycleOptions()); err != nil {
			return s, err
		}
		// A service's own options are defaults: they conflict with nothing.
		s.controllerOnly, s.policySet = "", false
	}
	if err := s.apply(opts); err != nil {
		return s, err
	}
	return s, s.validate()
}

func (s *spec) apply(opts []Option) error {
	for _, opt := range opts {
		if opt == nil {
			return errors.New("an option is nil")
		}
		if err := opt(s); err != nil {
			return err
		}
	}
	return nil
}

func (s *spec) validate() error {
	switch {
	case s.phase > Ingress:
		return fmt.Errorf("there is no phase %d", s.phase)
	case s.noRestart && (s.policySet || s.checkLimit > 0 || s.partOf != ""):
		return errors.New("NoRestart rules out Restart, RestartOnFailedChecks and PartOf")
	case s.checkLimit > 0 && len(s.checks) == 0:
		return errors.New("RestartOnFailedChecks needs Checks")
	case s.task && len(s.checks) > 0:
		return errors.New("a Task has no time at which its Checks could run")
	}
	return nil
}
