package chain_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/probes"
)

// hoarder holds every payload until it is asked to drain.
func hoarder(name string) plugin {
	var held []event
	return plugin{
		Name: name,
		Handle: func(e event, l *link) {
			if e.Command != "" {
				l.Next(e)
				return
			}
			held = append(held, e)
		},
		Drain: func(l *link) {
			for _, e := range held {
				l.Next(e)
			}
			held = nil
		},
	}
}

// deaf reads nothing until it is asked to drain.
func deaf(name string) plugin {
	return plugin{Name: name, Inbox: 1, Run: func(l *link) error {
		<-l.Asked()
		for e := range l.Rest() {
			l.Next(e)
		}
		return nil
	}}
}

func TestTheQuestionArrivesInOrderWhateverTheInboxesHold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, seen := make(script), &tape{}
		c := start(t, chain.Config{}, source, hoarder("a"), deaf("b"), deaf("c"), hoarder("d"), seen.plugin("tape"))
		source.send(1, 2, 3, chain.Connected, chain.Swept) // the source is now blocked on b
		began := time.Now()
		stop(t, c)
		seen.expect(t, "connected swept disconnected 1 2 3")
		if took := time.Since(began); took > 0 {
			t.Errorf("the stop waited %v", took)
		}
	})
}

func TestWhatAPluginLeavesInItsInboxTravelsAsDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, seen := make(script), &tape{}
		idle := plugin{Name: "idle", Run: func(l *link) error { <-l.Asked(); return l.Context().Err() }}
		c := start(t, chain.Config{}, source, idle, seen.plugin("tape"))
		source.send(1, 2)
		stop(t, c)
		seen.expect(t, "1-idle 2-idle")
	})
}

func TestACommandRaisedWhileDrainingStillEnters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, last := &tape{}, &tape{}
		saver := plugin{Name: "saver", Handle: pass, Drain: func(l *link) { l.Raise("saver/saved") }}
		c := start(t, chain.Config{}, make(script), first.plugin("first"), deaf("before"), saver, deaf("after"), last.plugin("last"))
		stop(t, c)
		first.expect(t, "saver/saved")
		last.expect(t, "saver/saved")
	})
}

func TestOneThatDoesNotAnswerIsNamedAndTheRestAreAsked(t *testing.T) {
	for name, test := range map[string]struct {
		plugins func(hang func()) []plugin
		want    string
	}{
		"in Run": {func(hang func()) []plugin { return []plugin{relay("stuck", 1, on2(hang))} }, "1 3-stuck"},
		"in Drain": {func(hang func()) []plugin {
			return []plugin{{Name: "stuck", Handle: pass, Drain: func(*link) { hang() }}}
		}, "1 2 3"},
		"in Handle, under the source": {func(hang func()) []plugin {
			return []plugin{{Name: "holder", Handle: pass, Drain: func(*link) {}}, {Name: "stuck", Handle: on2(hang)}}
		}, "1"},
		"in Handle, under another's Run": {func(hang func()) []plugin {
			return []plugin{relay("innocent", 1, pass), {Name: "stuck", Handle: on2(hang)}}
		}, "1"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				source, seen, release := make(script), &tape{}, make(chan struct{})
				plugins := append(test.plugins(func() { <-release }), hoarder("later"), seen.plugin("tape"))
				c := start(t, chain.Config{}, source, plugins...)
				source.send(1, 2, 3)
				err := c.Stop(t.Context())
				if e, ok := errors.AsType[*chain.UnansweredError](err); !ok || e.Plugin != "stuck" || strings.Count(err.Error(), "did not answer") != 1 {
					t.Errorf("the stop gave %v", err)
				}
				if state := c.Status().Services[0].State; state != lifecycle.Stopped {
					t.Errorf("the chain is %v", state)
				}
				close(release)
				synctest.Wait()
				seen.expect(t, test.want)
			})
		})
	}
}

func TestASourceThatDoesNotEndIsNamedAndDisconnected(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, seen, release := make(script), &tape{}, make(chan struct{})
		defer close(release)
		c := start(t, chain.Config{}, source, hoarder("a"), seen.plugin("tape"))
		source.send(chain.Connected, 1)
		source <- func(context.Context, *feed) error { <-release; return nil }
		expectError(t, c.Stop(t.Context()), "the source did not end")
		seen.expect(t, "connected disconnected 1")
	})
}

func TestNoSecondCopyStartsBesideAStuckPlugin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, seen, release := make(script), &tape{}, make(chan struct{})
		c := start(t, chain.Config{}, source, relay("stuck", 1, func(e event, l *link) {
			if e.Payload == 1 {
				<-release
			}
			l.Next(e)
		}), seen.plugin("tape"))
		source.send(1)
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		expectError(t, c.Restart(ctx, "chain"), "not up again")
		expectError(t, errors.New(c.Status().Services[0].LastError), "plugin stuck is still running")
		close(release)
		source.send(2)
		stop(t, c)
		seen.expect(t, "2")
	})
}

func TestASourceCanHandOverItsLastAsItStopsButNotForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		seen, entered := &tape{}, 0
		c := start(t, chain.Config{}, chain.SourceFunc[int](func(ctx context.Context, f *feed) error {
			<-ctx.Done()
			for last := lifecycle.StopContext(ctx); f.Emit(last, entered) == nil; {
				entered++
			}
			return nil
		}), deaf("deaf"), seen.plugin("tape"))
		synctest.Wait()
		stop(t, c)
		if got := len(seen.all()); got != entered || got != 1+65536 {
			t.Errorf("%d entered and %d came through", entered, got)
		}
	})
}

func TestProbesAnswerWhileTheChainDrains(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := make(script)
		slow := relay("slow", 1, func(e event, l *link) {
			if e.Command == chain.Disconnected {
				time.Sleep(10 * time.Second)
			}
			l.Next(e)
		})
		c := start(t, chain.Config{Silence: time.Second}, source, slow)
		source.send(chain.Connected, chain.Swept)
		restarted := lifecycle.Go(func() error { return c.Restart(t.Context(), "chain") })
		time.Sleep(5 * time.Second)
		expectDown(t, c, probes.Liveness)
		if c.Probes().Report(probes.Readiness).Passes() {
			t.Error("ready while draining")
		}
		must(t, <-restarted)
		stop(t, c)
	})
}
