package natsbus_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/fleet/lease"
	"github.com/keelson/keelson/modules/internal/natstest"
)

var bySubject = bus.OrderBy(func(m bus.Message) string { return m.Subject })

// journal records the calls that succeeded, in any replica. Messages are those of publishNumbers.
type journal struct {
	mu    sync.Mutex
	bySub map[string][]int
}

// handler succeeds unless decide, which may be nil, returns an error.
func (j *journal) handler(decide func(context.Context, bus.Message) error) bus.Handler {
	return bus.HandlerFunc(func(ctx context.Context, m bus.Message) error {
		if decide != nil {
			if err := decide(ctx, m); err != nil {
				return err
			}
		}
		n, err := strconv.Atoi(string(m.Data))
		j.mu.Lock()
		defer j.mu.Unlock()
		if j.bySub == nil {
			j.bySub = map[string][]int{}
		}
		j.bySub[m.Subject] = append(j.bySub[m.Subject], n)
		return err
	})
}

func (j *journal) of(subject string) []int {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.bySub[subject])
}

// expect waits for the numbers below n, and fails unless they came in order. A message may be repeated, but not after a later one.
func (j *journal) expect(t *testing.T, subject string, n int) {
	t.Helper()
	natstest.Eventually(t, fmt.Sprint(n, " messages of ", subject), func() bool { return slices.Contains(j.of(subject), n-1) })
	if got := slices.Compact(j.of(subject)); len(got) != n || !slices.IsSorted(got) {
		t.Fatalf("%s was handled as %v", subject, j.of(subject))
	}
}

func is(m bus.Message, subject, data string) bool {
	return m.Subject == subject && string(m.Data) == data
}

func (p *program) owns(name string) bool {
	s, _ := p.StatusOf(name)
	return s.State == lifecycle.Up && !s.Standby
}

func TestAKeyWaitsForItsRetriesWhileOthersFlow(t *testing.T) {
	t.Parallel()
	p := start(t, on(natstest.Start(t).URL()), orders)
	var j journal
	var attempts []int
	must(t, p.Subscribe(t.Context(), "w", "orders.*", j.handler(func(_ context.Context, m bus.Message) error {
		if !is(m, "orders.a", "0") {
			return nil
		}
		attempts = append(attempts, m.Attempt)
		if len(attempts) > 3 && len(j.of("orders.b")) == 20 {
			return nil
		}
		m.Data[0] = 'x' // the next try must not see this
		return errors.New("not yet")
	}), bySubject, bus.AckWait(200*time.Millisecond), bus.Retry(-1, 300*time.Millisecond, 300*time.Millisecond)))
	p.publishNumbers("orders.a", 5)
	p.publishNumbers("orders.b", 20)
	j.expect(t, "orders.b", 20)
	j.expect(t, "orders.a", 5)
	if !slices.Equal(attempts[:4], []int{1, 2, 3, 4}) || len(j.of("orders.a")) != 5 {
		t.Errorf("the attempts were %v, and the key was handled as %v", attempts, j.of("orders.a"))
	}
}

func TestAKeyGoesOnAfterADeadLetter(t *testing.T) {
	t.Parallel()
	p := start(t, on(natstest.Start(t).URL()), orders)
	var j journal
	must(t, p.Subscribe(t.Context(), "w", "orders.*", j.handler(func(_ context.Context, m bus.Message) error {
		if string(m.Data) == "bad" {
			return errors.New("never")
		}
		return nil
	}), bySubject, bus.Retry(3, time.Millisecond, time.Millisecond)))
	must(t, p.Publish(t.Context(), "orders.a", []byte("bad")))
	p.publishNumbers("orders.a", 3)
	j.expect(t, "orders.a", 3)
	if letter := p.firstLetter("w"); string(letter.Data) != "bad" || letter.Attempt != 3 {
		t.Errorf("the dead letter is %+v", letter)
	}
}

func (p *program) firstLetter(name string) (first bus.DeadLetter) {
	p.t.Helper()
	natstest.Eventually(p.t, "a dead letter", func() bool {
		for letter, err := range p.DeadLetters(p.t.Context(), name) {
			must(p.t, err)
			first = letter
			return true
		}
		return false
	})
	return first
}

