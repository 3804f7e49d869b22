package kernel_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

func TestIfTheSecondReaderDoesNotWorkBothReturnToTheOldValues(t *testing.T) {
	for reason, behave := range map[string]behavior{
		"boom":                            fails,
		"second failed on the new values": failsAfter(50 * time.Millisecond),
		"it was not working after 20s":    hangs,
		"unlucky":                         func(context.Context, shopConfig, func()) error { panic("unlucky") },
	} {
		reloadTest(t, func(t *testing.T, r *reloadRig) {
			oneRestart := lifecycle.Restart(lifecycle.Policy{Initial: time.Second, Limit: 1})
			r.start(r.reader("first", comesUp), r.reader("second", on("bad", behave), inWorkers, oneRestart))
			for range 3 { // each request tries the values again, and none spends a restart
				expectError(t, r.reload("shop: {word: bad}\n"), reason)
				r.expectStarts("first:bad second:bad first:one second:one")
			}
			r.edit("app.yaml", "shop: {word: bad} # only a comment\n")
			r.pass(time.Hour)
			r.expectStarts("")
			r.expectHealth(reason)
			expect(t, r.live.Current().Word, "one")
			expect(t, r.reloader.Status().RefusedChanges[0].To, "bad")
			expect(t, r.wasUnready.Load(), false)
		})
	}
}

func TestAReaderWhoseCheckStopsPassingRefusesTheValues(t *testing.T) {
	reloadTest(t, func(t *testing.T, r *reloadRig) {
		ping := lifecycle.Checks(probes.Check{Name: "ping", Run: func(context.Context) error {
			if r.live.Current().Word == "bad" {
				return errBoom
			}
			return nil
		}})
		r.start(r.reader("db", comesUp, ping))
		expectError(t, r.reload("{shop.word: bad, reload.timeout: 3s}"), "boom (see reload.timeout)")
		r.expectStarts("db:bad db:one")
		expect(t, r.wasUnready.Load(), false)
	})
}

// Every replica sees a change at about the same moment, so none may turn unready for it.
func TestAReplicaStaysReadyWhileASlowServiceRestarts(t *testing.T) {
	reloadTest(t, func(t *testing.T, r *reloadRig) {
		r.start(r.reader("slow", comesUpAfter(10*time.Second)))
		r.edit("app.yaml", "shop: {word: two}")
		expect(t, r.controller.Probes().Report(probes.Readiness).Status, probes.Degraded)
		settled := r.live.Settled()
		select {
		case <-settled:
			t.Error("the values are settled before their reader is up")
		default:
		}
		<-settled
		r.expectStarts("slow:two")
		expect(t, r.wasUnready.Load(), false)

		r.must(r.controller.Fail("slow", errBoom))
		r.pass(time.Second)
		expect(t, r.wasUnready.Load(), true)
	})
}

func TestAReplicaStaysReadyForALimitedTimeWhileItsChecksRecover(t *testing.T) {
	for warmUp, turnsUnready := range map[time.Duration]bool{10 * time.Second: false, time.Minute: true} {
		reloadTest(t, func(t *testing.T, r *reloadRig) {
			var warm *probes.Gate
			r.start(r.reader("cache", on("two", func(_ context.Context, _ shopConfig, ready func()) error {
				warm.Close("cold")
				time.AfterFunc(warmUp, warm.Open)
				ready()
				return nil
			})), fx.Invoke(func(registry *probes.Registry) (err error) {
				warm, err = registry.Gate("warm", probes.Readiness)
				warm.Open()
				return err
			}))
			r.must(r.reload("shop.word: two"))
			r.pass(warmUp + time.Second)
			expect(t, r.wasUnready.Load(), turnsUnready)
			warm.Close("a later problem")
			expect(t, r.controller.Probes().Report(probes.Readiness).Passes(), false)
		})
	}
}

func comesUpAfter(d time.Duration) behavior {
	return func(ctx context.Context, _ shopConfig, ready func()) error {
		select {
		case <-time.After(d):
			ready()
		case <-ctx.Done():
		}
		return nil
	}
}

func TestRefusedValuesAreTriedAgainOnlyWhileTheLastGoodOnesFail(t *testing.T) {
	for name, rejected := range map[string]behavior{"it fails": fails, "it hangs": hangs, "it fails later": failsAfter(100 * time.Millisecond)} {
		t.Run(name, func(t *testing.T) {
			reloadTest(t, func(t *testing.T, r *reloadRig) {
				var accepted atomic.Value // the word that the database takes
				accepted.Store("one")
				r.start(r.reader("db", func(ctx context.Context, c shopConfig, ready func()) error {
					if c.Word != accepted.Load() {
						return rejected(ctx, c, ready)
					}
					return comesUp(ctx, c, ready)
				}))
				expectError(t, r.reload("shop: {word: two}"), "db failed on the new values")
				r.takeStarts()

				r.must(r.controller.Fail("db", errBoom))
				r.pass(time.Hour)
				r.expectStarts("db:one")

				accepted.Store("two")
				r.must(r.controller.Fail("db", errBoom))
				r.pass(5 * time.Second)
				if starts := r.takeStarts(); !strings.HasPrefix(starts, "db:one") || !strings.HasSuffix(starts, "db:two") {
					t.Errorf("the generations are %q", starts)
				}
				r.expectHealth("")
			})
		})
	}
}

