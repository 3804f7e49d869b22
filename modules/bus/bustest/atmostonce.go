package bustest

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/keelson/keelson/modules/bus"
)

func atMostOnceCases() map[string]func(*testCase) {
	return map[string]func(*testCase){
		"AGroupSharesMessages":              groups,
		"OverflowIsCountedAndHarmsNoOther":  overflow,
		"AHandlerFillsItsOwnBuffer":         fillOwnBuffer,
		"AStopHandlesWhatHasArrived":        stopDrains,
		"AListenerThatFallsBehindIsTold":    listenerOverflow,
		"AGuaranteeThatIsLackingIsAnError":  lackingGuarantee,
		"UnsubscribingEndsDeliveryPromptly": unsubscribeEndsDelivery,
	}
}

func groups(t *testCase) {
	p := t.start()
	shared := make(chan bus.Message, 400)
	for i := range 2 {
		t.subscribe(p, fmt.Sprint("member", i), "t.*", into(shared), bus.Group("workers"))
	}
	alone, other := t.collect(p, "alone", "t.a"), t.collect(p, "other", "t.a", bus.Group("others"))
	t.publish(p, "t.a", numbers(200)...)
	t.expect(alone, numbers(200)...)
	t.expect(other, numbers(200)...)
	p.app.RequireStop()
	first, _ := p.StatusOf("member0")
	if len(shared) != 200 || first.Handled == 0 || first.Handled == 200 {
		t.Errorf("the group got %d of 200, and its first member %d", len(shared), first.Handled)
	}
}

// blocked subscribes a handler, and returns once that is inside its first message,
// where it stays until release is called.
func (t *testCase) blocked(p *program, name string, opts ...bus.Option) (release func()) {
	began, finish := make(chan bool, 1), make(chan bool)
	t.subscribe(p, name, "t.a", func(_ context.Context, m bus.Message) error {
		if string(m.Data) == "block" {
			began <- true
			<-finish
		}
		return nil
	}, opts...)
	t.publish(p, "t.a", "block")
	receive(t, began)
	return func() { close(finish) }
}

func overflow(t *testCase) {
	for name, limit := range map[string]bus.Option{"messages": bus.Buffer(10, 1<<20), "bytes": bus.Buffer(1000, 10*int64(len("t.a0")))} {
		p := t.start()
		release := t.blocked(p, name, limit)
		other := t.collect(p, "other", "t.a")
		t.publish(p, "t.a", numbers(100)...)
		t.expect(other, numbers(100)...)
		t.awaitStatus(p, name, func(s bus.SubscriptionStatus) bool { return s.Discarded == 90 && s.Lag == 10 })
		release()
		t.awaitHandled(p, name, 11)
		p.app.RequireStop()
	}
}

func fillOwnBuffer(t *testCase) {
	p := t.start()
	t.subscribe(p, "echo", "t.a", func(ctx context.Context, m bus.Message) (err error) {
		for i := 0; i < 100 && string(m.Data) == "go"; i++ {
			err = errors.Join(err, p.Publish(ctx, "t.a", nil))
		}
		return err
	}, bus.Buffer(2, 1<<20))
	t.publish(p, "t.a", "go")
	t.awaitStatus(p, "echo", func(s bus.SubscriptionStatus) bool { return s.Handled+s.Discarded == 101 })
}

func stopDrains(t *testCase) {
	p := t.start()
	release := t.blocked(p, "behind")
	t.publish(p, "t.a", numbers(100)...)
	stopped := t.stopping(p, "behind")
	release()
	t.must(receive(t, stopped))
	if status, _ := p.StatusOf("behind"); status.Handled != 101 {
		t.Errorf("got %+v, want 101 handled", status)
	}
}

func listenerOverflow(t *testCase) {
	p := t.start()
	l, err := p.Listen(t.ctx, "t.a", bus.Buffer(2, 1<<20))
	t.must(err)
	t.publish(p, "t.a", numbers(5)...)
	l.Close() // so that all five have come, though only two fit
	for _, want := range numbers(2) {
		if m, err := l.Next(t.ctx); err != nil || string(m.Data) != want {
			t.Fatalf("got %q, %v; want %q", m.Data, err, want)
		}
	}
	if m, err := l.Next(t.ctx); !errors.Is(err, bus.ErrFull) {
		t.Errorf("got %q, %v; want ErrFull", m.Data, err)
	}
}

func lackingGuarantee(t *testCase) {
	p := t.start()
	if err := p.Publish(t.ctx, "t.a", nil, bus.WithDelay(time.Second)); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("a delay got %v", err)
	}
	for _, opt := range []bus.Option{bus.Durable(), bus.InOrder(), bus.Retry(3, soon, soon)} {
		if err := p.Subscribe(t.ctx, "s", "t.a", into(nil), opt); !errors.Is(err, errors.ErrUnsupported) {
			t.Errorf("got %v, want ErrUnsupported", err)
		}
	}
}

func unsubscribeEndsDelivery(t *testCase) {
	p := t.start()
	old := t.collect(p, "s", "t.a")
	t.must(p.Unsubscribe(t.ctx, "s"))
	t.publish(p, "t.a", "missed")
	again := t.collect(p, "s", "t.a")
	t.publish(p, "t.a", "seen")
	t.expect(again, "seen")
	if len(old) > 0 {
		t.Error("the old handler was called")
	}
}