// The owner is cut off with its connection, and so its pull, still open.
func TestTheNextOwnerBeginsWithWhatTheLastOneHeld(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	filter := natstest.NewFilter(t, broker.URL())
	first := start(t, on(filter.URL), orders)
	var j journal
	ended := make(chan error, 1)
	must(t, first.Subscribe(t.Context(), "w", "orders.*", j.handler(func(ctx context.Context, m bus.Message) error {
		if !is(m, "orders.a", "0") {
			return nil
		}
		<-ctx.Done()
		ended <- context.Cause(ctx)
		return ctx.Err()
	}), bySubject, bus.Concurrency(4)))
	first.publishNumbers("orders.a", 3)
	first.publishNumbers("orders.b", 10)
	_, js := natstest.Connect(t, broker.URL())
	natstest.Eventually(t, "the other key to be acknowledged", func() bool {
		consumer, err := js.Consumer(t.Context(), "ORDERS", "w")
		must(t, err)
		return len(j.of("orders.b")) == 10 && consumer.CachedInfo().NumAckPending == 3
	})

	filter.Drop(func(natstest.Frame) bool { return true })
	defer filter.Drop(nil)
	second := start(t, on(broker.URL()), orders)
	must(t, second.Subscribe(t.Context(), "w", "orders.*", j.handler(func(_ context.Context, m bus.Message) error {
		if len(ended) == 0 {
			t.Errorf("%s ran while the last owner's handler did", m.Data)
		}
		return nil
	}), bySubject, bus.Concurrency(4)))
	for n := 3; n < 10; n++ {
		must(t, second.Publish(t.Context(), "orders.a", fmt.Append(nil, n)))
	}
	j.expect(t, "orders.a", 10)
	if cause := receive(t, ended); !errors.Is(cause, lease.ErrLost) || len(j.of("orders.b")) != 10 {
		t.Errorf("the handler was ended by %v, and the other key was handled as %v", cause, j.of("orders.b"))
	}
}

func TestNothingPassesALostDeliveryOrAcknowledgement(t *testing.T) {
	t.Parallel()
	for name, lost := range map[string]func(natstest.Frame) bool{
		"delivery": func(f natstest.Frame) bool {
			return !f.ToServer && f.Subject == "orders.a" && strings.TrimSpace(f.Payload) == "2"
		},
		"acknowledgement": func(f natstest.Frame) bool {
			return f.ToServer && strings.HasPrefix(f.Subject, "$JS.ACK.ORDERS.w.1.3.")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			broker := natstest.Start(t)
			filter := natstest.NewFilter(t, broker.URL())
			_, js := natstest.Connect(t, broker.URL())
			var dropped atomic.Bool
			filter.Drop(func(f natstest.Frame) bool { return lost(f) && !dropped.Swap(true) })
			p := start(t, on(filter.URL), orders)
			var j journal
			must(t, p.Subscribe(t.Context(), "w", "orders.*", j.handler(func(ctx context.Context, m bus.Message) error {
				consumer, err := js.Consumer(ctx, "ORDERS", "w")
				if err == nil && consumer.CachedInfo().AckFloor.Stream != m.Sequence-1 {
					t.Errorf("message %d began with %d acknowledged", m.Sequence, consumer.CachedInfo().AckFloor.Stream)
				}
				return err
			}), bySubject, bus.Concurrency(4)))
			p.publishNumbers("orders.a", 6)
			j.expect(t, "orders.a", 6)
			if !dropped.Load() {
				t.Error("nothing was lost")
			}
		})
	}
}

func TestNothingPassesWhatTheOpenPullOfAStalledOwnerTakes(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	p := start(t, on(broker.URL()), orders)
	var j journal
	must(t, p.Subscribe(t.Context(), "w", "orders.*", j.handler(nil), bySubject, bus.Concurrency(4)))
	natstest.Eventually(t, "it owns the subscription", func() bool { return p.owns("w") })
	nc, _ := natstest.Connect(t, broker.URL())
	stalled, err := nc.SubscribeSync(nc.NewInbox())
	must(t, err)
	must(t, errors.Join(nc.PublishRequest("$JS.API.CONSUMER.MSG.NEXT.ORDERS.w", stalled.Subject, []byte(`{"batch":3}`)), nc.Flush()))
	p.publishNumbers("orders.a", 20)
	j.expect(t, "orders.a", 20)
	if _, err := stalled.NextMsg(patience); err != nil {
		t.Errorf("the stalled pull took nothing: %v", err)
	}
}