func TestValuesThatAreRefusedDuringAnOutageAreTriedWithBackoffUntilItEnds(t *testing.T) {
	reloadTest(t, func(t *testing.T, r *reloadRig) {
		var away atomic.Bool
		r.start(r.reader("db", func(ctx context.Context, c shopConfig, ready func()) error {
			if away.Load() {
				return lifecycle.ErrUnavailable
			}
			return comesUp(ctx, c, ready)
		}))
		away.Store(true)
		r.must(r.controller.Fail("db", errBoom))
		r.pass(time.Second)
		expectError(t, r.reload("shop: {word: two}"), "db failed on the new values")
		r.pass(10 * time.Minute)
		if tries := r.reloader.Status().Refused; tries < 10 || tries > 40 {
			t.Errorf("the values were tried %d times", tries)
		}
		expect(t, strings.Count(r.log(), "the new configuration was refused"), 1)
		away.Store(false)
		r.pass(time.Minute)
		expect(t, r.live.Current().Word, "two")
		r.expectHealth("")
	})
}

func TestValuesOnWhichAServiceKeepsFailingLaterAreTakenBack(t *testing.T) {
	reloadTest(t, func(t *testing.T, r *reloadRig) {
		r.start(r.reader("first", comesUp), r.reader("second", on("bad", failsAfter(time.Second)), inWorkers))
		r.must(r.reload("{shop.word: bad, log.level: debug}"))
		r.pass(time.Hour)
		if starts := r.takeStarts(); !strings.HasSuffix(starts, "first:one second:one") {
			t.Errorf("the generations are %q", starts)
		}
		r.expectHealth("second came up on the new values, and then failed 3 times")
		expect(t, r.level.String(), "info")
	})
}

func TestRequestsDuringAReloadShareTheNextOne(t *testing.T) {
	reloadTest(t, func(t *testing.T, r *reloadRig) {
		r.start(r.reader("a", comesUpAfter(100*time.Millisecond)))
		r.write("app.yaml", "shop: {word: two}")
		changed := r.reloader.Changed()
		r.reloader.Request()
		<-changed
		r.pass(time.Millisecond)
		var callers sync.WaitGroup
		for _, word := range []string{"three", "four", "five"} {
			r.write("app.yaml", "shop.word: "+word)
			callers.Go(func() { expect(t, r.reloader.Reload(t.Context()), nil) })
		}
		callers.Wait()
		r.expectStarts("a:two a:five")
		expect(t, r.reloader.Status().Finished, 2)
	})
}

func TestAValueThatAServiceHangsOnCanBeMendedAtOnce(t *testing.T) {
	for text, want := range map[string]string{"shop.word: two": "two", "shop.word: one": "one", "shop.size: -1": "one"} {
		reloadTest(t, func(_ *testing.T, r *reloadRig) {
			r.start(r.reader("first", comesUp), r.reader("second", on("bad", hangs), inWorkers))
			r.edit("app.yaml", "shop.word: bad")
			r.edit("app.yaml", text)
			r.expectStarts("first:bad second:bad first:" + want + " second:" + want)
		})
	}
}

func TestAStopWinsOverAReload(t *testing.T) {
	reloadTest(t, func(t *testing.T, r *reloadRig) {
		r.start(r.reader("first", on("bad", hangs)), r.reader("second", comesUp, inWorkers), kernel.Set("stop.drain-delay", "1s"))
		r.write("app.yaml", "shop.word: bad")
		reload := func() error { return r.reloader.Reload(context.Background()) }
		running := lifecycle.Go(reload)
		r.pass(time.Second)
		waiting := lifecycle.Go(reload)
		r.pass(time.Second)
		began := time.Now()
		r.must(r.app.Stop(t.Context()))
		if took := time.Since(began); took > 2*time.Second {
			t.Errorf("the stop took %v", took)
		}
		for _, err := range []error{<-running, <-waiting, reload()} {
			expect(t, errors.Is(err, lifecycle.ErrStopped), true)
		}
		r.expectStarts("first:bad")
		expect(t, r.reloader.Status().Refusal, "")
	})
}
