package probes

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

// Gate is a pushed check that keeps what it was last told. Repeating a state takes no
// lock, and switching between two states allocates nothing, so it suits hot paths.
type Gate struct {
	registry *Registry
	name     string
	kind     Kind
	about    About
	added    time.Time
	owner    atomic.Pointer[string]

	current  atomic.Pointer[gateState]
	previous atomic.Pointer[gateState] // kept for reuse
	since    atomic.Int64              // the latest change of status, in nanoseconds since added
}

// gateState does not change once it is built.
type gateState struct {
	status  Status
	reason  string
	waiting bool
}

const noResult = "no result yet"

// Gate adds a gate, which starts closed.
func (r *Registry) Gate(name string, kind Kind) (*Gate, error) {
	return r.Add(Result{Name: name, Kind: kind, Status: Down, Reason: noResult, Waiting: true})
}

// Add adds a gate that starts with the given result, and keeps its Name, Kind, Owner
// and About.
func (r *Registry) Add(first Result) (*Gate, error) {
	if first.Name == "" {
		return nil, errors.New("probes: a check needs a name")
	}
	if first.Kind > Liveness {
		return nil, fmt.Errorf("probes: check %q is neither Readiness nor Liveness", first.Name)
	}
	g := &Gate{registry: r, name: first.Name, kind: first.Kind, about: first.About, added: time.Now()}
	state := &gateState{first.Status, first.Reason, first.Waiting}
	g.current.Store(state)
	g.previous.Store(state)
	g.owner.Store(&first.Owner)

	r.mu.Lock()
	defer r.mu.Unlock()
	if _, taken := r.gates[first.Name]; taken {
		return nil, fmt.Errorf("probes: there are two checks named %q", first.Name)
	}
	r.gates[first.Name] = g
	r.invalidate()
	return g, nil
}

// SetOwner names the service that the check belongs to. See [Result.Owner].
func (g *Gate) SetOwner(owner string) {
	g.owner.Store(&owner)
	g.registry.invalidate()
}

// Open makes the check OK.
func (g *Gate) Open() { g.set(gateState{status: OK}) }

// Degrade shows the reason without failing the probe.
func (g *Gate) Degrade(reason string) { g.set(gateState{status: Degraded, reason: reason}) }

// Close makes the check Down.
func (g *Gate) Close(reason string) { g.set(gateState{status: Down, reason: reason}) }

// Wait makes the check Down only because it waits for something else, such as its
// service's start. See [Result.Waiting].
func (g *Gate) Wait(reason string) { g.set(gateState{status: Down, reason: reason, waiting: true}) }

// Remove takes the check out of the registry and frees its name.
func (g *Gate) Remove() {
	r := g.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.gates[g.name] == g {
		delete(r.gates, g.name)
		r.invalidate()
	}
}

func (g *Gate) set(state gateState) {
	if *g.current.Load() == state {
		return
	}
	next := g.previous.Load()
	if *next != state {
		next = new(gateState)
		*next = state
	}
	old := g.current.Swap(next)
	g.previous.Store(old)
	if old.status != state.status {
		g.since.Store(int64(time.Since(g.added)))
		if !old.waiting && !state.waiting {
			g.registry.history.add(g.resultOf(next))
		}
	}
	g.registry.invalidate()
}

func (g *Gate) result() Result { return g.resultOf(g.current.Load()) }

func (g *Gate) resultOf(state *gateState) Result {
	return Result{
		Name: g.name, Kind: g.kind, Owner: *g.owner.Load(), About: g.about,
		Status: state.status, Reason: state.reason, Waiting: state.waiting,
		Since: g.added.Add(time.Duration(g.since.Load())),
	}
}