func TestAKeyThatFillsTheWindowIsNamed(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	p := start(t, on(broker.URL()), orders)
	var j journal
	var cured atomic.Bool
	must(t, p.Subscribe(t.Context(), "w", "orders.*", j.handler(func(_ context.Context, m bus.Message) error {
		if m.Subject == "orders.stuck" && !cured.Load() {
			return errors.New("not yet")
		}
		return nil
	}), bySubject, bus.Prefetch(10), bus.Retry(-1, 50*time.Millisecond, 50*time.Millisecond)))
	p.publishNumbers("orders.stuck", 9)
	p.publishNumbers("orders.a", 30) // one free place is enough
	j.expect(t, "orders.a", 30)
	for n := 9; n < 40; n++ {
		must(t, p.Publish(t.Context(), "orders.stuck", fmt.Append(nil, n)))
	}
	p.awaitProblem("w: ", `the key "orders.stuck"`)
	_, js := natstest.Connect(t, broker.URL())
	consumer, err := js.Consumer(t.Context(), "ORDERS", "w")
	must(t, err)
	if held := consumer.CachedInfo().NumAckPending; held != 10 {
		t.Errorf("it holds %d messages", held)
	}
	cured.Store(true)
	j.expect(t, "orders.stuck", 40)
	natstest.Eventually(t, "health to recover", func() bool { return p.problems() == "" })
}

func TestAnOwnerFetchesFarAheadOnlyToGetPastABlockedKey(t *testing.T) {
	t.Parallel()
	p := start(t, on(natstest.Start(t).URL()), orders)
	p.publishNumbers("orders.stuck", 2000)
	p.publishNumbers("orders.a", 10)
	var j journal
	busy := make(chan struct{})
	must(t, p.Subscribe(t.Context(), "w", "orders.*", j.handler(func(_ context.Context, m bus.Message) error {
		<-busy
		if m.Subject == "orders.stuck" {
			return errors.New("not yet")
		}
		return nil
	}), bySubject, bus.Retry(-1, time.Minute, time.Minute)))
	time.Sleep(2500 * time.Millisecond) // the window is fitted every second
	consumer, err := p.ownJetStream().Consumer(t.Context(), "ORDERS", "w")
	close(busy)
	must(t, err)
	if held := consumer.CachedInfo().NumAckPending; held > 1024 {
		t.Errorf("it holds %d messages while its one handler is busy", held)
	}
	j.expect(t, "orders.a", 10)
}

func TestKeysStayInOrderWhileReplicasComeAndGo(t *testing.T) {
	t.Parallel()
	for name, replicas := range map[string]int{"one server": 1, "cluster": 3} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := brokerOf(t, replicas)
			const keys, each = 5, 40
			var j journal
			var calls atomic.Int32
			allowed := make(chan bool, keys*each)
			replica := func() *program {
				p := start(t, on(url), orders, kernel.Set("nats.replicas", replicas))
				must(t, p.Subscribe(t.Context(), "w", "orders.*", j.handler(func(context.Context, bus.Message) error {
					if calls.Add(1)%7 != 0 {
						select {
						case <-allowed:
							return nil
						default:
						}
					}
					return errors.New("not yet")
				}), bySubject, bus.Concurrency(3), bus.Retry(-1, 20*time.Millisecond, 20*time.Millisecond)))
				return p
			}
			old := replica()
			for key := range keys {
				old.publishNumbers(fmt.Sprint("orders.", key), each)
			}
			for range 4 {
				fresh := replica()
				for range keys * each / 4 {
					allowed <- true
				}
				old.app.RequireStop()
				natstest.Eventually(t, "the next owner's share", func() bool { return len(allowed) == 0 })
				old = fresh
			}
			for key := range keys {
				j.expect(t, fmt.Sprint("orders.", key), each)
			}
		})
	}
}

