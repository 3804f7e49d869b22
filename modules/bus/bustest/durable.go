package bustest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
)

const soon = 20 * time.Millisecond

func durableCases() map[string]func(*testCase) {
	return map[string]func(*testCase){
		"DetachingIsNotDeleting":               detachingIsNotDeleting,
		"IDsAreScopedToTheirSubject":           duplicates,
		"EachConcurrentPublisherGetsItsResult": concurrentResults,
		"AFullStreamRefusesAndDropsNothing":    fullStream,
		"AWorkQueueMakesRoom":                  workQueue,
		"ARedeclaredStreamLosesNothing":        redeclare,
		"RetriesEndInADeadLetter":              deadLetters,
		"TheLargestMessageCanBeADeadLetter":    largeDeadLetter,
		"OnlyItsOwnFailuresCountAgainstIt":     ownFailures,
		"LagCountsWhatAwaitsARetry":            retryLag,
		"InOrderHoldsBackForARetry":            inOrder,
		"AStopAcknowledgesAndHandsBack":        stopHandsBack,
		"ReplicasShareSlowWorkWithoutRepeats":  replicas,
	}
}

func detachingIsNotDeleting(t *testCase) {
	const name = "odd.name>\\é" // any name must do, whatever the broker allows
	p := t.start()
	t.publish(p, "t.a", "1")
	t.expect(t.collect(p, name, "t.a"), "1")
	t.must(p.Unsubscribe(t.ctx, name))
	t.publish(p, "t.a", "2")
	t.expect(t.collect(p, name, "t.a"), "2")
	t.must(errors.Join(p.Unsubscribe(t.ctx, name), p.Forget(t.ctx, name)))
	t.expect(t.collect(p, name, "t.a"), "1", "2")
}

func duplicates(t *testCase) {
	p := t.start()
	got := t.collect(p, "all", "t.>")
	for _, c := range []struct {
		subject string
		want    bus.Receipt
	}{
		{"t.a", bus.Receipt{Stream: "T", Sequence: 1}},
		{"t.b", bus.Receipt{Stream: "T", Sequence: 2}},
		{"t.a", bus.Receipt{Stream: "T", Sequence: 1, Duplicate: true}},
	} {
		if r, err := p.PublishMessage(t.ctx, bus.Message{Subject: c.subject, ID: "same", Data: []byte(c.subject)}); err != nil || r != c.want {
			t.Errorf("%s: got %+v, %v; want %+v", c.subject, r, err, c.want)
		}
	}
	t.publish(p, "t.a", "last")
	t.expect(got, "t.a", "t.b", "last")
}

// together makes n calls at once.
func together(n int, call func(i int)) {
	var wg sync.WaitGroup
	start := make(chan struct{})
	for i := range n {
		wg.Go(func() {
			<-start
			call(i)
		})
	}
	close(start)
	wg.Wait()
}

func concurrentResults(t *testCase) {
	const callers, rounds = 200, 3
	p := t.start()
	stored, seen := t.collect(p, "stored", "t.a"), t.collect(p, "seen", "t.a", bus.AtMostOnce())
	var mu sync.Mutex
	places, fresh := map[string]uint64{}, 0
	for round := range rounds {
		together(callers, func(i int) {
			id := fmt.Sprint(round, "/", i)
			switch {
			case round == 1 && i%2 == 1: // the same as another caller's
				id = fmt.Sprint(round, "/", i-1)
			case round == 2 && i%2 == 1: // one that is stored already
				id = fmt.Sprint("0/", i)
			}
			r, err := p.PublishMessage(t.ctx, bus.Message{Subject: "t.a", ID: id, Data: []byte(fmt.Sprint(round, i))})
			mu.Lock()
			defer mu.Unlock()
			if before, known := places[id]; err != nil || known && before != r.Sequence {
				t.Errorf("%s: got %+v, %v; it was at %d", id, r, err, before)
			}
			places[id] = r.Sequence
			if !r.Duplicate {
				fresh++
			}
		})
	}
	if fresh != len(places) {
		t.Errorf("%d callers were told that they stored a message, and there are %d", fresh, len(places))
	}
	for range places {
		if m := receive(t, stored); places[m.ID] != m.Sequence {
			t.Errorf("%s is at %d, and its receipt said %d", m.ID, m.Sequence, places[m.ID])
		}
	}
	t.publish(p, "t.a", "end")
	t.expect(stored, "end")
	for once := map[string]bool{}; !once["end"]; {
		data := string(receive(t, seen).Data)
		if once[data] {
			t.Fatalf("an at-most-once subscription got %q twice", data)
		}
		once[data] = true
	}
}

