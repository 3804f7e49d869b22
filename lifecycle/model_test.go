package lifecycle_test

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

const modelStopLimit = 20 * time.Second

func TestRandomScenariosKeepTheRules(t *testing.T) { checkModel(t, 1, 15_000) }

func TestSoakRandomScenariosKeepTheRules(t *testing.T) {
	if os.Getenv("KEELSON_SOAK") == "" {
		t.Skip("make soak runs this")
	}
	checkModel(t, 1_000_000, 1_000_000)
}

// checkModel runs rounds of random scenarios, each round on the next seed, until it has
// taken enough steps.
func checkModel(t *testing.T, seed, steps int) {
	for taken := 0; taken < steps && !t.Failed(); seed += 1000 {
		if err := errors.Join(flag.Set("rapid.seed", fmt.Sprint(seed)), flag.Set("rapid.nofailfile", "true")); err != nil {
			t.Fatal(err)
		}
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			rapid.Check(t, func(t *rapid.T) { rapid.SyncTest(t, func(t *rapid.T) { taken += runScenario(t) }) })
		})
	}
}

// stage is one part of a generation: it takes a while, and ends one way or another.
type stage struct {
	Takes time.Duration
	Ends  string
}

func (a stage) run() error {
	time.Sleep(a.Takes)
	switch a.Ends {
	case "error":
		return errBoom
	case "panic":
		panic(errBoom)
	case "goexit":
		runtime.Goexit()
	}
	return nil
}

// script is what a generation does. A stop that takes 100 s is a hang.
type script struct {
	Start, Run, Stop stage
	Kept             time.Duration // how long its kept work lasts, if it has any
}

var scripts = rapid.SliceOfN(rapid.Custom(func(t *rapid.T) script {
	draw := func(faultIn int, takes ...time.Duration) stage {
		ends := append(make([]string, 3*faultIn), "error", "panic", "goexit")
		return stage{rapid.SampledFrom(takes).Draw(t, "takes"), ends[rapid.IntRange(0, 1<<20).Draw(t, "ends")%len(ends)]}
	}
	return script{
		Start: draw(12, 0, 0, 0, time.Millisecond, time.Second, time.Second, 3*time.Second, 0, 0, 0, 0, 100*time.Second),
		Run:   draw(1, time.Hour, time.Hour, time.Hour, 40*time.Second, time.Second, 0),
		Stop:  draw(6, 0, 0, 0, 0, time.Millisecond, time.Second, time.Second, 100*time.Second),
		Kept:  rapid.SampledFrom([]time.Duration{0, 0, 0, 2 * time.Second, 100 * time.Second}).Draw(t, "kept"),
	}
}), 1, 4)

// modelService is a name under which scripts run, and what the model knows of it.
type modelService struct {
	name  string
	phase lifecycle.Phase
	after []*modelService
	child bool

	runs         int
	live, up     bool
	wasUpThisRun bool
	readyThisRun bool // the controller has seen it come up
}

type model struct {
	*rapid.T
	c          *lifecycle.Controller
	s          *lifecycle.Supervisor
	background sync.WaitGroup
	away       atomic.Bool // what the program's one check looks at is down

	mu        sync.Mutex // guards the rest, and the modelServices
	services  []*modelService
	children  map[string]*modelService
	events    []lifecycle.Event
	faults    []string
	outage    time.Time // when the latest outage began or ended
	kept      []context.Context
	noRestart map[string]bool // the names that have ever had that option
}

func (m *model) with(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f()
}

func (m *model) require(holds bool, format string, args ...any) {
	if !holds {
		m.faults = append(m.faults, fmt.Sprintf(format, args...))
	}
}

func (m *model) begin(a *modelService, all []script) (s script) {
	m.with(func() {
		m.require(!a.live, "%s has two live generations", a.name)
		for _, other := range m.services {
			before := other.phase < a.phase || slices.Contains(a.after, other)
			m.require(a.child || !before || other.wasUpThisRun, "%s began before %s was up", a.name, other.name)
		}
		s, a.live = all[a.runs%len(all)], true
		a.runs++
	})
	return s
}

