package probes

import (
	"sync/atomic"
	"time"
)

// Gate is a pushed check that keeps what it was last told. Telling it takes no
// lock, and allocates only for something other than the last two things it said,
// so it suits hot paths.
type Gate struct {
	registry *Registry
	name     string
	kind     Kind
	epoch    time.Time

	says, said atomic.Pointer[verdict]
	since      atomic.Int64 // the latest change of status, in nanoseconds since epoch
}

// verdict does not change once it is built.
type verdict struct {
	status Status
	reason string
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
	r, name := g.registry, g.name
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.gates[name] == g {
		delete(r.gates, name)
		r.invalidate()
	}
}

func (g *Gate) set(status Status, reason string) {
	if *g.says.Load() == (verdict{status, reason}) {
		return
	}
	next := g.said.Load()
	if *next != (verdict{status, reason}) {
		next = &verdict{status, reason}
	}
	old := g.says.Swap(next)
	g.said.Store(old)
	if old.status != status {
		g.since.Store(int64(time.Since(g.epoch)))
	}
	g.registry.invalidate()
}

func (g *Gate) result() Result {
	v, since := g.says.Load(), g.epoch.Add(time.Duration(g.since.Load()))
	return Result{Name: g.name, Kind: g.kind, Status: v.status, Reason: v.reason, Since: since}
}
