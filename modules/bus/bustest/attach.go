package bustest

import (
	"context"
	"errors"
	"slices"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
)

func setFollowsKeys(t *testCase) {
	p := t.start()
	got := make(chan bus.Message, 8)
	tenants := p.Set("tenant", func(key string) (string, bus.Handler) { return "t." + key, into(got) })
	t.collect(p, "bystander", "t.other")
	t.must(tenants.Sync(t.ctx, []string{"a", "b"}))
	if err := tenants.Sync(t.ctx, []string{"b", "*", "c", "c", "x.y"}); !errors.Is(err, bus.ErrInvalid) {
		t.Errorf("keys that are not one token got %v", err)
	}
	t.must(errors.Join(tenants.Add(t.ctx, "c"), tenants.Add(t.ctx, "d"), tenants.Remove(t.ctx, "b"), tenants.Remove(t.ctx, "b")))
	var names []string
	for _, s := range p.Status().Listed {
		names = append(names, s.Name)
	}
	slices.Sort(names)
	if !slices.Equal(names, []string{"bystander", "tenant/c", "tenant/d"}) {
		t.Errorf("attached: %v", names)
	}
	for _, key := range []string{"a", "b", "c"} {
		t.publish(p, "t."+key, key)
	}
	t.expect(got, "c")
}

func consume(t *testCase) {
	p := t.start()
	got, opened := make(chan bus.Message, 1), make(chan bool, 1)
	run := func(ctx context.Context) <-chan error {
		result := lifecycle.Go(func() error { return p.Consume(ctx, "own", "t.a", into(got), func() { opened <- true }) })
		receive(t, opened)
		t.publish(p, "t.a", "1")
		t.expect(got, "1")
		return result
	}
	ctx, cancel := context.WithCancel(t.ctx)
	result := run(ctx)
	cancel()
	t.must(receive(t, result))

	result = run(t.ctx)
	t.must(p.controller.Restart(t.ctx, "bus"))
	if err := receive(t, result); !errors.Is(err, lifecycle.ErrUnavailable) {
		t.Errorf("got %v, want ErrUnavailable", err)
	}
}

func listen(t *testCase) {
	p := t.start()
	t.publish(p, "t.a", "before")
	l, err := p.Listen(t.ctx, "t.*")
	t.must(err)
	defer l.Close()
	t.publish(p, "t.a", numbers(3)...)
	for _, want := range numbers(3) {
		if m, err := l.Next(t.ctx); err != nil || string(m.Data) != want || m.ReplyTo != "" {
			t.Fatalf("got %+v, %v; want %q", m, err, want)
		}
	}
	l.Close()
	if _, err := l.Next(t.ctx); !errors.Is(err, lifecycle.ErrStopped) {
		t.Errorf("after Close: %v", err)
	}
}