// asked checks that whatever must stop before a has returned or been abandoned.
func (m *model) asked(a *modelService) {
	status := m.c.Status()
	m.with(func() {
		a.up = false
		for _, s := range status.Services {
			i := slices.IndexFunc(m.services, func(other *modelService) bool { return other.name == s.Name })
			later := i >= 0 && (m.services[i].phase > a.phase || slices.Contains(m.services[i].after, a))
			m.require(a.child || !later || s.State == lifecycle.Abandoned || !m.services[i].live, "%s was stopped before %s", a.name, s.Name)
		}
	})
}

// keep starts work that outlives its generation, and ignores its cancellation.
func (m *model) keep(ctx context.Context, d time.Duration) {
	if d > 0 {
		kept, release := lifecycle.Keep(ctx)
		m.with(func() { m.kept = append(m.kept, kept) })
		time.AfterFunc(d, release)
	}
}

// toggleOutage begins or ends an outage of what every service depends on.
func (m *model) toggleOutage() {
	m.with(func() {
		m.away.Store(!m.away.Load())
		m.outage = time.Now()
	})
}

// observe holds each event to the rules for outages.
func (m *model) observe(e lifecycle.Event) {
	m.events = append(m.events, e)
	for _, s := range m.services {
		if e.Kind == lifecycle.EventStarted && e.Service == "" {
			s.readyThisRun = false
		} else if e.Kind == lifecycle.EventReady && e.Service == s.name {
			s.readyThisRun = true
		}
	}
	if e.Kind != lifecycle.EventGaveUp || !m.away.Load() || !e.Time.After(m.outage) {
		return
	}
	_, panicked := errors.AsType[*lifecycle.PanicError](e.Err)
	name := cmp.Or(e.Child, e.Service)
	hasBeenUp := slices.ContainsFunc(m.services, func(s *modelService) bool { return s.name == name && s.readyThisRun })
	m.require(panicked || m.noRestart[name] || e.Child == "" && !hasBeenUp, "%s gave up in an outage: %v", name, e.Err)
}

var errEnough = errors.New("enough")

func (m *model) service(a *modelService) lifecycle.Service {
	all := scripts.Draw(m.T, a.name)
	end := func() { m.with(func() { a.live, a.up = false, false }) }
	becomeUp := func() { m.with(func() { a.up, a.wasUpThisRun = true, true }) }
	var current script
	start := func(context.Context) error {
		current = m.begin(a, all)
		started := false
		defer func() {
			if !started {
				end()
			}
		}()
		if err := current.Start.run(); err != nil {
			return err
		}
		started = true
		becomeUp()
		return nil
	}
	if rapid.Bool().Draw(m.T, "hooks") {
		return lifecycle.Hooks(start, func(context.Context) error { defer end(); return current.Stop.run() })
	}
	return lifecycle.Func(func(ctx context.Context, ready func()) error {
		if err := start(ctx); err != nil {
			return err
		}
		defer end()
		m.keep(ctx, current.Kept)
		ready()
		select {
		case <-time.After(current.Run.Takes):
			return stage{Ends: current.Run.Ends}.run()
		case <-ctx.Done():
		}
		cause := context.Cause(ctx)
		if cause == lifecycle.ErrStopped || cause == errEnough { //nolint:errorlint // the cause itself, of a final stop
			m.asked(a)
		}
		return current.Stop.run()
	})
}

func (m *model) options(name string) []lifecycle.Option {
	if rapid.IntRange(0, 6).Draw(m.T, "no restart") == 6 {
		m.with(func() { m.noRestart[name] = true })
		return []lifecycle.Option{lifecycle.NoRestart()}
	}
	return []lifecycle.Option{rapid.SampledFrom([]lifecycle.Option{
		lifecycle.Restart(lifecycle.Policy{}), lifecycle.Restart(lifecycle.Policy{Limit: -1}), lifecycle.Restart(lifecycle.Policy{Limit: 1}),
		lifecycle.OnFailure(func(error) { m.s.Status() }),
		lifecycle.StopTimeout(2 * time.Second), lifecycle.StartTimeout(2 * time.Second),
	}).Draw(m.T, "option")}
}