func limited(most int64, workQueue bool, subjects ...string) bus.StreamConfig {
	return bus.StreamConfig{Name: "L", Subjects: subjects, MaxMessages: most, WorkQueue: workQueue}
}

func fullStream(t *testCase) {
	p := t.start(bus.Stream(limited(100, false, "l.a")))
	var accepted sync.Map
	var count atomic.Int32
	together(150, func(i int) {
		if err := p.Publish(t.ctx, "l.a", []byte(fmt.Sprint(i))); err == nil {
			accepted.Store(fmt.Sprint(i), true)
			count.Add(1)
		} else if !errors.Is(err, bus.ErrFull) {
			t.Errorf("got %v, want ErrFull", err)
		}
	})
	if count.Load() != 100 {
		t.Fatalf("%d were accepted, want 100", count.Load())
	}
	got := t.collect(p, "late", "l.a")
	for range 100 {
		data := string(receive(t, got).Data)
		if _, was := accepted.LoadAndDelete(data); !was {
			t.Errorf("%s was delivered, though refused or delivered before", data)
		}
	}
}

func workQueue(t *testCase) {
	p := t.start(bus.Stream(limited(2, true, "l.a")))
	t.publish(p, "l.a", "1", "2")
	t.expect(t.collect(p, "worker", "l.a"), "1", "2")
	t.must(p.Unsubscribe(t.ctx, "worker"))
	err := bus.ErrFull
	for errors.Is(err, bus.ErrFull) { // the removal may follow the acknowledgement
		err = p.Publish(t.ctx, "l.a", nil)
	}
	t.must(err)
}

func redeclare(t *testCase) {
	p := t.start(bus.Stream(limited(5, false, "l.a", "l.b.x")))
	t.publish(p, "l.a", numbers(3)...)
	next := t.start(bus.Stream(limited(1, false, "l.b.*")))
	t.publish(next, "l.b.y", "new subject")
	t.publish(p, "l.a", "3")
	t.expect(t.collect(p, "s", "l.a"), numbers(4)...)
	t.publish(t.start(bus.Stream(limited(6, false, "l.a"))), "l.a", "in the new room")
	if err := t.build(bus.Stream(limited(6, true, "l.a"))).app.Start(t.ctx); err == nil {
		t.Error("a stream became a work queue")
	}
}

func (t *testCase) deadLetters(p *program, name string) (all []bus.DeadLetter) {
	t.Helper()
	for letter, err := range p.DeadLetters(t.ctx, name) {
		t.must(err)
		all = append(all, letter)
	}
	return all
}

