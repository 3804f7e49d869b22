// Package bustest is the conformance suite for backends of package bus. It holds each
// to the same behaviour, through the API that programs use.
package bustest

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
)

// Target is a backend under test.
type Target struct {
	// Start sets up an empty broker for one test, and returns the options that give a
	// program a *bus.Bus on it. Tests run in parallel.
	Start func(t *testing.T) fx.Option
	// Durable has the suite declare a stream, and test delivery at least once. Several
	// programs are then given the same options, and must reach the same broker.
	// Otherwise it tests delivery at most once.
	Durable bool
}

// Run runs the suite as subtests of t.
func Run(t *testing.T, target Target) {
	cases := sharedCases()
	if target.Durable {
		maps.Copy(cases, durableCases())
		maps.Copy(cases, retryCases())
	} else {
		maps.Copy(cases, atMostOnceCases())
	}
	for _, name := range slices.Sorted(maps.Keys(cases)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, cancel := context.WithTimeout(context.Background(), patience)
			t.Cleanup(cancel)
			cases[name](&testCase{T: t, ctx: ctx, durable: target.Durable, options: target.Start(t)})
		})
	}
}

// patience bounds a test that is failing. No passing test waits for it.
const patience = 2 * time.Minute

// testCase is one test's broker. Under a durable target, the subjects "t.>" are stored.
type testCase struct {
	*testing.T
	ctx     context.Context
	durable bool
	options fx.Option
}

type program struct {
	*bus.Bus
	app        *fxtest.App
	controller *lifecycle.Controller
}

func (t *testCase) build(opts ...fx.Option) *program {
	t.Helper()
	p := &program{}
	if t.durable {
		opts = append(opts, bus.Stream(bus.StreamConfig{Name: "T", Subjects: []string{"t.>"}}))
	}
	p.app = fxtest.New(t, kernel.Module, fx.NopLogger, fx.Supply(zap.NewNop()), fx.StartTimeout(patience), fx.StopTimeout(patience),
		fx.Options(opts...), t.options, fx.Populate(&p.Bus, &p.controller))
	return p
}

func (t *testCase) start(opts ...fx.Option) *program {
	t.Helper()
	p := t.build(opts...)
	p.app.RequireStart()
	t.Cleanup(p.app.RequireStop)
	return p
}

func (t *testCase) must(err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (t *testCase) subscribe(p *program, name, subject string, h bus.HandlerFunc, opts ...bus.Option) {
	t.Helper()
	t.must(p.Subscribe(t.ctx, name, subject, h, opts...))
}

// collect subscribes a handler that passes its messages on.
func (t *testCase) collect(p *program, name, subject string, opts ...bus.Option) chan bus.Message {
	t.Helper()
	got := make(chan bus.Message, 4096)
	t.subscribe(p, name, subject, into(got), opts...)
	return got
}

func into(got chan bus.Message) bus.HandlerFunc {
	return func(_ context.Context, m bus.Message) error {
		got <- m
		return nil
	}
}

func (t *testCase) publish(p *program, subject string, data ...string) {
	t.Helper()
	for _, d := range data {
		t.must(p.Publish(t.ctx, subject, []byte(d)))
	}
}

func receive[T any](t *testCase, from <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-from:
	case <-t.ctx.Done():
		t.Fatal("nothing arrived")
	}
	return v
}

// expect fails unless the next messages have this data.
func (t *testCase) expect(from <-chan bus.Message, data ...string) {
	t.Helper()
	for _, want := range data {
		if m := receive(t, from); string(m.Data) != want {
			t.Fatalf("got %q on %s, want %q", m.Data, m.Subject, want)
		}
	}
}

// awaitStatus returns the subscription's status once it satisfies done.
func (t *testCase) awaitStatus(p *program, name string, done func(bus.SubscriptionStatus) bool) bus.SubscriptionStatus {
	t.Helper()
	for {
		status, _ := p.StatusOf(name)
		if done(status) {
			return status
		}
		select {
		case <-time.After(2 * time.Millisecond):
		case <-t.ctx.Done():
			t.Fatalf("the status stayed at %+v", status)
		}
	}
}

func numbers(n int) []string {
	all := make([]string, n)
	for i := range all {
		all[i] = fmt.Sprint(i)
	}
	return all
}
