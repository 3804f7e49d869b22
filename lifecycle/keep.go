package lifecycle

import (
	"context"
)

// Keep is for work that belongs to the service of ctx and may outlive the current call
// of Run, such as a listening socket, or the calls in flight during a restart. Run must
// not wait for that work. Call release when it is over.
//
// kept has the values of ctx, and can use handles until release. It ends only when no
// generation can follow, and then before ctx does: so once ctx has ended,
// kept.Err() != nil says that this generation is the last. From then on
// StopContext(kept) has the deadline of the service's stop, which waits for release as
// it does for Run. If the service gives up or is abandoned, the work gets no more time.
//
// Outside a service, kept ends with ctx.
func Keep(ctx context.Context) (kept context.Context, release func()) {
	g := generationOf(ctx)
	if g == nil {
		return context.WithCancel(ctx)
	}
	// To the rest of the package the work looks like one more generation of the service.
	k := &generation{Context: context.WithoutCancel(ctx), labels: g.labels, unit: g.unit, scope: g.scope}
	k.ctx, k.cancel = context.WithCancelCause(k)
	// The work of a child is also that of the services above it, since the child's
	// life ends with any of theirs.
	for owner := g; owner != nil; owner = owner.scope.host {
		owner.unit.addKept(k)
	}
	if g.hasEnded() {
		k.end(ErrGenerationEnded)
	}
	return k.ctx, func() {
		k.end(context.Canceled)
		for owner := g; owner != nil; owner = owner.scope.host {
			owner.unit.removeKept(k)
		}
	}
}

// addKept takes the lock.
func (u *unit) addKept(k *generation) {
	u.mu.Lock()
	defer u.mu.Unlock()
	r := u.ensureRecord()
	if r.kept == nil {
		r.kept = map[*generation]struct{}{}
	}
	r.kept[k] = struct{}{}
	if u.layer.whyNeverUp(nil) == "" {
		return
	}
	if u.state == stateStopping {
		k.clock.limit(u.stopBy)
	}
	k.cancel(ErrStopped)
}

// removeKept takes the lock.
func (u *unit) removeKept(k *generation) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.record.kept, k)
	if u.state == stateStopping && u.gen == nil {
		u.finishStop()
	}
}

func (u *unit) keptWork() map[*generation]struct{} {
	if u.record == nil {
		return nil
	}
	return u.record.kept
}

// cancelKept tells the kept work that no generation can follow. The deadline is set
// first, so that the work finds it when it wakes.
func (u *unit) cancelKept(cause error, times stopTimes) {
	for k := range u.keptWork() {
		k.clock.limit(times)
		k.cancel(cause)
	}
}

func (u *unit) endKept(cause error) {
	for k := range u.keptWork() {
		k.end(cause)
	}
}

// hasKeptToWaitFor reports whether any kept work has been cancelled and not released.
func (u *unit) hasKeptToWaitFor() bool {
	for k := range u.keptWork() {
		if k.ctx.Err() != nil && !k.hasEnded() {
			return true
		}
	}
	return false
}