func deadLetters(t *testCase) {
	p := t.start()
	other := t.collect(p, "other", "t.a")
	var cured atomic.Bool
	tries := make(chan time.Time, 8)
	t.subscribe(p, "picky", "t.a", func(_ context.Context, m bus.Message) error {
		switch data := string(m.Data); {
		case cured.Load():
		case data == "poison":
			tries <- time.Now()
			panic("poisoned")
		case data == "permanent":
			return bus.Permanent(errors.New("permanent"))
		case data == "outage" && m.Attempt <= 3:
			return lifecycle.ErrUnavailable
		}
		return nil
	}, bus.Retry(3, soon, time.Minute))
	t.publish(p, "t.a", "permanent")
	t.must(p.Publish(t.ctx, "t.a", []byte("poison"), bus.WithID("p1"), bus.WithHeader("Tenant", "acme")))
	t.publish(p, "t.a", "good", "outage")
	t.awaitStatus(p, "picky", func(s bus.SubscriptionStatus) bool { return s.DeadLettered == 2 && s.Handled == 2 && s.Failed == 7 })
	if first, second, third := <-tries, <-tries, <-tries; second.Sub(first) < soon/2 || third.Sub(second) < soon {
		t.Errorf("the retries came after %v and %v", second.Sub(first), third.Sub(second))
	}

	letters := t.deadLetters(p, "picky")
	if len(letters) != 2 || len(t.deadLetters(p, "")) != 2 || len(t.deadLetters(p, "other")) != 0 {
		t.Fatalf("got %+v", letters)
	}
	if l := letters[1]; string(l.Data) != "poison" || l.Subject != "t.a" || l.ID != "p1" || len(l.Header) != 1 || l.Header.Get("Tenant") != "acme" ||
		l.Attempt != 3 || l.Sequence != 2 || l.Subscription != "picky" || !strings.Contains(l.Cause, "poisoned") || letters[0].Attempt != 1 {
		t.Errorf("got %+v", letters)
	}
	if err := p.Replay(t.ctx, letters[0]); !bus.IsPermanent(err) || len(t.deadLetters(p, "picky")) != 2 {
		t.Errorf("a replay that fails got %v, or lost its letter", err)
	}
	cured.Store(true)
	t.must(errors.Join(p.Replay(t.ctx, letters[1]), p.DropDeadLetter(t.ctx, letters[0])))
	t.awaitHandled(p, "picky", 3)
	if left := t.deadLetters(p, "picky"); len(left) > 0 {
		t.Errorf("left: %+v", left)
	}
	t.publish(p, "t.a", "end")
	t.expect(other, "permanent", "poison", "good", "outage", "end")
}

// ownFailures has a message wait through stops and an outage, and fail in two programs.
func ownFailures(t *testCase) {
	p := t.start()
	t.publish(p, "t.a", "blocker", "patient")
	sameKey := bus.OrderBy(func(bus.Message) string { return "" })
	for range 3 {
		p = t.start()
		began, finish := make(chan bus.Message, 1), make(chan bool)
		t.subscribe(p, "s", "t.a", func(_ context.Context, m bus.Message) error {
			began <- m
			<-finish
			return lifecycle.ErrUnavailable
		}, bus.Concurrency(2), sameKey, bus.Retry(3, soon, soon))
		receive(t, began)
		stopped := t.stopping(p, "s")
		close(finish)
		t.must(receive(t, stopped))
	}
	var failures atomic.Int32
	for _, upTo := range []int32{2, 6} {
		p = t.start()
		t.subscribe(p, "s", "t.a", func(context.Context, bus.Message) error {
			if failures.Load() == upTo {
				return lifecycle.ErrUnavailable
			}
			failures.Add(1)
			return errors.New("no")
		}, bus.Retry(3, soon, soon))
		t.awaitStatus(p, "s", func(s bus.SubscriptionStatus) bool { return s.DeadLettered == 2 || upTo == 2 && s.Failed > 2 })
		t.must(p.Unsubscribe(t.ctx, "s"))
		if failures.Load() != upTo {
			t.Fatalf("two messages became dead letters after %d failures, want 6", failures.Load())
		}
	}
}

