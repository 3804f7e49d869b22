package fleet

import (
	"context"
	"slices"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
)

// Singleton returns a service that runs svc on one replica at a time.
//
// Each generation waits as a standby until it holds the lease of that name, runs svc, and
// releases the lease once svc has returned, for whatever reason. If the lease is lost, the
// generation ends and the next is a standby, which spends no restart. svc then has its
// StopTimeout to return, by default about a third of fleet.lease. If it does not, the program
// stops, since another replica is about to start the same work.
func (f *Fleet) Singleton(name string, svc lifecycle.Service) lifecycle.Service {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !slices.Contains(f.singletons, name) {
		f.singletons = append(f.singletons, name)
	}
	return &singleton{f, name, svc}
}

type singleton struct {
	fleet *Fleet
	name  string
	svc   lifecycle.Service
}

func singletonLease(name string) string { return "singleton/" + name }

func (s *singleton) LifecycleOptions() []lifecycle.Option { return ownOptions(s.svc) }

func (s *singleton) Run(ctx context.Context, ready func()) error {
	leases := s.fleet.leases
	takeOver := lifecycle.Standby(ctx)
	held, err := leases.Acquire(ctx, singletonLease(s.name))
	if err != nil {
		return err
	}
	defer held.Release(lifecycle.StopContext(ctx))
	s.fleet.log.Info("this replica now runs a singleton", zap.String("service", s.name), zap.Uint64("token", held.Token()))

	stopWatching := context.AfterFunc(held.Context(), func() { lifecycle.Yield(ctx, context.Cause(held.Context()), leases.Grace()) })
	defer stopWatching()
	takeOver()
	return s.svc.Run(withToken(ctx, held), ready)
}
