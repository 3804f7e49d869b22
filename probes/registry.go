package probes

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Registry holds the checks of one program. It is safe for concurrent use.
type Registry struct {
	hold      atomic.Pointer[Result]
	view      atomic.Pointer[view] // nil from a change until the next read
	history   history
	keptReady atomic.Int32 // how many calls of KeepReady are in force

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
	r.hold.Store(&Result{Name: "program", About: AboutProgram, Status: Down, Reason: reason, Since: time.Now()})
	r.invalidate()
}

// Release ends a [Registry.Hold].
func (r *Registry) Release() {
	r.hold.Store(nil)
	r.invalidate()
}

// KeepReady is for a short, planned restart, such as a reload that every replica makes
// at the same moment. If the program is ready now, then until release is called the
// readiness report shows what is Down as Degraded. A [Registry.Hold] still wins.
func (r *Registry) KeepReady() (release func()) {
	if !r.Report(Readiness).Passes() {
		return func() {}
	}
	r.keptReady.Add(1)
	r.invalidate()
	return sync.OnceFunc(func() {
		r.keptReady.Add(-1)
		r.invalidate()
	})
}

// Report answers the readiness or the liveness probe.
func (r *Registry) Report(kind Kind) Report { return r.answer(kind).report }

// Changed returns a channel that is closed at the next change. To follow the
// reports without missing one, call Changed, then Report, then wait.
func (r *Registry) Changed() <-chan struct{} { return r.current().outdated }

// Results returns every check, worst first, the waiting after the others, and then by name.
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
		// One section's panic must not cost the whole document.
		Guard(func() error {
			doc[name] = describe()
			return nil
		}, func(err error) {
			if err != nil {
				doc[name] = map[string]string{"error": err.Error()}
			}
		})
	}
	return doc
}

func (r *Registry) invalidate() {
	v := r.view.Swap(nil)
	if v != nil {
		close(v.outdated)
	}
}

// current installs the view before anything is read into it, so a change that
// the view misses always outdates it.
func (r *Registry) current() *view {
	for {
		v := r.view.Load()
		if v != nil {
			return v
		}
		v = &view{outdated: make(chan struct{})}
		if r.view.CompareAndSwap(nil, v) {
			return v
		}
	}
}

func (r *Registry) answer(kind Kind) *answer {
	a := &r.current().answers[kind]
	a.once.Do(func() {
		a.report = r.buildReport(kind)
		a.body, _ = json.Marshal(a.report) // nothing in a Report can fail to encode
		a.body = append(a.body, '\n')
	})
	return a
}

func (r *Registry) buildReport(kind Kind) Report {
	hold, keptReady := r.hold.Load(), r.keptReady.Load() > 0
	problems := r.collect(func(res Result) bool { return res.Kind == kind && res.Status != OK })
	hold = cmp.Or(hold, r.hold.Load()) // a hold counts if it was there before or after the results were read
	switch {
	case hold != nil && kind == Readiness:
		problems = slices.Insert(problems, 0, *hold)
	case hold != nil, kind == Readiness && (keptReady || r.keptReady.Load() > 0):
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
		res := g.result()
		if want(res) {
			results = append(results, res)
		}
	}
	sources := r.sources
	r.mu.Unlock()
	for _, source := range sources {
		results = append(results, slices.DeleteFunc(source(), func(res Result) bool { return !want(res) })...)
	}
	slices.SortFunc(results, worstFirst)
	return results
}

// worstFirst puts the causes of a problem before the checks that only wait for them.
func worstFirst(a, b Result) int {
	switch {
	case a.Status != b.Status:
		return cmp.Compare(b.Status, a.Status)
	case a.Status == OK || a.Waiting == b.Waiting:
		return cmp.Compare(a.Name, b.Name)
	case a.Waiting:
		return 1
	}
	return -1
}
