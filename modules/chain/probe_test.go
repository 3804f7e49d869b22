package chain_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/probes"
)

func TestReadinessNeedsBothAConnectionAndWarmth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := make(script)
		c := start(t, chain.Config{}, source)
		expectDown(t, c, probes.Readiness, "chain/connected", "chain/warm")
		for _, step := range []struct {
			send any
			down []string
		}{
			{chain.Swept, []string{"chain/connected"}},
			{chain.Connected, nil},
			{chain.Cold, []string{"chain/warm"}},
			{chain.Swept, nil},
			{errLost, []string{"chain/connected", "chain/warm"}},
			{chain.Connected, []string{"chain/warm"}},
			{chain.Swept, nil},
		} {
			source.send(step.send)
			time.Sleep(time.Hour)
			expectDown(t, c, probes.Readiness, step.down...)
			expectDown(t, c, probes.Liveness)
		}
		must(t, c.Restart(t.Context(), "chain"))
		expectDown(t, c, probes.Readiness, "chain/connected", "chain/warm")
		stop(t, c)
	})
}

func TestSilenceFailsLivenessOnlyWhileConnected(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := make(script)
		c := start(t, chain.Config{Silence: time.Second}, source)
		after := func(d time.Duration, down ...string) {
			t.Helper()
			time.Sleep(d)
			synctest.Wait()
			expectDown(t, c, probes.Liveness, down...)
		}
		after(time.Hour)
		source.send(chain.Connected)
		after(999 * time.Millisecond)
		after(time.Millisecond, "chain/silence")
		source.send(1)
		after(999 * time.Millisecond)
		source.send(2)
		after(999 * time.Millisecond)
		after(time.Millisecond, "chain/silence")
		source.send(errLost)
		after(0)
		source.send(3) // a straggler does not start the clock
		after(time.Hour)
		stop(t, c)
	})
}

func TestHealthIsJudgedAtTheProbesPosition(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, probeFirst := range []bool{true, false} {
			source, plugins := make(script), []plugin{deaf("deaf"), chain.Probe[int]()}
			if probeFirst {
				plugins[0], plugins[1] = plugins[1], plugins[0]
			}
			c := start(t, chain.Config{}, source, plugins...)
			source.send(chain.Connected, chain.Swept)
			if ready := c.Probes().Report(probes.Readiness).Passes(); ready != probeFirst {
				t.Errorf("ready is %v, with the probe first %v", ready, probeFirst)
			}
			stop(t, c)
		}
	})
}

// withFive runs f as the source of five synchronous plugins and the probe.
func withFive(tb testing.TB, f func(context.Context, *feed)) {
	var plugins []plugin
	handled := 0
	for i := range 5 {
		plugins = append(plugins, plugin{Name: fmt.Sprint("plugin", i), Handle: func(e event, l *link) {
			handled++
			l.Next(e)
		}})
	}
	source := make(script)
	c := start(tb, chain.Config{Silence: time.Minute}, source, append(plugins, chain.Probe[int]())...)
	feeds := make(chan *feed)
	source <- func(_ context.Context, f *feed) error {
		f.Raise(chain.Connected)
		feeds <- f
		return nil
	}
	f(tb.Context(), <-feeds)
	stop(tb, c)
	if handled < 5*3 {
		tb.Errorf("the plugins handled %d events", handled)
	}
}

func TestNeitherPayloadsNorCommandsAllocate(t *testing.T) {
	withFive(t, func(ctx context.Context, f *feed) {
		allocs := testing.AllocsPerRun(1000, func() {
			f.Raise(chain.Swept)
			must(t, f.Emit(ctx, 1))
			f.Raise(chain.Disconnected)
			f.Raise(chain.Connected)
		})
		if allocs != 0 {
			t.Errorf("%v allocations", allocs)
		}
	})
}

func BenchmarkFivePluginsAndTheProbe(b *testing.B) {
	withFive(b, func(ctx context.Context, f *feed) {
		b.ReportAllocs()
		for b.Loop() {
			if err := f.Emit(ctx, 1); err != nil {
				b.Fatal(err)
			}
		}
	})
}

func TestSilenceFailsLivenessOnlyWhileTheFarEndAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var frozen atomic.Bool
		source, release := make(script), make(chan struct{})
		c := start(t, chain.Config{Silence: time.Second}, source, plugin{Name: "hangs", Handle: func(e event, l *link) {
			if e.Payload == 2 {
				<-release
			}
			l.Next(e)
		}})
		source <- func(_ context.Context, f *feed) error {
			f.SetPing(func(ctx context.Context) error {
				if frozen.Load() {
					<-ctx.Done()
				}
				return ctx.Err()
			})
			return nil
		}
		source.send(chain.Connected)
		throughout := func(down ...string) {
			t.Helper()
			for range 100 {
				time.Sleep(100 * time.Millisecond)
				expectDown(t, c, probes.Liveness, down...)
			}
		}
		frozen.Store(true)
		throughout()

		frozen.Store(false)
		time.Sleep(5 * time.Second)
		throughout("chain/silence")
		source.send(1)
		expectDown(t, c, probes.Liveness)

		source.send(2) // the source is stuck in Emit, and the chain is to blame
		time.Sleep(time.Second)
		throughout("chain/silence")
		close(release)
		stop(t, c)
	})
}