func TestTheMembersOfAnOrderedSetAreSpreadOverTheReplicas(t *testing.T) {
	t.Parallel()
	broker := natstest.Start(t)
	var j journal
	var keys []string
	for i := range 24 {
		keys = append(keys, fmt.Sprint(i))
	}
	var both [2]*program
	for i := range both {
		both[i] = start(t, on(broker.URL()), orders)
		// The second has one member that the first lacks.
		must(t, both[i].Set("tenant", func(key string) (string, bus.Handler) { return "orders." + key, j.handler(nil) }, bySubject).Sync(t.Context(), keys[1-i:]))
	}
	natstest.Eventually(t, "each member to have one owner, and each replica some", func() bool {
		var owned [2]int
		for _, key := range keys[1:] {
			first, _ := both[0].StatusOf("tenant/" + key)
			second, _ := both[1].StatusOf("tenant/" + key)
			switch {
			case !first.Standby && second.Standby && second.Owner != "":
				owned[0]++
			case first.Standby && !second.Standby && first.Owner != "":
				owned[1]++
			}
		}
		return owned[0]+owned[1] == len(keys)-1 && min(owned[0], owned[1]) > 0
	})
	for _, key := range keys {
		both[0].publishNumbers("orders."+key, 2)
		j.expect(t, "orders."+key, 2)
	}
}

func TestAddingOrderByKeepsThePositionAndWhatAwaitsARetry(t *testing.T) {
	t.Parallel()
	p := start(t, on(natstest.Start(t).URL()), orders)
	var j journal
	must(t, p.Subscribe(t.Context(), "w", "orders.*", j.handler(func(_ context.Context, m bus.Message) error {
		if m.Subject == "orders.a" {
			return errors.New("later")
		}
		return nil
	}), bus.Retry(5, time.Hour, time.Hour)))
	p.publishNumbers("orders.a", 8)
	p.publishNumbers("orders.b", 3)
	j.expect(t, "orders.b", 3)
	must(t, p.Unsubscribe(t.Context(), "w"))

	must(t, p.Publish(t.Context(), "orders.a", []byte("8")))
	must(t, p.Subscribe(t.Context(), "w", "orders.*", j.handler(nil), bySubject, bus.Prefetch(4))) // fewer than it must hold
	j.expect(t, "orders.a", 9)
	if got := j.of("orders.b"); len(got) != 3 {
		t.Errorf("what was handled came again: %v", got)
	}
}

func TestOrderByHoldsBesideAVersionThatDiffers(t *testing.T) {
	t.Parallel()
	for name, other := range map[string]struct {
		subject string
		option  bus.Option
	}{"no OrderBy": {"orders.a", bus.Concurrency(4)}, "a wider subject": {"orders.*", bySubject}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			broker := natstest.Start(t)
			_, js := natstest.Connect(t, broker.URL())
			var j journal
			var calls atomic.Int32
			handler := j.handler(func(context.Context, bus.Message) error {
				if calls.Add(1)%5 == 0 {
					return errors.New("not yet")
				}
				return nil
			})
			retry := bus.Retry(-1, 5*time.Millisecond, 5*time.Millisecond)
			old := start(t, on(broker.URL()), orders)
			must(t, old.Subscribe(t.Context(), "w", "orders.a", handler, bySubject, retry))
			natstest.Eventually(t, "an owner", func() bool { return old.owns("w") })
			fresh := start(t, on(broker.URL()), orders)
			must(t, fresh.Subscribe(t.Context(), "w", other.subject, handler, other.option, retry))
			fresh.publishNumbers("orders.a", 30)
			fresh.publishNumbers("orders.b", 30)
			j.expect(t, "orders.a", 30)
			if other.subject != "orders.a" {
				j.expect(t, "orders.b", 30)
			}

			old.app.RequireStop()
			natstest.Eventually(t, "more than one message at a time", func() bool { return strings.Contains(consumerSettings(t, js, "w"), "inOrder=false") })
			must(t, fresh.Publish(t.Context(), "orders.a", []byte("30")))
			j.expect(t, "orders.a", 31)
		})
	}
}

