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
	c := restartCheck{app: a, settings: a.settings.with(opts), service: service, first: first.Generation}
	if err := c.run(); err != nil {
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

// leastUptime is how long a generation is left up, so that one that calls ready and then finds
// its server closed is not stopped before it can say so.
const leastUptime = 20 * time.Millisecond

// restartCheck is one restartability check.
type restartCheck struct {
	settings
	app     *App
	service string
	first   int // the generation that was up when it began
	next    int // the first event that it has not read
}

func (c *restartCheck) run() error {
	var counts []map[string]int
	isServer := false
	for n := c.first; ; n++ {
		if err := c.use(n); err != nil {
			return err
		}
		if n == c.first {
			isServer = c.accepts()
		} else if isServer && !c.app.within(min(c.patience, leakGrace), c.accepts) {
			return fmt.Errorf("generation %d is up and accepts no connections, though generation %d did%s", n, c.first, c.reuseHint(n))
		}
		counts = append(counts, countByEntry(c.goroutines()))
		if len(counts) == c.generations {
			return c.checkGrowth(counts)
		}
		if err := c.replace(n); err != nil {
			return err
		}
	}
}

// use exercises generation n, and sees that it stays up.
func (c *restartCheck) use(n int) error {
	var err error
	if c.exercise != nil {
		ctx, cancel := context.WithTimeout(context.Background(), c.patience)
		defer cancel()
		err = c.exercise(ctx)
	}
	if e, failed := c.await(leastUptime, n, lifecycle.EventFailed); failed {
		return c.failure(e)
	}
	if err != nil {
		return fmt.Errorf("generation %d is up and does not work%s: %w", n, c.reuseHint(n), err)
	}
	return nil
}

// replace restarts generation n, and waits for the next to be up.
func (c *restartCheck) replace(n int) error {
	ctx, cancel := context.WithTimeout(context.Background(), c.patience)
	defer cancel()
	restarted := lifecycle.Go(func() error { return c.app.Controller.Restart(ctx, c.service) })

	// Services that are part of this one stop first, and their time is not its own.
	var err error
	begun := c.app.within(c.patience, func() bool {
		select {
		case err = <-restarted:
			restarted = nil
		default:
		}
		s, _ := find(c.app.Controller.Status().Services, c.service)
		return restarted == nil || s.Generation > n || s.State == lifecycle.Stopping
	})
	if !begun || errors.Is(err, errors.ErrUnsupported) || errors.Is(err, lifecycle.ErrNotFound) || errors.Is(err, lifecycle.ErrStopped) {
		return fmt.Errorf("it could not be restarted: %w", cmp.Or(err, context.DeadlineExceeded))
	}

	// A finished task has nothing to stop, so its next event is the next start.
	switch e, ended := c.await(c.stopWithin, n, lifecycle.EventStopped, lifecycle.EventStarted); {
	case !ended:
		return fmt.Errorf("slow stop: generation %d is still running %v after its context ended\n%s", n, c.stopWithin, describe(c.goroutines()))
	case e.Err != nil:
		return c.failure(e)
	}
	switch e, up := c.await(c.patience, n+1, lifecycle.EventReady); {
	case !up:
		return fmt.Errorf("generation %d did not call ready within %v%s\n%s", n+1, c.patience, c.reuseHint(n+1), describe(c.goroutines()))
	case e.Err != nil:
		return c.failure(e)
	}
	if restarted != nil {
		err = <-restarted
	}
	return err
}

// await returns the next event of one of the kinds about generation n or a later one,
// or else the first that says that something went wrong.
func (c *restartCheck) await(limit time.Duration, n int, kinds ...lifecycle.EventKind) (e lifecycle.Event, found bool) {
	c.app.within(limit, func() bool {
		e, found = c.app.events.scan(&c.next, func(e lifecycle.Event) bool {
			if subject(e) != c.service || e.Generation < c.first || e.Kind == lifecycle.EventStarted && e.Generation <= n {
				return false
			}
			return e.Err != nil || e.Generation >= n && slices.Contains(kinds, e.Kind)
		})
		return found
	})
	return e, found
}

func (c *restartCheck) failure(e lifecycle.Event) error {
	what := "failed"
	if e.Kind != lifecycle.EventFailed {
		what = "failed to stop"
	}
	return fmt.Errorf("generation %d %s%s: %w\n%s", e.Generation, what, c.reuseHint(e.Generation), e.Err, stackOf(e.Err))
}

func (c *restartCheck) reuseHint(n int) string {
	if n == c.first {
		return ""
	}
	return " (does Run reuse something that the generation before used up?)"
}

// goroutines returns those of the service and its children.
func (c *restartCheck) goroutines() []goroutineGroup {
	return slices.DeleteFunc(c.app.goroutines(c.ignored), func(g goroutineGroup) bool {
		return g.owner != c.service && !strings.HasPrefix(g.owner, c.service+"/")
	})
}

// accepts reports whether the service is waiting in a listener's Accept.
func (c *restartCheck) accepts() bool {
	return slices.ContainsFunc(c.goroutines(), func(g goroutineGroup) bool { return strings.Contains(g.stack, ".Accept\n") })
}

// countByEntry counts goroutines by the function that they began in.
func countByEntry(groups []goroutineGroup) map[string]int {
	counts := map[string]int{}
	for _, g := range groups {
		counts[g.entry] += g.count
	}
	return counts
}

// checkGrowth reports the goroutines of which each generation had more than the one
// before. Labels do not tell generations apart, so any other leak shows only at cleanup.
func (c *restartCheck) checkGrowth(counts []map[string]int) error {
	var leaked []goroutineGroup
	clean := c.app.within(leakGrace, func() bool {
		groups := c.goroutines()
		counts[len(counts)-1] = countByEntry(groups)
		leaked = slices.DeleteFunc(groups, func(g goroutineGroup) bool {
			for i := range counts[1:] {
				if counts[i+1][g.entry] <= counts[i][g.entry] {
					return true
				}
			}
			return false
		})
		return len(leaked) == 0
	})
	if clean {
		return nil
	}
	return fmt.Errorf("each generation leaks goroutines; after %d there are\n%s", len(counts), describe(leaked))
}
