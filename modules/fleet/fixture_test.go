package fleet_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/fleet"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/probes"
)

// shortLease is for tests that wait for a lease to end. longLease is for those in which none
// may end, however busy the machine is.
const (
	shortLease = 2 * time.Second
	longLease  = time.Minute
)

func replicaOptions(url string, lease time.Duration) fx.Option {
	return fx.Options(natsclient.Module, fleet.Module, kernel.Set("nats.url", url), kernel.Set("fleet.name", "shop"), kernel.Set("fleet.lease", lease))
}

func startReplica(t *testing.T, url string, lease time.Duration, opts ...fx.Option) *kerneltest.App {
	t.Helper()
	return kerneltest.Start(t, replicaOptions(url, lease), fx.Options(opts...), kerneltest.Patience(time.Minute))
}

// ledger records who runs each piece of work, and fails the test if two ever do at once or
// if a token does not grow.
type ledger struct {
	t *testing.T

	mu      sync.Mutex
	runners map[string]string // by work
	tokens  map[string]uint64
	starts  int
}

func newLedger(t *testing.T) *ledger {
	return &ledger{t: t, runners: map[string]string{}, tokens: map[string]uint64{}}
}

// work runs until it is told to stop, and then until linger returns.
func (l *ledger) work(name, replica string, linger func(context.Context)) lifecycle.Service {
	return lifecycle.Worker(func(ctx context.Context) error {
		defer l.begin(ctx, name, replica)()
		<-ctx.Done()
		if linger != nil {
			linger(ctx)
		}
		return nil
	})
}

func (l *ledger) begin(ctx context.Context, name, replica string) (end func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if other := l.runners[name]; other != "" {
		l.t.Errorf("%s starts %s while %s runs it", replica, name, other)
	}
	if token := fleet.Token(ctx); token == 0 || token < l.tokens[name] {
		l.t.Errorf("%s starts %s with the token %d, after %d", replica, name, token, l.tokens[name])
	}
	l.runners[name], l.tokens[name] = replica, fleet.Token(ctx)
	l.starts++
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.runners, name)
	}
}

// state returns how much work each replica runs, and how often any has started.
func (l *ledger) state() (running map[string]int, starts int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	running = map[string]int{}
	for _, replica := range l.runners {
		running[replica]++
	}
	return running, l.starts
}

func (l *ledger) await(name, replica string) (token uint64) {
	l.t.Helper()
	natstest.Eventually(l.t, fmt.Sprintf("%q runs %s", replica, name), func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		token = l.tokens[name]
		return l.runners[name] == replica
	})
	return token
}

// row returns one row of the status table as text.
func row(app *kerneltest.App, name string) string {
	for _, table := range app.Controller.Probes().Tables(probes.Filter{}) {
		for _, r := range table.Rows {
			if table.Name == "fleet" && r.Name == name {
				return fmt.Sprintf("%s; %s; %s; %s", r.State, r.Cells[1].Text, r.Cells[2].Text, r.Problem)
			}
		}
	}
	return ""
}

func awaitRow(app *kerneltest.App, name, text string) {
	app.WaitFor(fmt.Sprintf("the row %s says %q", name, text), func() bool { return strings.Contains(row(app, name), text) })
}

func isHeartbeat(f natstest.Frame) bool {
	return f.ToServer && strings.Contains(f.Subject, ".replica.") && strings.HasPrefix(f.Subject, "$KV.")
}

// awaitHeartbeats returns once n more have been sent through the filter, which goes on
// losing what drop matches. Seven take as long as a lease.
func awaitHeartbeats(t *testing.T, filter *natstest.Filter, n int, drop func(natstest.Frame) bool) {
	t.Helper()
	sent := make(chan struct{}, n)
	filter.Drop(func(f natstest.Frame) bool {
		if isHeartbeat(f) {
			select {
			case sent <- struct{}{}:
			default:
			}
		}
		return drop != nil && drop(f)
	})
	natstest.Eventually(t, "the heartbeats are sent", func() bool { return len(sent) == n })
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