func TestAReplayWaitsForTheHandlerInAnotherReplica(t *testing.T) {
	t.Parallel()
	for name, option := range map[string]bus.Option{"OrderBy": bySubject, "InOrder": bus.InOrder()} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			broker := natstest.Start(t)
			var both [2]*program
			var cured atomic.Bool
			var running atomic.Int32
			began, finish := make(chan int, 2), make(chan bool)
			for i := range both {
				both[i] = start(t, on(broker.URL()), orders)
				must(t, both[i].Subscribe(t.Context(), "w", "orders.a", bus.HandlerFunc(func(_ context.Context, m bus.Message) error {
					defer running.Add(-1)
					if running.Add(1) > 1 {
						t.Errorf("%s ran beside another message", m.Data)
					}
					if !cured.Load() {
						return bus.Permanent(errors.New("bad"))
					}
					began <- i
					<-finish
					return nil
				}), option))
			}
			must(t, both[0].Publish(t.Context(), "orders.a", []byte("letter")))
			letter := both[0].firstLetter("w")
			cured.Store(true)
			must(t, both[0].Publish(t.Context(), "orders.a", []byte("before")))
			other := both[1-receive(t, began)]

			short, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
			defer cancel()
			if err := other.Replay(short, letter); !errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("beside a running handler, the replay gave %v", err)
			}
			replayed := lifecycle.Go(func() error { return other.Replay(t.Context(), letter) })
			finish <- true
			receive(t, began)
			must(t, other.Publish(t.Context(), "orders.a", []byte("after")))
			time.Sleep(200 * time.Millisecond) // the time that it would take to begin elsewhere
			close(finish)
			must(t, receive(t, replayed))
			receive(t, began)
		})
	}
}

func TestOrderByWorksWhereTheBrokerRefusesLeases(t *testing.T) {
	t.Parallel()
	p := start(t, on(configuredBroker(t, accountWith("max_streams: 3")).URL()), orders)
	var j journal
	must(t, p.Subscribe(t.Context(), "w", "orders.*", j.handler(nil), bySubject))
	p.publishNumbers("orders.a", 5)
	j.expect(t, "orders.a", 5)
	p.awaitProblem("one message at a time", "maximum number of streams")
}

func TestAHandlerThatOutlastsItsTenureIsNamed(t *testing.T) {
	t.Parallel()
	filter := natstest.NewFilter(t, natstest.Start(t).URL())
	p := start(t, on(filter.URL), orders)
	began, finish := make(chan bool, 2), make(chan bool)
	must(t, p.Subscribe(t.Context(), "w", "orders.*", bus.HandlerFunc(func(context.Context, bus.Message) error {
		began <- true
		<-finish
		return nil
	}), bySubject))
	p.publishNumbers("orders.a", 1)
	receive(t, began)
	filter.Drop(func(f natstest.Frame) bool { return strings.HasPrefix(f.Subject, "$KV.") })
	p.awaitProblem("w: ", "did not end")
	filter.Drop(nil)
	close(finish)
	natstest.Eventually(t, "health to recover", func() bool { return p.problems() == "" })
}

// The lease's heartbeat is a write, and only handling messages can make room for it.
func TestAnOrderedWorkQueueDrainsFromAFullQuota(t *testing.T) {
	t.Parallel()
	p := start(t, on(configuredBroker(t, accountWith("max_file: 2MB")).URL()), workQueue)
	var j journal
	must(t, p.Subscribe(t.Context(), "w", "orders.*", j.handler(nil), bySubject))
	natstest.Eventually(t, "an owner", func() bool { return p.owns("w") })
	must(t, p.Unsubscribe(t.Context(), "w"))
	stored := 0
	for _, padding := range []int{50_000, 2000, 1} {
		var err error
		for ; err == nil; stored++ {
			err = p.Publish(t.Context(), "orders.a", fmt.Append(nil, stored), bus.WithHeader("Padding", strings.Repeat("x", padding)))
		}
		stored--
		if !errors.Is(err, bus.ErrFull) || stored == 0 {
			t.Fatalf("after %d messages: %v", stored, err)
		}
	}
	must(t, p.Subscribe(t.Context(), "w", "orders.*", j.handler(nil), bySubject))
	j.expect(t, "orders.a", stored)
	natstest.Eventually(t, "the leases to work again", func() bool { return !strings.Contains(p.problems(), "leases") })
}