func (m *model) register() {
	a := &modelService{name: fmt.Sprint("s", len(m.services)), phase: lifecycle.Phase(rapid.IntRange(0, 3).Draw(m.T, "phase"))}
	opts := append(m.options(a.name), lifecycle.InPhase(a.phase))
	for _, other := range m.services {
		if other.phase <= a.phase && rapid.Bool().Draw(m.T, "after") {
			a.after, opts = append(a.after, other), append(opts, lifecycle.After(other.name))
		}
	}
	if len(a.after) > 0 && rapid.Bool().Draw(m.T, "part") {
		opts = append(opts, lifecycle.PartOf(a.after[0].name))
	}
	if m.c.Register(a.name, m.service(a), opts...) == nil {
		m.with(func() { m.services = append(m.services, a) })
	}
}

func (m *model) running() bool {
	state := m.c.Status().State
	return state != lifecycle.Pending && state != lifecycle.Stopped
}

func (m *model) stop(limit time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	began := time.Now()
	_ = m.c.Stop(ctx)
	m.with(func() {
		m.require(time.Since(began) < min(limit, modelStopLimit), "the stop took %v", time.Since(began))
	})
}

func (m *model) step() {
	ctx := context.Background()
	service := func() string { return fmt.Sprint("s", rapid.IntRange(0, len(m.services)).Draw(m.T, "service")) }
	child := func() string { return fmt.Sprint("c", rapid.IntRange(0, 3).Draw(m.T, "child")) }
	childService := func(name string) lifecycle.Service {
		if m.children[name] == nil {
			m.children[name] = &modelService{name: name, child: true}
		}
		return m.service(m.children[name])
	}
	// A request may rightly wait for ever on a service that never comes up.
	request := func(do func(context.Context, string) error, name string) {
		m.background.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, time.Minute)
			defer cancel()
			_ = do(ctx, name)
		})
	}
	switch op := rapid.IntRange(0, 1<<20).Draw(m.T, "op") % 21; {
	case !m.running() && op < 8 && len(m.services) < 6:
		m.register()
	case !m.running() && op < 17:
		m.with(func() {
			for _, a := range m.services {
				a.wasUpThisRun = false
			}
		})
		m.background.Go(func() { _ = m.c.Start(ctx) })
	case op < 6:
		time.Sleep(rapid.SampledFrom([]time.Duration{time.Millisecond, time.Second, 5 * time.Second, 2 * time.Minute}).Draw(m.T, "pause"))
	case op < 8:
		request(m.c.Restart, service())
	case op == 8:
		request(m.c.Restart, "supervisor")
	case op == 9:
		_ = m.c.Fail(service(), errBoom)
	case op < 12:
		request(m.s.Detach, child())
	case op == 12:
		request(m.s.Restart, child())
	case op == 13:
		name := child()
		svc := childService(name)
		request(func(ctx context.Context, name string) error {
			return m.s.Sync(ctx, []string{name}, func(string) lifecycle.Service { return svc })
		}, name)
	case op == 14:
		limit := rapid.SampledFrom([]time.Duration{time.Second, time.Hour}).Draw(m.T, "limit")
		m.background.Go(func() { m.stop(limit) })
	case op == 20:
		m.toggleOutage()
	case op == 15:
		m.c.RequestStop(errEnough)
	default:
		name := child()
		_ = m.s.Attach(name, childService(name), m.options(name)...)
	}
}

