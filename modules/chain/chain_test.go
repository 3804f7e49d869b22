package chain_test

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/probes"
)

var errLost = errors.New("lost")

func TestEveryEventCarriesTheState(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, seen := make(script), &tape{}
		c := start(t, chain.Config{}, source, seen.plugin("tape"))
		source.send(1, chain.Connected, chain.Connected, 2, chain.Swept, 3, chain.Cold, 4, chain.Swept, errLost)
		stop(t, c)

		open, warm := chain.State{Connected: true}, chain.State{Connected: true, Warm: true}
		want := []event{
			{Payload: 1}, {Command: chain.Connected, State: open}, {Payload: 2, State: open},
			{Command: chain.Swept, State: warm}, {Payload: 3, State: warm},
			{Command: chain.Cold, State: open}, {Payload: 4, State: open},
			{Command: chain.Swept, State: warm}, {Command: chain.Disconnected, Cause: errLost},
		}
		if got := seen.all(); !slices.Equal(got, want) {
			t.Errorf("saw  %+v\nwant %+v", got, want)
		}
	})
}

func TestADroppedEventTravelsWithTheNameOfWhoDroppedItFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, seen := make(script), &tape{}
		even := plugin{Name: "even", Handle: func(e event, l *link) {
			if e.Payload%2 == 0 {
				l.Drop(e)
			} else {
				l.Next(e)
			}
		}}
		forgetful := plugin{Name: "forgetful", Handle: func(e event, l *link) {
			if e.Payload == 1 {
				l.Next(e)
			}
		}}
		c := start(t, chain.Config{}, source, even, forgetful, seen.plugin("tape"))
		source.send(1, 2, 3)
		stop(t, c)
		seen.expect(t, "1 2-even 3-forgetful")
	})
}

func TestACommandEntersAtTheHeadRightAfterItsCause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, before, after := make(script), &tape{}, &tape{}
		raiser := plugin{Name: "raiser", Handle: func(e event, l *link) {
			if e.Payload == 2 {
				l.Raise("index/ready")
				l.Raise("index/set")
			} else if e.Command == "index/ready" {
				l.Raise("index/go")
			}
			l.Next(e)
		}}
		c := start(t, chain.Config{}, source, before.plugin("before"), raiser, after.plugin("after"))
		source.send(1, 2, 3)
		stop(t, c)
		before.expect(t, "1 2 index/ready index/set index/go 3")
		after.expect(t, "1 2 index/ready index/set index/go 3")
	})
}

func TestRaisingFromBehindAFullInboxDoesNotDeadlock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, seen := make(script), &tape{}
		c := start(t, chain.Config{}, source, relay("echo", 1, func(e event, l *link) {
			for i := 0; e.Live() && i < 10; i++ {
				l.Raise("echo")
			}
			l.Next(e)
		}), seen.plugin("tape"))
		source.send(slices.Repeat([]any{1}, 100)...)
		if n := len(seen.all()); n != 1100 {
			t.Errorf("%d events came through, want 1100", n)
		}
		stop(t, c)
	})
}

func TestAFloodOfCommandsFailsTheChainByName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := make(script)
		c := start(t, chain.Config{}, source, plugin{Name: "flood", Handle: func(e event, l *link) {
			for i := 0; e.Live() && i < 70_000; i++ {
				l.Raise("more")
			}
		}})
		source.send(1)
		expectError(t, errors.New(c.Status().Services[0].LastError), "plugin flood", "65536 commands")
		stop(t, c)
	})
}

func TestAFullInboxHoldsTheSourceBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, entered, release := make(script), &tape{}, make(chan struct{})
		c := start(t, chain.Config{}, source, entered.plugin("tape"), relay("slow", 2, func(event, *link) { <-release }))
		source.send(1, 2, 3, 4, 5, 6)
		entered.expect(t, "1 2 3 4") // one in hand, two in the inbox, one waiting
		close(release)
		synctest.Wait()
		entered.expect(t, "1 2 3 4 5 6")
		stop(t, c)
	})
}

func TestTheSourceRetriesForEverAndOnlyAnOpenStreamResetsItsBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var attempts []time.Time
		done := make(chan struct{})
		c := start(t, chain.Config{}, chain.SourceFunc[int](func(ctx context.Context, f *feed) error {
			attempts = append(attempts, time.Now())
			switch len(attempts) {
			case 20:
				time.Sleep(time.Minute) // a slow refusal is no success
			case 30:
				f.Raise(chain.Connected)
			case 32:
				close(done)
				<-ctx.Done()
			}
			return nil
		}))
		<-done
		for after, want := range map[int]time.Duration{1: 100, 2: 200, 3: 400, 19: 5000, 21: 5000, 29: 5000, 30: 100, 31: 200} {
			want *= time.Millisecond
			if got := attempts[after].Sub(attempts[after-1]); got > want || got < want*4/5 {
				t.Errorf("waited %v after attempt %d, want about %v", got, after, want)
			}
		}
		if s := c.Status().Services[0]; s.State != lifecycle.Up || s.Generation != 1 || s.Phase != lifecycle.Workers {
			t.Errorf("the chain is %+v", s)
		}
		stop(t, c)
	})
}

