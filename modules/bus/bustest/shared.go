package bustest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"go.uber.org/fx"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
)

func sharedCases() map[string]func(*testCase) {
	return map[string]func(*testCase){
		"MessagesArriveAsSent":             messagesArriveAsSent,
		"Wildcards":                        wildcards,
		"BadMessagesAreRefused":            badMessagesAreRefused,
		"LargeMessagesArriveOrAreRefused":  largeMessages,
		"OrderIsKept":                      orderIsKept,
		"OrderIsKeptPerKey":                orderIsKeptPerKey,
		"ConcurrentPublishersLoseNothing":  concurrentPublishers,
		"RequestAndReply":                  requestAndReply,
		"AFailingHandlerIsCountedAndNamed": failingHandler,
		"AHandlerUnsubscribesItself":       unsubscribeItself,
		"ARestartReplacesTheWholeSet":      restart,
		"AStopLetsAHandlerPublish":         stopLetsHandlerPublish,
		"AnAbandonedHandlerCannotPublish":  abandonedHandler,
		"ASetFollowsItsKeys":               setFollowsKeys,
		"ConsumeTellsOfOpeningAndLoss":     consume,
		"AListenerGetsWhatFollows":         listen,
	}
}

func messagesArriveAsSent(t *testCase) {
	p := t.start()
	first, second := t.collect(p, "first", "t.a"), t.collect(p, "second", "t.a")
	want := bus.Message{
		Subject: "t.a", Data: []byte("\x00\xff\r\n"), ID: "order 1",
		Header: bus.Header{"ce-type": {"a: b"}, "Ce-Type": {"one", "twö"}, "Empty": {""}},
	}
	sent := want
	sent.Data, sent.Header = bytes.Clone(want.Data), want.Header.Clone()
	_, err := p.PublishMessage(t.ctx, sent)
	t.must(err)
	sent.Data[0], sent.Header["ce-type"][0] = 1, "reused"
	for _, from := range []chan bus.Message{first, second} {
		m := receive(t, from)
		if m.Subject != want.Subject || m.ID != want.ID || m.Attempt != 1 || m.ReplyTo != "" ||
			!bytes.Equal(m.Data, want.Data) || !reflect.DeepEqual(m.Header, want.Header) {
			t.Fatalf("got %+v, want %+v", m, want)
		}
		m.Data[0], m.Header["ce-type"][0] = 2, "changed"
		clear(m.Data[:cap(m.Data)])
	}
	t.publish(p, "t.a", "")
	if m := receive(t, first); len(m.Data) != 0 || m.Header != nil || m.ID != "" {
		t.Errorf("an empty message arrived as %+v", m)
	}
}

func wildcards(t *testCase) {
	p := t.start()
	all := []string{"t.a", "t.b", "t.a.b", "t.b.b", "t.a.b.c"}
	matches := map[string][]string{
		"t.a": {"t.a"}, "t.*": {"t.a", "t.b"}, "t.*.b": {"t.a.b", "t.b.b"}, "t.a.>": {"t.a.b", "t.a.b.c"}, "t.>": all,
	}
	got := map[string]chan bus.Message{}
	for pattern := range matches {
		got[pattern] = t.collect(p, fmt.Sprint("s", len(got)), pattern)
	}
	for range 2 { // a stray message would come between the rounds
		for _, subject := range all {
			t.publish(p, subject, subject)
		}
		for pattern, want := range matches {
			t.expect(got[pattern], want...)
		}
	}
}

func badMessagesAreRefused(t *testCase) {
	p := t.start()
	got := t.collect(p, "all", "t.>")
	var bad []bus.Message
	for _, subject := range []string{"", "t.", ".t", "t..a", "t.*", "t.>", "t.a b", "t.a\r\nPUB", "t.\xff", "t." + strings.Repeat("a", 5000)} {
		bad = append(bad, bus.Message{Subject: subject})
	}
	for key, value := range map[string]string{
		"Status": "404", "Nats-Msg-Id": "1", "nats-rollup": "all", "Keelson-Cause": "x", "": "x", "a b": "x", "a:b": "x",
		"Break": "a\r\nStatus: 503", "Padded": " x",
	} {
		bad = append(bad, bus.Message{Subject: "t.a", Header: bus.Header{key: {value}}})
	}
	for _, m := range append(bad, bus.Message{Subject: "t.a", ID: "a\nb"}) {
		if _, err := p.PublishMessage(t.ctx, m); !errors.Is(err, bus.ErrInvalid) {
			t.Errorf("%.100v: got %v, want ErrInvalid", m, err)
		}
	}
	t.publish(p, "t.a", "good")
	t.expect(got, "good")
}