// check holds the controller's own account to the model's, once all is at rest.
func (m *model) check() {
	synctest.Wait()
	status, children, ready := m.c.Status(), m.s.Status(), m.c.Probes().Report(probes.Readiness).Passes()
	results := m.c.Probes().Results()
	m.mu.Lock()
	defer m.mu.Unlock()
	allUp := status.State == lifecycle.Up
	for _, s := range status.Services {
		allUp = allUp && s.State == lifecycle.Up
	}
	checkPasses := !slices.ContainsFunc(results, func(r probes.Result) bool { return r.Name == "outside" && r.Status == probes.Down })
	m.require(ready == (allUp && checkPasses), "ready is %v with %+v", ready, status)
	for _, s := range slices.Concat(status.Services, children.Listed) {
		restartHangs := s.State == lifecycle.Starting && s.Generation > 1 && time.Since(s.Since) > lifecycle.DefaultStartLimit
		m.require(!restartHangs, "%s has been starting since %v", s.Name, s.Since)
	}
	for _, a := range m.services {
		m.require(!ready || a.up, "ready while %s is not up", a.name)
	}
	m.require(children.Total == len(children.Listed), "%d children, %d listed", children.Total, len(children.Listed))
	if status.State == lifecycle.Stopped {
		for _, s := range slices.Concat(status.Services, children.Listed) {
			a := m.children[s.Name]
			if i := slices.IndexFunc(m.services, func(a *modelService) bool { return a.name == s.Name }); i >= 0 {
				a = m.services[i]
			}
			m.require(a == nil || !a.live || s.State == lifecycle.Abandoned || s.State == lifecycle.Pending && a.child, "%s runs on as %v", s.Name, s.State)
		}
		for _, kept := range m.kept {
			m.require(lifecycle.Ended(kept), "kept work outlives the stop")
		}
		m.kept = nil
		m.checkOutcome()
	}
	if len(m.faults) > 0 {
		m.Fatal(m.faults)
	}
}

func (m *model) checkOutcome() {
	outcome := m.c.Wait()
	if outcome.Services == nil { // a start that was refused
		return
	}
	m.require(outcome.Duration < modelStopLimit, "the stop took %v", outcome.Duration)
	last := map[string]lifecycle.Event{}
	for _, e := range m.events {
		if e.Service == "" && e.Kind == lifecycle.EventStarted {
			clear(last)
		} else if e.Child == "" {
			last[e.Service] = e
		}
	}
	m.require(last[""].Kind == lifecycle.EventStopped && (last[""].Err == nil) == (outcome.Err() == nil), "the last event is %+v", last[""])
	for _, s := range outcome.Services {
		e, seen := last[s.Name]
		agree := map[lifecycle.State]bool{
			lifecycle.Pending:   !seen,
			lifecycle.Stopped:   e.Kind == lifecycle.EventRestarting || e.Kind == lifecycle.EventFailed || e.Kind == lifecycle.EventStopped && (s.StopErr == nil || e.Err != nil),
			lifecycle.Failed:    e.Kind == lifecycle.EventGaveUp && (outcome.Failure != nil || s.Failures == 1),
			lifecycle.Abandoned: e.Kind == lifecycle.EventAbandoned && outcome.Err() != nil,
		}
		m.require(agree[s.State], "the outcome has %+v, and the last event is %+v", s, e)
	}
}

// runScenario runs one random scenario, and returns how many steps it took.
func runScenario(t *rapid.T) int {
	opts := []lifecycle.ControllerOption{lifecycle.WithLogger(nil), lifecycle.WithStopLimit(modelStopLimit), lifecycle.WithDrainDelay(time.Second)}
	if rapid.Bool().Draw(t, "stay up") {
		opts = append(opts, lifecycle.WithStayUp())
	}
	m := &model{T: t, c: lifecycle.NewController(opts...), s: lifecycle.NewSupervisor(), children: map[string]*modelService{}, noRestart: map[string]bool{}}
	ctx, cancel := context.WithCancel(context.Background())
	events := m.c.Events(ctx)
	go func() {
		for e := range events {
			m.with(func() { m.observe(e) })
		}
	}()
	outside := probes.Check{Name: "outside", Interval: time.Minute, Run: func(context.Context) error {
		if m.away.Load() {
			return errBoom
		}
		return nil
	}}
	if err := errors.Join(m.c.AddCheck(outside), m.c.Register("supervisor", m.s, lifecycle.InPhase(lifecycle.Workers))); err != nil {
		t.Fatal(err)
	}
	defer func() {
		m.stop(time.Hour)
		time.Sleep(time.Hour) // for whatever hangs to return; the bubble fails on a leak
		m.background.Wait()
		cancel()
	}()
	const steps = 60
	for range steps {
		m.step()
		m.check()
	}
	m.stop(time.Hour)
	m.check()
	return steps
}
