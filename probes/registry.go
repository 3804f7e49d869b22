package probes

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Registry holds the checks of one program. It is safe for concurrent use.
type Registry struct {
	hold atomic.Pointer[Result]
	view atomic.Pointer[view] // nil from a change until the next read

	mu       sync.Mutex // guards the rest
	sources  []func() []Result
	gates    map[string]*Gate
	sections map[string]func() any
	tables   []tableSource
	controls []Control
}

// view caches the answers between two changes, which makes a probe's cost
// independent of the number of checks.
type view struct {
	outdated chan struct{}
	answers  [2]answer // by Kind
}

type answer struct {
	once   sync.Once
	report Report
	body   []byte
}

// NewRegistry returns a registry with no checks, which is live and ready.
func NewRegistry() *Registry {
	return &Registry{gates: map[string]*Gate{}, sections: map[string]func() any{}}
}

// Hold marks the program as starting or stopping until [Registry.Release]:
// readiness is down for the given reason, and liveness cannot fail.
func (r *Registry) Hold(reason string) {
	r.hold.Store(&Result{Name: "program", Status: Down, Reason: reason, Since: time.Now()})
	r.invalidate()
}

// Release ends a [Registry.Hold].
func (r *Registry) Release() {
	r.hold.Store(nil)
	r.invalidate()
}

// Report answers the readiness or the liveness probe.
func (r *Registry) Report(kind Kind) Report { return r.answer(kind).report }

// Changed returns a channel that is closed at the next change. To follow the
// reports without missing one, call Changed, then Report, then wait.
func (r *Registry) Changed() <-chan struct{} { return r.current().outdated }

// Results returns every check, worst first and then by name.
func (r *Registry) Results() []Result {
	return r.collect(func(Result) bool { return true })
}

// Source adds a set of checks whose owner already keeps their state, so that it need
// not copy each change into a gate. It calls changed after each change instead, and
// results, which must only read memory, is called when a probe next needs them.
func (r *Registry) Source(results func() []Result) (changed func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sources = append(r.sources, results)
	r.invalidate()
	return r.invalidate
}

// Section adds a member to the status document. Each request calls describe,
// which must only read memory and return something that encodes as JSON.
func (r *Registry) Section(name string, describe func() any) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, taken := r.sections[name]; taken || slices.Contains([]string{"", "readiness", "liveness", "checks"}, name) {
		return fmt.Errorf("probes: the status section %q is taken", name)
	}
	r.sections[name] = describe
	return nil
}

// Document returns what the status handler serves: "readiness" and "liveness"
// (a [Report] each), "checks" (every [Result]) and each [Registry.Section].
func (r *Registry) Document() map[string]any {
	r.mu.Lock()
	sections := maps.Clone(r.sections)
	r.mu.Unlock()

	doc := map[string]any{"readiness": r.Report(Readiness), "liveness": r.Report(Liveness), "checks": r.Results()}
	for name, describe := range sections {
		doc[name] = describeSafely(describe)
	}
	return doc
}

// describeSafely keeps one section's panic from costing the whole document.
func describeSafely(describe func() any) (section any) {
	defer func() {
		if value := recover(); value != nil {
			section = map[string]string{"error": fmt.Sprint("panic: ", value)}
		}
	}()
	return describe()
}

func (r *Registry) add(first Result) (*Gate, error) {
	if first.Name == "" {
		return nil, errors.New("probes: a check needs a name")
	}
	if first.Kind > Liveness {
		return nil, fmt.Errorf("probes: check %q is neither Readiness nor Liveness", first.Name)
	}
	g := &Gate{registry: r, name: first.Name, kind: first.Kind, epoch: time.Now()}
	g.says.Store(&verdict{first.Status, first.Reason})
	g.said.Store(g.says.Load())

	r.mu.Lock()
	defer r.mu.Unlock()
	if _, taken := r.gates[first.Name]; taken {
		return nil, fmt.Errorf("probes: there are two checks named %q", first.Name)
	}
	r.gates[first.Name] = g
	r.invalidate()
	return g, nil
}

func (r *Registry) invalidate() {
	if v := r.view.Swap(nil); v != nil {
		close(v.outdated)
	}
}

// current installs the view before anything is read into it, so a change that
// the view misses always outdates it.
func (r *Registry) current() *view {
	for {
		if v := r.view.Load(); v != nil {
			return v
		}
		if v := (&view{outdated: make(chan struct{})}); r.view.CompareAndSwap(nil, v) {
			return v
		}
	}
}

func (r *Registry) answer(kind Kind) *answer {
	a := &r.current().answers[kind]
	a.once.Do(func() {
		a.report = r.judge(kind)
		a.body, _ = json.Marshal(a.report) // nothing in a Report can fail to encode
		a.body = append(a.body, '\n')
	})
	return a
}

func (r *Registry) judge(kind Kind) Report {
	hold := r.hold.Load()
	problems := r.collect(func(res Result) bool { return res.Kind == kind && res.Status != OK })
	hold = cmp.Or(hold, r.hold.Load()) // held at either end of the reading
	switch {
	case hold != nil && kind == Readiness:
		problems = slices.Insert(problems, 0, *hold)
	case hold != nil:
		for i := range problems {
			problems[i].Status = Degraded
		}
	}
	if len(problems) == 0 {
		return Report{}
	}
	return Report{Status: problems[0].Status, Problems: problems}
}

func (r *Registry) collect(want func(Result) bool) []Result {
	results := []Result{}
	r.mu.Lock()
	for _, g := range r.gates {
		if res := g.result(); want(res) {
			results = append(results, res)
		}
	}
	sources := r.sources
	r.mu.Unlock()
	for _, source := range sources {
		results = append(results, slices.DeleteFunc(source(), func(res Result) bool { return !want(res) })...)
	}
	slices.SortFunc(results, func(a, b Result) int {
		return cmp.Or(cmp.Compare(b.Status, a.Status), cmp.Compare(a.Name, b.Name))
	})
	return results
}