func largeMessages(t *testCase) {
	p := t.start()
	got := t.collect(p, "all", "t.>")
	if err := p.Publish(t.ctx, "t.a", make([]byte, 65<<20)); !errors.Is(err, bus.ErrTooLarge) {
		t.Errorf("65 MiB: got %v, want ErrTooLarge", err)
	}
	data := bytes.Repeat([]byte("0123456789abcdef"), 1<<16)
	for range 3 {
		t.must(p.Publish(t.ctx, "t.a", data))
	}
	for range 3 {
		if m := receive(t, got); !bytes.Equal(m.Data, data) {
			t.Fatalf("1 MiB arrived as %d bytes, or changed", len(m.Data))
		}
	}
}

// publishNumbered has each publisher send its own subject's numbers in order.
func (t *testCase) publishNumbered(p *program, publishers, each int) {
	var wg sync.WaitGroup
	for publisher := range publishers {
		wg.Go(func() {
			for _, n := range numbers(each) {
				if err := p.Publish(t.ctx, fmt.Sprint("t.", publisher), []byte(n)); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
}

// inSequence returns a handler that fails the test unless each subject's numbers come
// one after another.
func (t *testCase) inSequence() bus.HandlerFunc {
	var mu sync.Mutex
	next := map[string]int{}
	return func(_ context.Context, m bus.Message) error {
		runtime.Gosched()
		mu.Lock()
		defer mu.Unlock()
		if want := strconv.Itoa(next[m.Subject]); string(m.Data) != want {
			t.Errorf("%s: got %s, want %s", m.Subject, m.Data, want)
		}
		next[m.Subject]++
		return nil
	}
}

func (t *testCase) awaitHandled(p *program, name string, n int) {
	t.Helper()
	t.awaitStatus(p, name, func(s bus.SubscriptionStatus) bool { return s.Handled == int64(n) && s.Lag == 0 })
}

func orderIsKept(t *testCase) {
	p := t.start()
	publishers, each := 1, 10_000
	if t.durable { // one publisher would wait for 10,000 syncs
		publishers, each = 250, 40
	}
	check, published := t.inSequence(), make(chan struct{})
	var running atomic.Int32
	var last uint64
	t.subscribe(p, "slow", "t.>", func(ctx context.Context, m bus.Message) error {
		defer running.Add(-1)
		if running.Add(1) > 1 || t.durable && m.Sequence != last+1 {
			t.Errorf("message %d overlaps or does not follow %d", m.Sequence, last)
		}
		last = m.Sequence
		<-published
		return check(ctx, m)
	})
	t.publishNumbered(p, publishers, each)
	defer t.awaitHandled(p, "slow", 10_000)
	defer close(published)
	t.awaitStatus(p, "slow", func(s bus.SubscriptionStatus) bool { return s.Lag == 9_999 })
}

func orderIsKeptPerKey(t *testCase) {
	const lanes = 4
	p := t.start()
	check, full := t.inSequence(), make(chan struct{})
	fill := sync.OnceFunc(func() { close(full) })
	var running atomic.Int32
	t.subscribe(p, "keyed", "t.>", func(ctx context.Context, m bus.Message) error {
		defer running.Add(-1)
		if n := running.Add(1); n > lanes {
			t.Errorf("%d handlers at once", n)
		} else if n == lanes {
			fill()
		}
		select {
		case <-full:
		case <-t.ctx.Done():
		}
		return check(ctx, m)
	}, bus.Concurrency(lanes), bus.OrderBy(func(m bus.Message) string { return m.Subject }))
	const keys, each = 7, 30
	for _, n := range numbers(each) {
		for key := range keys {
			t.publish(p, fmt.Sprint("t.", key), n)
		}
	}
	t.awaitHandled(p, "keyed", keys*each)
}

func concurrentPublishers(t *testCase) {
	p := t.start()
	t.subscribe(p, "all", "t.>", t.inSequence())
	t.publishNumbered(p, 100, 10)
	t.awaitHandled(p, "all", 1000)
}

func requestAndReply(t *testCase) {
	p := t.start()
	t.must(p.Subscribe(t.ctx, "double", "ask.double", bus.ReplyJSON(func(_ context.Context, n int) (int, error) {
		if n == 0 {
			panic("zero")
		} else if n < 0 {
			return 0, errors.New("it is\nnegative")
		}
		return 2 * n, nil
	})))
	var answer int
	if err := p.RequestJSON(t.ctx, "ask.double", 21, &answer); err != nil || answer != 42 {
		t.Errorf("got %d, %v", answer, err)
	}
	for request, want := range map[string]string{"-1": "it is negative", "0": "panic", "{": "decoding *int"} {
		_, err := p.Request(t.ctx, "ask.double", []byte(request))
		if failure, is := errors.AsType[*bus.ReplyError](err); !is || !strings.Contains(failure.Text, want) {
			t.Errorf("%s: got %v, want a ReplyError with %q", request, err, want)
		}
	}
	if _, err := p.Request(t.ctx, "ask.nobody", nil); !errors.Is(err, bus.ErrNoResponders) {
		t.Errorf("got %v, want ErrNoResponders", err)
	}
	ctx, cancel := context.WithCancel(t.ctx)
	t.subscribe(p, "silent", "ask.silent", func(context.Context, bus.Message) error { cancel(); return nil })
	if _, err := p.Request(ctx, "ask.silent", nil); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want the context's error", err)
	}
}

func failingHandler(t *testCase) {
	p := t.start()
	t.subscribe(p, "picky", "t.a", func(_ context.Context, m bus.Message) error {
		switch data := string(m.Data); {
		case m.Attempt > 1:
		case data == "exit":
			runtime.Goexit()
		case data == "panic":
			panic("boom")
		case data == "error":
			return errors.New("no good")
		}
		return nil
	}, bus.Concurrency(2), bus.OrderBy(func(bus.Message) string { return "" }))
	t.publish(p, "t.a", "exit", "panic", "error", "fine")
	status := t.awaitStatus(p, "picky", func(s bus.SubscriptionStatus) bool { return s.Failed == 3 && s.Handled > 0 })
	if status.LastError != "no good" || status.State != lifecycle.Up {
		t.Errorf("got %+v", status)
	}
}

func unsubscribeItself(t *testCase) {
	p := t.start()
	results := make(chan error, 3)
	t.subscribe(p, "once", "t.a", func(ctx context.Context, _ bus.Message) error {
		results <- p.Unsubscribe(ctx, "once")
		return nil
	})
	t.publish(p, "t.a", "1", "2", "3")
	t.must(receive(t, results))
	p.app.RequireStop()
	if len(results) > 0 || p.Status().Total != 0 {
		t.Errorf("it was called %d more times, and the status is %+v", len(results), p.Status())
	}
}

func restart(t *testCase) {
	declared := make(chan bus.Message, 8)
	p := t.start(bus.Subscription("declared", "t.a", func() bus.Handler { return into(declared) }))
	attached := t.collect(p, "attached", "t.a")
	for _, n := range numbers(3) {
		t.publish(p, "t.a", n)
		t.must(p.controller.Restart(t.ctx, "bus"))
		t.expect(declared, n)
		t.expect(attached, n)
	}
	for _, s := range p.controller.Status().Services {
		if s.Name == "bus.subscriptions" && (s.Children.Listed[0].Generation != 4 || s.Children.Listed[1].Generation != 4) {
			t.Errorf("not every child was replaced each time: %+v", s.Children.Listed)
		}
	}
}

// stopping stops p in the background, and returns once the subscription has been asked to.
func (t *testCase) stopping(p *program, name string) <-chan error {
	stopped := lifecycle.Go(func() error { return p.app.Stop(t.ctx) })
	t.awaitStatus(p, name, func(s bus.SubscriptionStatus) bool { return s.State == lifecycle.Stopping })
	return stopped
}

func stopLetsHandlerPublish(t *testCase) {
	p := t.start(fx.Invoke(func(lc fx.Lifecycle, b *bus.Bus) {
		publish := func(ctx context.Context) error { return b.Publish(ctx, "t.hook", nil) }
		lc.Append(fx.Hook{OnStart: publish, OnStop: publish})
	}))
	began, finish, result := make(chan bool, 1), make(chan bool), make(chan error, 1)
	t.subscribe(p, "worker", "t.a", func(ctx context.Context, _ bus.Message) error {
		began <- true
		<-finish
		result <- errors.Join(ctx.Err(), p.Publish(ctx, "t.done", nil))
		return nil
	})
	t.publish(p, "t.a", "1")
	receive(t, began)
	stopped := t.stopping(p, "worker")
	close(finish)
	t.must(receive(t, result))
	t.must(receive(t, stopped))
	if err := p.Publish(t.ctx, "t.a", nil); !errors.Is(err, lifecycle.ErrStopped) {
		t.Errorf("a publish after the stop got %v", err)
	}
}

func abandonedHandler(t *testCase) {
	p := t.start()
	began, finish, result, told := make(chan bool, 1), make(chan bool), make(chan error, 1), make(chan error, 1)
	opts := []bus.Option{bus.StopTimeout(soon), bus.OnFailure(func(err error) { told <- err })}
	if t.durable {
		opts = append(opts, bus.AckWait(10*soon))
	}
	t.subscribe(p, "stuck", "t.a", func(ctx context.Context, _ bus.Message) error {
		began <- true
		<-finish
		result <- p.Publish(context.WithoutCancel(ctx), "t.late", nil)
		return nil
	}, opts...)
	t.publish(p, "t.a", "1")
	receive(t, began)
	for _, err := range []error{p.Unsubscribe(t.ctx, "stuck"), receive(t, told)} {
		if _, is := errors.AsType[*lifecycle.AbandonedError](err); !is {
			t.Errorf("got %v, want an AbandonedError", err)
		}
	}
	close(finish)
	if err := receive(t, result); !errors.Is(err, lifecycle.ErrGenerationEnded) {
		t.Errorf("its publish got %v", err)
	}
	if t.durable { // nor did its return acknowledge the message
		t.expect(t.collect(p, "stuck", "t.a", bus.AckWait(10*soon)), "1")
	}
}
