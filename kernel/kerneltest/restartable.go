package kerneltest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
)

// Restartable runs svc alone, under the name "service", checks it as [App.Restartable]
// does, and stops it.
func Restartable(t testing.TB, svc lifecycle.Service, opts ...Option) {
	t.Helper()
	const name = "service"
	limit := defaultSettings().with(opts).patience
	all := []fx.Option{kernel.Service(name, func() lifecycle.Service { return svc }), kernel.Set("start.timeout", limit)}
	for _, opt := range opts {
		all = append(all, opt)
	}
	a := Start(t, all...)
	a.Restartable(name)
	if err := a.Stop().Err(); err != nil {
		t.Errorf("%s is not restartable: its last generation ended badly: %v\n%s", name, err, stackOf(err))
	}
}

// Restartable runs a service through several generations, and leaves the last one up.
// It fails the test if one
//
//   - fails, panics or returns unasked, as it does when it reuses what the one before used up;
//   - accepts no connections, though the first did, as with "go Serve" on a used server;
//   - does not call ready within [Patience];
//   - fails to stop, or takes longer than [StopWithin];
//   - leaves goroutines behind; or
//   - does not pass the [Exercise], if there is one.
func (a *App) Restartable(service string, opts ...Option) {
	a.t.Helper()
	first := a.Service(service)
	if first.State != lifecycle.Done {
		first = a.WaitState(service, lifecycle.Up)
	}
	d := drill{app: a, settings: a.settings.with(opts), service: service, first: first.Generation}
	if err := d.run(); err != nil {
		a.t.Fatalf("%s is not restartable: %v", service, err)
	}
}

func (s settings) with(opts []Option) settings {
	s.ignored = slices.Clone(s.ignored)
	for _, opt := range opts {
		opt.apply(&s)
	}
	return s
}

// dwell is how long a generation is left up, so that one that calls ready and then finds
// its server closed is not stopped before it can say so.
const dwell = 20 * time.Millisecond

// drill is one restartability check.
type drill struct {
	settings
	app     *App
	service string
	first   int // the generation that was up when it began
	next    int // the first event that it has not read
}

func (d *drill) run() error {
	var censuses []map[string]int
	isServer := false
	for n := d.first; ; n++ {
		if err := d.use(n); err != nil {
			return err
		}
		if n == d.first {
			isServer = d.accepts()
		} else if isServer && !d.app.within(min(d.patience, leakGrace), d.accepts) {
			return fmt.Errorf("generation %d is up and accepts no connections, though generation %d did%s", n, d.first, d.reuseHint(n))
		}
		if censuses = append(censuses, census(d.goroutines())); len(censuses) == d.generations {
			return d.checkGrowth(censuses)
		}
		if err := d.replace(n); err != nil {
			return err
		}
	}
}

// use exercises generation n, and sees that it stays up.
func (d *drill) use(n int) error {
	var err error
	if d.exercise != nil {
		ctx, cancel := context.WithTimeout(context.Background(), d.patience)
		defer cancel()
		err = d.exercise(ctx)
	}
	if e, failed := d.await(dwell, n, lifecycle.EventFailed); failed {
		return d.blame(e)
	}
	if err != nil {
		return fmt.Errorf("generation %d is up and does not work%s: %w", n, d.reuseHint(n), err)
	}
	return nil
}

// replace restarts generation n, and waits for the next to be up.
func (d *drill) replace(n int) error {
	ctx, cancel := context.WithTimeout(context.Background(), d.patience)
	defer cancel()
	restarted := lifecycle.Go(func() error { return d.app.Controller.Restart(ctx, d.service) })

	// Services that are part of this one stop first, and their time is not its own.
	var err error
	if !d.app.within(d.patience, func() bool {
		select {
		case err = <-restarted:
			restarted = nil
		default:
		}
		s, _ := find(d.app.Controller.Status().Services, d.service)
		return restarted == nil || s.Generation > n || s.State == lifecycle.Stopping
	}) || errors.Is(err, errors.ErrUnsupported) || errors.Is(err, lifecycle.ErrNotFound) || errors.Is(err, lifecycle.ErrStopped) {
		return fmt.Errorf("it could not be restarted: %w", cmp.Or(err, context.DeadlineExceeded))
	}

	// A finished task has nothing to stop, so its next event is the next start.
	switch e, ended := d.await(d.stopWithin, n, lifecycle.EventStopped, lifecycle.EventStarted); {
	case !ended:
		return fmt.Errorf("slow stop: generation %d is still running %v after its context ended\n%s", n, d.stopWithin, describe(d.goroutines()))
	case e.Err != nil:
		return d.blame(e)
	}
	switch e, up := d.await(d.patience, n+1, lifecycle.EventReady); {
	case !up:
		return fmt.Errorf("generation %d did not call ready within %v%s\n%s", n+1, d.patience, d.reuseHint(n+1), describe(d.goroutines()))
	case e.Err != nil:
		return d.blame(e)
	}
	if restarted != nil {
		err = <-restarted
	}
	return err
}

// await returns the next event of one of the kinds about generation n or a later one,
// or else the first that says that something went wrong.
func (d *drill) await(limit time.Duration, n int, kinds ...lifecycle.EventKind) (e lifecycle.Event, found bool) {
	d.app.within(limit, func() bool {
		e, found = d.app.events.scan(&d.next, func(e lifecycle.Event) bool {
			if subject(e) != d.service || e.Generation < d.first || e.Kind == lifecycle.EventStarted && e.Generation <= n {
				return false
			}
			return e.Err != nil || e.Generation >= n && slices.Contains(kinds, e.Kind)
		})
		return found
	})
	return e, found
}

func (d *drill) blame(e lifecycle.Event) error {
	what := "failed"
	if e.Kind != lifecycle.EventFailed {
		what = "failed to stop"
	}
	return fmt.Errorf("generation %d %s%s: %w\n%s", e.Generation, what, d.reuseHint(e.Generation), e.Err, stackOf(e.Err))
}

func (d *drill) reuseHint(n int) string {
	if n == d.first {
		return ""
	}
	return " (does Run reuse something that the generation before used up?)"
}

// goroutines returns those of the service and its children.
func (d *drill) goroutines() []pile {
	return slices.DeleteFunc(d.app.goroutines(d.ignored), func(p pile) bool {
		return p.owner != d.service && !strings.HasPrefix(p.owner, d.service+"/")
	})
}

// accepts reports whether the service is waiting in a listener's Accept.
func (d *drill) accepts() bool {
	return slices.ContainsFunc(d.goroutines(), func(p pile) bool { return strings.Contains(p.stack, ".Accept\n") })
}

// census counts goroutines by the function that they began in.
func census(piles []pile) map[string]int {
	counts := map[string]int{}
	for _, p := range piles {
		counts[p.entry] += p.count
	}
	return counts
}

// checkGrowth reports the goroutines of which each generation had more than the one
// before. Labels do not tell generations apart, so any other leak shows only at cleanup.
func (d *drill) checkGrowth(censuses []map[string]int) error {
	var leaked []pile
	if d.app.within(leakGrace, func() bool {
		piles := d.goroutines()
		censuses[len(censuses)-1] = census(piles)
		leaked = slices.DeleteFunc(piles, func(p pile) bool {
			for i := range censuses[1:] {
				if censuses[i+1][p.entry] <= censuses[i][p.entry] {
					return true
				}
			}
			return false
		})
		return len(leaked) == 0
	}) {
		return nil
	}
	return fmt.Errorf("each generation leaks goroutines; after %d there are\n%s", len(censuses), describe(leaked))
}