func TestASourceThatRunsOutOfRetriesEndsTheProgram(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := start(t, chain.Config{Retry: chain.Retry{Limit: 2}}, chain.SourceFunc[int](func(context.Context, *feed) error { return errLost }))
		if outcome := c.Wait(); !errors.Is(outcome.Failure, errLost) {
			t.Errorf("the outcome is %v", outcome.Err())
		}
	})
}

func TestASourceThatPanicsIsDisconnectedAndItsFeedRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, seen := make(script), &tape{}
		c := start(t, chain.Config{}, source, seen.plugin("tape"))
		kept := make(chan *feed, 1)
		source <- func(_ context.Context, f *feed) error {
			kept <- f
			f.Raise(chain.Connected)
			panic("boom")
		}
		source.send(chain.Connected, 1)
		old := <-kept
		old.Raise(chain.Swept)
		if err := old.Emit(t.Context(), 2); !errors.Is(err, lifecycle.ErrStopped) {
			t.Errorf("an old feed gave %v", err)
		}
		stop(t, c)
		seen.expect(t, "connected disconnected connected 1 disconnected")
	})
}

func TestAPluginThatFailsIsNamedAndTheChainRestarts(t *testing.T) {
	for reason, bad := range map[string]plugin{
		"panic: boom":           {Handle: on2(func() { panic("boom") })},
		"called runtime.Goexit": {Handle: on2(runtime.Goexit)},
		"returned before it was asked": {Run: func(l *link) error {
			for {
				select {
				case e := <-l.Inbox():
					if e.Payload == 2 {
						l.Drop(e)
						return nil
					}
					l.Next(e)
				case <-l.Asked():
					return nil
				}
			}
		}},
	} {
		t.Run(reason, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				source, seen := make(script), &tape{}
				bad.Name = "bad"
				c := start(t, chain.Config{}, source, bad, seen.plugin("tape"))
				source.send(1, 2)
				expectError(t, errors.New(c.Status().Services[0].LastError), "plugin bad: "+reason)
				source.send(3)
				stop(t, c)
				seen.expect(t, "1 2-bad 3")
			})
		})
	}
}

func TestASweepThatAPluginSpoiledDoesNotWarmTheChain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, seen := make(script), &tape{}
		doubter := plugin{Name: "doubter", Handle: func(e event, l *link) {
			if e.Payload == 2 {
				l.Raise(chain.Cold)
			}
			l.Next(e)
		}}
		c := start(t, chain.Config{}, source, doubter, seen.plugin("tape"))
		source <- func(_ context.Context, f *feed) error { f.Cooled(); return nil }
		source.send(chain.Connected, 1, 2, 3, chain.Swept)
		source <- func(_ context.Context, f *feed) error { <-f.Cooled(); return nil }
		source.send(chain.Cold, 1, chain.Swept)
		stop(t, c)
		seen.expect(t, "connected 1 2 cold 3 cold 1 swept disconnected")
	})
}

func TestNewSaysWhatIsWrong(t *testing.T) {
	run, ok := func(*link) error { return nil }, plugin{Name: "a", Handle: pass}
	for want, plugins := range map[string][]plugin{
		"needs a Name":                {{Handle: pass}},
		`plugin 2 ("b"): it needs`:    {ok, {Name: "b"}},
		"either Handle or Run":        {{Name: "a", Handle: pass, Run: run}},
		"only Handle goes with Drain": {{Name: "a", Run: run, Drain: func(*link) {}}},
		"only Run has an Inbox":       {{Name: "a", Handle: pass, Inbox: 1}},
		`two plugins named "a"`:       {ok, ok},
		`two plugins named "probe"`:   {chain.Probe[int](), chain.Probe[int]()},
	} {
		_, err := chain.New("chain", chain.Config{}, probes.NewRegistry(), make(script), plugins...)
		expectError(t, err, want)
	}
	for want, config := range map[string]chain.Config{
		"pods.silence":       {Silence: -1},
		"pods.retry.initial": {Retry: chain.Retry{Initial: -1}},
		"pods.retry.max":     {Retry: chain.Retry{Max: time.Millisecond}},
		"pods.retry.limit":   {Retry: chain.Retry{Limit: -1}},
	} {
		_, err := chain.New("pods", config, probes.NewRegistry(), make(script))
		expectError(t, err, want)
	}
	_, err := chain.New[int]("chain", chain.Config{}, probes.NewRegistry(), nil)
	expectError(t, err, "a source")
}
