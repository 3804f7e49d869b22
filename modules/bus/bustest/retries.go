package bustest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/probes"
)

func retryCases() map[string]func(*testCase) {
	return map[string]func(*testCase){
		"AnOutageOfADependencySpendsNoAttempts": dependencyOutage,
		"AHandlerChoosesItsWait":                retryAfter,
		"AHandlersTimeLimitIsAFailure":          handlerTimeout,
		"AStuckHandlerDegradesWithItsStack":     stuckHandler,
		"ALetterThatIsGoneIsNotReplayed":        replayGone,
	}
}

// dependencyOutage has a check that is polled too rarely ever to notice by itself.
func dependencyOutage(t *testCase) {
	var down atomic.Bool
	query := func(context.Context) error {
		if down.Load() {
			return errors.New("connection refused")
		}
		return nil
	}
	p := t.start(kernel.Service("db", lifecycle.Hooks(nil, nil), lifecycle.Checks(probes.Check{Name: "ping", Run: query, Interval: time.Hour})))
	down.Store(true)
	var queries atomic.Int32
	t.subscribe(p, "s", "t.a", func(ctx context.Context, m bus.Message) error {
		switch string(m.Data) {
		case "panics":
			panic("a bug")
		case "permanent":
			return bus.Permanent(errors.New("bad"))
		}
		if queries.Add(1) > 5 {
			down.Store(false)
		}
		return query(ctx)
	}, bus.Retry(1, soon, soon))
	t.publish(p, "t.a", "healthy", "panics", "permanent")
	status := t.awaitStatus(p, "s", func(s bus.SubscriptionStatus) bool { return s.Handled+s.DeadLettered == 3 })
	if status.Handled != 1 {
		t.Errorf("got %+v, with the letters %+v", status, t.deadLetters(p, "s"))
	}
}

func retryAfter(t *testCase) {
	const wait = 300 * time.Millisecond
	p := t.start()
	calls := make(chan time.Time, 2)
	t.subscribe(p, "s", "t.a", func(context.Context, bus.Message) error {
		calls <- time.Now()
		return bus.RetryAfter(wait, nil)
	}, bus.Retry(2, time.Hour, time.Hour))
	t.publish(p, "t.a", "limited")
	first, second := receive(t, calls), receive(t, calls)
	if second.Sub(first) < wait {
		t.Errorf("it came again after %v", second.Sub(first))
	}
	t.awaitStatus(p, "s", func(s bus.SubscriptionStatus) bool { return s.DeadLettered == 1 })
}

func handlerTimeout(t *testCase) {
	p := t.start()
	t.subscribe(p, "s", "t.a", func(ctx context.Context, _ bus.Message) error {
		<-ctx.Done()
		return ctx.Err()
	}, bus.HandlerTimeout(soon), bus.Retry(2, soon, soon))
	t.publish(p, "t.a", "slow")
	status := t.awaitStatus(p, "s", func(s bus.SubscriptionStatus) bool { return s.DeadLettered == 1 && s.Failed == 2 })
	if !strings.Contains(status.LastError, "deadline exceeded") {
		t.Errorf("got %+v", status)
	}
}

func hangUntil(finish <-chan bool) { <-finish }

func stuckHandler(t *testCase) {
	p := t.start()
	health := func() probes.Report { return p.controller.Probes().Report(probes.Readiness) }
	for _, concurrency := range []int{1, 3} {
		name, finish := fmt.Sprint("s", concurrency), make(chan bool)
		t.subscribe(p, name, "t."+name, func(context.Context, bus.Message) error {
			hangUntil(finish)
			return nil
		}, bus.AckWait(time.Second), bus.Concurrency(concurrency))
		t.publish(p, "t."+name, "hangs")
		t.awaitStatus(p, name, func(bus.SubscriptionStatus) bool { return health().Status == probes.Degraded })
		reason := fmt.Sprint(health().Problems)
		close(finish)
		if !strings.Contains(reason, name+": a handler has been running") || !strings.Contains(reason, "hangUntil (retries.go:") {
			t.Errorf("health says %s", reason)
		}
		t.awaitStatus(p, name, func(bus.SubscriptionStatus) bool { return health().Status == probes.OK })
	}
}

func replayGone(t *testCase) {
	p := t.start()
	began, finish := make(chan bool, 4), make(chan bool)
	t.subscribe(p, "s", "t.a", func(_ context.Context, m bus.Message) error {
		if m.Attempt == 1 {
			return bus.Permanent(errors.New("bad"))
		}
		began <- true
		<-finish
		return nil
	}, bus.Concurrency(2))
	t.publish(p, "t.a", "replayed", "dropped")
	t.awaitStatus(p, "s", func(s bus.SubscriptionStatus) bool { return s.DeadLettered == 2 })
	letters := t.deadLetters(p, "s")

	foreign := letters[0]
	foreign.Subject = "t.b"
	if err := p.Replay(t.ctx, foreign); !errors.Is(err, bus.ErrInvalid) {
		t.Errorf("a letter with another subject got %v", err)
	}
	replayed := lifecycle.Go(func() error { return p.Replay(t.ctx, letters[0]) })
	receive(t, began)
	if err := p.Replay(t.ctx, letters[0]); !errors.Is(err, lifecycle.ErrDuplicate) {
		t.Errorf("a second replay at the same time got %v", err)
	}
	close(finish)
	t.must(receive(t, replayed))
	t.must(p.DropDeadLetter(t.ctx, letters[1]))
	for _, letter := range letters {
		if err := p.Replay(t.ctx, letter); !errors.Is(err, lifecycle.ErrNotFound) || len(began) > 0 {
			t.Errorf("%s: got %v after %d calls", letter.Data, err, len(began))
		}
	}
}
