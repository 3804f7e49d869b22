package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/fleet/lease"
	"github.com/keelson/keelson/probes"
)

// Spread returns a supervisor that runs build(key) for each key, on exactly one of the replicas
// that run it. A key's child stops on one replica before it starts on another. A child that
// outlasts its StopTimeout is abandoned and degrades the program, and the key moves on without
// it. The default is the stop limit, but only about a third of fleet.lease once the lease is lost.
//
// The keys are hashed into 256 shards, and each shard has one lease.
func (k *Keys) Spread(build func(key string) lifecycle.Service, opts ...lifecycle.Option) lifecycle.Service {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.spread = true
	return &spread{keys: k, build: build, options: opts, children: lifecycle.NewSupervisor()}
}

type spread struct {
	keys     *Keys
	build    func(key string) lifecycle.Service
	options  []lifecycle.Option
	children *lifecycle.Supervisor
}

func shardLease(keySet string, i int) string { return fmt.Sprintf("shard/%d/%s", i, keySet) }

func (s *spread) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{lifecycle.InPhase(lifecycle.Workers)}
}

func (s *spread) Run(ctx context.Context, ready func()) error {
	group, err := s.keys.fleet.leases.Join("spread/" + s.keys.name)
	if err != nil {
		return err
	}
	var shards sync.WaitGroup
	errs := make([]error, shardCount)
	for i := range shardCount {
		shards.Go(func() {
			errs[i] = s.runShard(ctx, group, i)
			if errs[i] != nil {
				lifecycle.Fail(ctx, errs[i])
			}
		})
	}
	// Leaving first lets each shard move as soon as its own children have stopped.
	shards.Go(func() {
		<-ctx.Done()
		group.Leave(lifecycle.StopContext(ctx))
	})
	err = s.children.Run(ctx, ready)
	shards.Wait()
	return errors.Join(err, cmp.Or(errs...))
}

// runShard runs the children of one shard whenever this replica holds it.
func (s *spread) runShard(ctx context.Context, group *lease.Group, i int) error {
	for {
		held, err := group.Acquire(ctx, shardLease(s.keys.name, i))
		if err != nil {
			return nil // it fails only because ctx has ended
		}
		err = s.runTenure(ctx, held, i)
		held.Release(lifecycle.StopContext(ctx))
		if err != nil {
			return err
		}
	}
}

// runTenure returns once the lease or ctx has ended, and the shard's children have stopped.
func (s *spread) runTenure(ctx context.Context, held *lease.Lease, shard int) error {
	hurry, beginHurry := context.WithCancel(context.Background())
	t := &tenure{spread: s, held: held, hurry: hurry, attached: map[string]struct{}{}}
	err := t.follow(ctx, shard)
	t.detachAllBut(nil)
	go func() {
		<-held.Lost() // at the latest, when the caller releases it
		beginHurry()
	}()
	t.stopping.Wait()
	return err
}

// tenure is the time for which this replica holds one shard.
type tenure struct {
	*spread
	held     *lease.Lease
	hurry    context.Context // ends once every child is stopping and the lease is lost
	attached map[string]struct{}
	stopping sync.WaitGroup // children that are detached and have not yet stopped or been abandoned
}

// follow keeps the children equal to the shard's keys, until the lease or ctx ends.
func (t *tenure) follow(ctx context.Context, shard int) error {
	for {
		keys, changed := t.keys.inShard(shard)
		t.detachAllBut(keys)
		for key := range keys {
			if _, running := t.attached[key]; running {
				continue
			}
			if ctx.Err() != nil || t.held.Context().Err() != nil {
				return nil
			}
			if err := t.attach(key); err != nil && ctx.Err() == nil {
				return err
			}
		}
		select {
		case <-changed:
		case <-t.held.Context().Done():
			return nil
		case <-ctx.Done():
			return nil
		}
	}
}

// attach shows a panic of build as the failure of that key's child.
func (t *tenure) attach(key string) error {
	var svc lifecycle.Service
	var own []lifecycle.Option
	probes.Guard(func() error {
		svc = t.build(key)
		if svc == nil {
			return errors.New("the function given to Spread returned no service")
		}
		own = ownOptions(svc)
		return nil
	}, func(err error) {
		if err != nil {
			svc = lifecycle.Func(func(context.Context, func()) error { return err })
		}
	})
	child := lifecycle.Func(func(ctx context.Context, ready func()) error {
		stopWatching := context.AfterFunc(t.hurry, func() { lifecycle.Yield(ctx, lease.ErrLost, t.keys.fleet.leases.Grace()) })
		defer stopWatching()
		return svc.Run(withToken(ctx, t.held), ready)
	})
	if err := t.children.Attach(key, child, slices.Concat(own, t.options)...); err != nil {
		return err
	}
	t.attached[key] = struct{}{}
	return nil
}

func (t *tenure) detachAllBut(keep map[string]struct{}) {
	var waits []func(context.Context) error
	for key := range t.attached {
		if _, stays := keep[key]; !stays {
			waits = append(waits, t.children.BeginDetach(key))
			delete(t.attached, key)
		}
	}
	if waits == nil {
		return
	}
	t.stopping.Go(func() {
		for _, wait := range waits {
			_ = wait(context.Background()) // its abandonment ends the wait, and the supervisor reports a stop that failed
		}
	})
}
