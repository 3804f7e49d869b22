package natsbus_test

import (
	"errors"
	"fmt"
	"iter"
	"strings"
	"sync"
	"testing"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
)

func TestOfThePublishesThatAskToBeFirstExactlyOneIs(t *testing.T) {
	t.Parallel()
	for name, broker := range map[string]func(*testing.T) *program{
		"embedded": func(t *testing.T) *program { return start(t, embedded(t), orders) },
		"cluster": func(t *testing.T) *program {
			return start(t, on(natstest.StartCluster(t, 3).URL()), orders, kernel.Set("nats.replicas", 3))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := broker(t)
			const subjects, rivals = 60, 3
			var callers sync.WaitGroup
			for i := range subjects * rivals {
				callers.Go(func() {
					subject, data := fmt.Sprint("orders.", i%subjects), fmt.Sprint(i)
					err := p.Publish(t.Context(), subject, []byte(data), bus.IfFirst(), bus.WithID(data))
					first, found, readErr := p.First(t.Context(), subject)
					if readErr != nil || !found || (err == nil) != (string(first.Data) == data) || err != nil && !errors.Is(err, bus.ErrExists) {
						t.Errorf("%s got %v, and the first is %q, %v", data, err, first.Data, readErr)
					}
				})
			}
			callers.Wait()
			if n := p.ownStream("ORDERS").CachedInfo().State.Msgs; n != subjects {
				t.Errorf("%d are stored", n)
			}
		})
	}
}

func TestPublishesThatAskToBeFirstShareBatches(t *testing.T) {
	t.Parallel()
	p := start(t, embedded(t), orders)
	var callers sync.WaitGroup
	for i := range 300 {
		callers.Go(func() {
			if err := p.Publish(t.Context(), fmt.Sprint("orders.", i), nil, bus.IfFirst(), bus.WithID("1")); err != nil {
				t.Error(err)
			}
		})
	}
	callers.Wait()
	if countBatched(t, p.ownStream("ORDERS"), 1) == 0 {
		t.Error("none was batched")
	}
	if err := p.Publish(t.Context(), "in.no.stream", nil, bus.IfFirst()); !errors.Is(err, bus.ErrInvalid) {
		t.Errorf("outside a stream: %v", err)
	}
}

func TestASubjectIsReadBack(t *testing.T) {
	t.Parallel()
	p, ctx := start(t, embedded(t), orders), t.Context()
	for i, subject := range []string{"orders.a", "orders.b", "orders.a", "orders.b"} {
		must(t, p.Publish(ctx, subject, fmt.Append(nil, i), bus.WithID(fmt.Sprint("id", i)), bus.WithHeader("K", "v")))
	}
	describe := func(m bus.Message, found bool, err error) string {
		must(t, err)
		return fmt.Sprintf("%v %s %s %s %d %v", found, m.Subject, m.Data, m.ID, m.Sequence, m.Header)
	}
	for got, want := range map[string]string{
		describe(p.First(ctx, "orders.b")): "true orders.b 1 id1 2 map[K:[v]]",
		describe(p.Last(ctx, "orders.a")):  "true orders.a 2 id2 3 map[K:[v]]",
		describe(p.Last(ctx, "orders.*")):  "true orders.b 3 id3 4 map[K:[v]]",
		describe(p.First(ctx, "orders.c")): "false    0 map[]",
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	for _, subject := range []string{"other", ">", "orders..a"} {
		if _, _, err := p.First(ctx, subject); !errors.Is(err, bus.ErrInvalid) {
			t.Errorf("%s: %v", subject, err)
		}
	}
}

func TestAFollowerGetsEveryLaterMessageUntilTheBrokerIsLost(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t, natstest.Config(t, "max_payload: 2MB, jetstream {limits {max_request_batch: 7}}"))
	p, ctx := start(t, on(broker.URL()), orders), t.Context()
	must(t, p.Publish(ctx, "orders.a", []byte("earlier")))
	messages, err := p.Follow(ctx, "orders.a")
	must(t, err)
	next, stop := iter.Pull2(messages)
	defer stop()
	expect := func(data ...string) {
		t.Helper()
		for _, d := range data {
			must(t, p.Publish(ctx, "orders.other", nil))
			must(t, p.Publish(ctx, "orders.a", []byte(d)))
		}
		for _, want := range data {
			m, err, _ := next()
			must(t, err)
			if string(m.Data) != want {
				t.Fatalf("got %.20q, want %.20q", m.Data, want)
			}
		}
	}
	expect(strings.Split("abcdefghijklmnopqrst", "")...)
	expect("", strings.Repeat("x", 1500<<10), "after a large one")

	// The server deletes the consumer of a loop that has been slow.
	stream := p.ownStream("ORDERS")
	for name := range stream.ConsumerNames(ctx).Name() {
		must(t, stream.DeleteConsumer(ctx, name))
	}
	expect("after the consumer")

	broker.Stop()
	defer broker.Start()
	if _, err, _ := next(); !errors.Is(err, lifecycle.ErrUnavailable) {
		t.Errorf("it ended with %v", err)
	}
}