func retryLag(t *testCase) {
	p := t.start()
	failing := func(context.Context, bus.Message) error { return (*bus.ReplyError)(nil) } // whose Error panics
	t.publish(p, "t.a", numbers(3)...)
	t.subscribe(p, "s", "t.a", failing, bus.Retry(3, time.Hour, time.Hour), bus.Concurrency(2))
	status := t.awaitStatus(p, "s", func(s bus.SubscriptionStatus) bool { return s.Failed == 3 && s.Lag == 3 })
	if status.LastErrorAt.IsZero() {
		t.Errorf("the last error has no time: %+v", status)
	}
	t.must(p.Unsubscribe(t.ctx, "s"))
	t.subscribe(p, "s", "t.a", failing)
	t.awaitStatus(p, "s", func(s bus.SubscriptionStatus) bool { return s.Failed == 0 && s.Lag == 3 })
}

func largeDeadLetter(t *testCase) {
	p := t.start()
	t.subscribe(p, "picky", "t.a", func(_ context.Context, m bus.Message) error {
		clear(m.Data) // the letter must hold what was published
		return bus.Permanent(errors.New("no"))
	})
	data := bytes.Repeat([]byte("x"), 1<<20)
	t.must(p.Publish(t.ctx, "t.a", data))
	t.awaitStatus(p, "picky", func(s bus.SubscriptionStatus) bool { return s.DeadLettered == 1 })
	letters := t.deadLetters(p, "")
	if len(letters) != 1 || !bytes.Equal(letters[0].Data, data) {
		t.Fatalf("got %d letters, or other data", len(letters))
	}
	t.must(p.DropDeadLetter(t.ctx, letters[0]))
}

func inOrder(t *testCase) {
	p := t.start()
	t.publish(p, "t.a", numbers(5)...)
	got := make(chan bus.Message, 8)
	t.subscribe(p, "strict", "t.a", func(ctx context.Context, m bus.Message) error {
		if string(m.Data) == "1" && m.Attempt < 3 {
			return errors.New("not yet")
		}
		return into(got)(ctx, m)
	}, bus.InOrder(), bus.Retry(5, soon, soon))
	t.expect(got, numbers(5)...)
}

func stopHandsBack(t *testCase) {
	const quick, rest = 50, 20
	p := t.start()
	t.publish(p, "t.a", numbers(quick+rest)...)
	began, finish := make(chan bool, 1), make(chan bool)
	forEver := bus.AckWait(time.Hour) // so only a message that is handed back comes again
	t.subscribe(p, "worker", "t.a", func(_ context.Context, m bus.Message) error {
		if m.Sequence == quick { // by now it fetches ahead
			began <- true
			<-finish
		}
		return nil
	}, forEver)
	receive(t, began)
	stopped := t.stopping(p, "worker")

	next := t.start()
	got := t.collect(next, "worker", "t.a", forEver)
	for range rest {
		if m := receive(t, got); m.Sequence <= quick {
			t.Errorf("%d came again", m.Sequence)
		}
	}
	close(finish)
	t.must(receive(t, stopped))

	t.must(next.Unsubscribe(t.ctx, "worker"))
	t.publish(next, "t.a", "end")
	t.expect(t.collect(next, "worker", "t.a", bus.InOrder()), "end") // which waits for any that is not acknowledged
}

func replicas(t *testCase) {
	programs := []*program{t.start(), t.start()}
	got := make(chan bus.Message, 64)
	for _, p := range programs {
		t.subscribe(p, "shared", "t.a", func(ctx context.Context, m bus.Message) error {
			took, err := time.ParseDuration(string(m.Data))
			time.Sleep(took)
			return errors.Join(err, into(got)(ctx, m))
		}, bus.AckWait(time.Second))
	}
	t.publish(programs[0], "t.a", "3s")
	for range 10 {
		t.publish(programs[0], "t.a", "0.8s")
	}
	for range 11 {
		if m := receive(t, got); m.Attempt != 1 {
			t.Errorf("message %d was delivered %d times", m.Sequence, m.Attempt)
		}
	}
	for _, p := range programs {
		p.app.RequireStop()
		if status, _ := p.StatusOf("shared"); status.Handled < 2 || len(got) > 0 {
			t.Errorf("one replica handled %d, and %d were repeated", status.Handled, len(got))
		}
	}
}
