package cron

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/keelson/keelson/modules/bus"
)

// Func is the work of a job. slot is the time for which the run was scheduled, and is the same
// when a run is repeated after a failure or a kill.
type Func func(ctx context.Context, slot time.Time) error

// Option adjusts one job.
type Option func(*settings) error

// MissedPolicy says what becomes of slots that passed while no replica could claim them.
type MissedPolicy uint8

// The policies for missed slots.
const (
	RunLatest  MissedPolicy = iota // one run, for the latest of them. The default
	SkipMissed                     // no run
	RunEach                        // a run for each, oldest first, of the latest 1,000
)

// OverlapPolicy says what becomes of a slot that falls due while an earlier one is unfinished,
// on any replica.
type OverlapPolicy uint8

// The policies for overlap.
const (
	SkipOverlap  OverlapPolicy = iota // it is skipped, and counted. The default
	QueueOverlap                      // it runs afterwards
	AllowOverlap                      // it runs at once; each replica runs up to 16
)

const (
	maxConcurrentRuns = 16
	// noTimeLimit is a limit all the same, because the bus takes a long handler with none for a stuck one.
	noTimeLimit = 100 * 365 * 24 * time.Hour
)

type settings struct {
	missed  MissedPolicy
	overlap OverlapPolicy
	timeout time.Duration
	retry   []bus.Option
}

// Missed replaces the default policy, [RunLatest].
func Missed(policy MissedPolicy) Option {
	return func(s *settings) error {
		s.missed = policy
		return atMost("Missed", policy, RunEach)
	}
}

// Overlap replaces the default policy, [SkipOverlap].
func Overlap(policy OverlapPolicy) Option {
	return func(s *settings) error {
		s.overlap = policy
		return atMost("Overlap", policy, AllowOverlap)
	}
}

// Timeout ends the context of a run after d, which makes it an ordinary failure. The default,
// and zero, is no limit.
func Timeout(d time.Duration) Option {
	return func(s *settings) error {
		if d < 0 {
			return fmt.Errorf("the Timeout must not be negative, and is %v", d)
		}
		if d > 0 {
			s.timeout = min(d, noTimeLimit)
		}
		return nil
	}
}

// Retry is [bus.Retry] for a job: how often a slot that fails is tried before it becomes a
// dead letter, and the shortest and longest wait. The defaults are the bus's.
func Retry(attempts int, first, longest time.Duration) Option {
	return func(s *settings) error {
		s.retry = []bus.Option{bus.Retry(attempts, first, longest)}
		return nil // the bus checks it
	}
}

func atMost[P ~uint8](option string, policy, last P) error {
	if policy > last {
		return fmt.Errorf("%s has no policy %d", option, policy)
	}
	return nil
}

func newSettings(opts []Option) (settings, error) {
	s := settings{timeout: noTimeLimit}
	var errs []error
	for _, opt := range opts {
		errs = append(errs, opt(&s))
	}
	return s, errors.Join(errs...)
}

// subscriptionOptions has a claim stay with a silent replica for as long as its lease does.
func (s settings) subscriptionOptions(lease time.Duration) []bus.Option {
	order := bus.InOrder()
	if s.overlap == AllowOverlap {
		order = bus.Concurrency(maxConcurrentRuns)
	}
	// The run has a limit of its own. This one tells the bus from when a run is stuck.
	limit := bus.HandlerTimeout(s.timeout + acquireLimit + requestTimeout)
	return append([]bus.Option{bus.Durable(), order, bus.AckWait(lease), limit}, s.retry...)
}
