package chain_test

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/probes"
)

type (
	event  = chain.Event[int]
	link   = chain.Link[int]
	plugin = chain.Plugin[int]
	feed   = chain.Feed[int]
)

// script is a source that does what the test sends it. An error ends its stream.
type script chan func(context.Context, *feed) error

func (s script) Stream(ctx context.Context, f *feed) error {
	for {
		select {
		case step := <-s:
			if err := step(ctx, f); err != nil {
				return err
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// send emits ints, raises commands and fails with errors, and lets the chain settle.
func (s script) send(items ...any) {
	s <- func(ctx context.Context, f *feed) error {
		for _, item := range items {
			switch item := item.(type) {
			case chain.Command:
				f.Raise(item)
			case error:
				return item
			case int:
				if err := f.Emit(ctx, item); err != nil {
					return err
				}
			}
		}
		return nil
	}
	synctest.Wait()
}

// emit does not wait for the chain, and reports the payload if it is accepted.
func (s script) emit(payload int, accepted chan<- int) {
	s <- func(ctx context.Context, f *feed) error {
		err := f.Emit(ctx, payload)
		if err == nil {
			accepted <- payload
		}
		return err
	}
}

// tape records what reaches its position.
type tape struct {
	mu     sync.Mutex
	events []event
}

func (r *tape) plugin(name string) plugin {
	return plugin{Name: name, Handle: func(e event, l *link) {
		r.add(e)
		l.Next(e)
	}}
}

func (r *tape) add(e event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, e)
}

func (r *tape) all() []event {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.events)
}

// expect compares with words such as "connected", "3" and "4-filter", which was dropped.
func (r *tape) expect(t *testing.T, want string) {
	t.Helper()
	var words []string
	for _, e := range r.all() {
		word := string(e.Command)
		if word == "" {
			word = fmt.Sprint(e.Payload)
		}
		words = append(words, strings.TrimSuffix(word+"-"+e.DroppedBy, "-"))
	}
	if got := strings.Join(words, " "); got != want {
		t.Errorf("saw  %s\nwant %s", got, want)
	}
}

// relay hands events on from a goroutine of its own.
func relay(name string, inbox int, handle func(event, *link)) plugin {
	return plugin{Name: name, Inbox: inbox, Run: func(l *link) error {
		for {
			select {
			case e := <-l.Inbox():
				handle(e, l)
			case <-l.Asked():
				for e := range l.Rest() {
					handle(e, l)
				}
				return nil
			}
		}
	}}
}

func pass(e event, l *link) { l.Next(e) }

type failer interface {
	Helper()
	Fatal(...any)
}

func start(t failer, config chain.Config, source chain.Source[int], plugins ...plugin) *lifecycle.Controller {
	t.Helper()
	c := lifecycle.NewController(lifecycle.WithLogger(slog.New(slog.DiscardHandler)))
	ch, err := chain.New("chain", config, c.Probes(), source, plugins...)
	must(t, err)
	must(t, c.Register("chain", ch))
	must(t, c.Start(context.Background()))
	return c
}

func stop(t failer, c *lifecycle.Controller) {
	t.Helper()
	must(t, c.Stop(context.Background()))
}

func must(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// expectDown checks which checks fail the probe.
func expectDown(t *testing.T, c *lifecycle.Controller, kind probes.Kind, want ...string) {
	t.Helper()
	var got []string
	for _, p := range c.Probes().Report(kind).Problems {
		if p.Status == probes.Down {
			got = append(got, p.Name)
		}
	}
	if !slices.Equal(got, want) {
		t.Errorf("%v fails on %v, want %v", kind, got, want)
	}
}

func expectError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("the error is %v, want one with %q", err, part)
		}
	}
}

// on2 returns a handler that calls f before it passes on the event whose payload is 2.
func on2(f func()) func(event, *link) {
	return func(e event, l *link) {
		if e.Payload == 2 {
			f()
		}
		l.Next(e)
	}
}
