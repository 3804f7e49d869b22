package probes

import (
	"sync/atomic"
	"time"
)

// Gate is a pushed check that keeps what it was last told. Telling it what it
// already says takes no lock and allocates nothing, so it suits hot paths.
type Gate struct {
	registry *Registry
	result   atomic.Pointer[Result]
}

const noResult = "no result yet"

// Gate adds a gate, which starts closed.
func (r *Registry) Gate(name string, kind Kind) (*Gate, error) {
	return r.add(Result{Name: name, Kind: kind, Status: Down, Reason: noResult})
}

// Open makes the check OK.
func (g *Gate) Open() { g.set(OK, "") }

// Degrade shows the reason without failing the probe.
func (g *Gate) Degrade(reason string) { g.set(Degraded, reason) }

// Close makes the check Down.
func (g *Gate) Close(reason string) { g.set(Down, reason) }

// Remove takes the check out of the registry and frees its name.
func (g *Gate) Remove() {
	r, name := g.registry, g.result.Load().Name
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.gates[name] == g {
		delete(r.gates, name)
		r.invalidate()
	}
}

func (g *Gate) set(status Status, reason string) {
	for {
		old := g.result.Load()
		if old.Status == status && old.Reason == reason {
			return
		}
		next := *old
		next.Status, next.Reason = status, reason
		if status != old.Status {
			next.Since = time.Now()
		}
		if g.result.CompareAndSwap(old, &next) {
			g.registry.invalidate()
			return
		}
	}
}
