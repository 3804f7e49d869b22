package chain_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/probes"
)

var quiet = fx.Options(kernel.Module, fx.NopLogger, kernel.Set("log.level", "error"))

func TestTwoChainsHaveTheirOwnPluginsKeysChecksAndCounters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pods, nodes, seen, metrics := make(script), make(script), &tape{}, prometheus.NewRegistry()
		digit := func(n int) plugin {
			return plugin{Name: fmt.Sprint("digit", n), Handle: func(e event, l *link) {
				e.Payload = e.Payload*10 + n
				l.Next(e)
			}}
		}
		var c *lifecycle.Controller
		app := fxtest.New(t, quiet, fx.Populate(&c), fx.Supply(seen), kernel.Set("nodes.silence", "1s"),
			fx.Provide(func() prometheus.Registerer { return metrics }),
			chain.Module[int](pods, digit(1), func() plugin { return digit(2) }, digit(3), func(r *tape) plugin { return r.plugin("tape") }),
			chain.Named[int]("nodes", func() (script, error) { return nodes, nil }, plugin{Name: "sink", Handle: func(event, *link) {}}),
		).RequireStart()
		defer app.RequireStop()
		pods.send(9, chain.Connected, chain.Swept)
		nodes.send(chain.Connected, 1)
		time.Sleep(2 * time.Second)
		seen.expect(t, "9123 connected swept")
		expectDown(t, c, probes.Readiness, "nodes/warm")
		expectDown(t, c, probes.Liveness, "nodes/silence")

		must(t, c.Restart(t.Context(), "nodes"))
		families, err := metrics.Gather()
		must(t, err)
		var counted []string
		for _, family := range families {
			for _, m := range family.GetMetric() {
				if n := m.GetCounter().GetValue(); n > 0 {
					counted = append(counted, fmt.Sprint(family.GetName(), " ", m.GetLabel()[0].GetValue(), " ", n))
				}
			}
		}
		want := []string{"keelson_chain_dropped_total nodes 3", "keelson_chain_events_total chain 3", "keelson_chain_events_total nodes 3"}
		if !slices.Equal(counted, want) {
			t.Errorf("counted %q, want %q", counted, want)
		}
	})
}

func TestAReloadRestartsTheChainWithItsNewKeys(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := make(script)
		app := kerneltest.Start(t, chain.Module[int](source))
		app.Set("chain.silence", "1s")
		source.send(chain.Connected)
		time.Sleep(2 * time.Second)
		expectDown(t, app.Controller, probes.Liveness, "chain/silence")
	})
}

func TestTheChainIsRestartable(t *testing.T) {
	source, arrived := make(script), make(chan int, 1)
	report := relay("report", 1, func(e event, l *link) {
		arrived <- e.Payload
		l.Next(e)
	})
	app := kerneltest.Start(t, chain.Module[int](source, report, hoarder("hoarder"), deaf("deaf")))
	app.Restartable("chain", kerneltest.Exercise(func(context.Context) error {
		source.emit(7, make(chan int, 1))
		if got := <-arrived; got != 7 {
			return fmt.Errorf("%d arrived", got)
		}
		return nil
	}))
}

func TestWiringErrorsNameThePart(t *testing.T) {
	for want, option := range map[string]fx.Option{
		"chain: the source": chain.Module[string](make(script)),
		"chain: plugin 2":   chain.Module[int](make(script), chain.Probe[int], chain.Probe[string]),
		"chain: plugin 1":   chain.Module[int](make(script), nil),
		"pods.silence":      fx.Options(chain.Named[int]("pods", make(script)), kernel.Set("pods.silence", "-1s")),
	} {
		expectError(t, fx.New(quiet, option).Err(), want)
	}
}
