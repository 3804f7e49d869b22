package natsbus_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
)

// delayMany stores n messages, with the ids 0 to n-1, that are due over the hours after the next.
func delayMany(tb testing.TB, b *bus.Bus, n int) {
	const callers = 250
	var wg sync.WaitGroup
	for caller := range callers {
		wg.Go(func() {
			for i := caller; i < n; i += callers {
				wait := time.Hour + time.Duration(i)*100*time.Millisecond
				if err := b.Publish(tb.Context(), "orders.a", nil, bus.WithID(fmt.Sprint(i)), bus.WithDelay(wait)); err != nil {
					tb.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
}

// BenchmarkDelay reports how late a handler gets 100 delayed messages a second, while many others wait.
func BenchmarkDelay(b *testing.B) {
	const probes, delay = 500, time.Second
	for _, waiting := range []int{0, 100_000, 1_000_000} {
		b.Run(fmt.Sprint("waiting=", waiting), func(b *testing.B) {
			var messages *bus.Bus
			lateness := make(chan time.Duration, probes)
			kerneltest.Start(b, natsserver.Module, natsclient.Module, natsbus.Module, orders, fx.Populate(&messages), kernel.Set("log.level", "error"),
				bus.Subscription("probe", "orders.probe", bus.JSON(func(_ context.Context, due time.Time, _ bus.Message) error {
					lateness <- time.Since(due)
					return nil
				})))
			began := time.Now()
			delayMany(b, messages, waiting)
			perPublish := time.Since(began) / time.Duration(max(waiting, 1))

			var all []time.Duration
			for b.Loop() {
				for range probes {
					if err := messages.PublishJSON(b.Context(), "orders.probe", time.Now().Add(delay), bus.WithDelay(delay)); err != nil {
						b.Fatal(err)
					}
					time.Sleep(10 * time.Millisecond)
				}
				for range probes {
					all = append(all, <-lateness)
				}
			}
			slices.Sort(all)
			b.ReportMetric(all[0].Seconds()*1000, "least-ms-late")
			b.ReportMetric(all[len(all)/2].Seconds()*1000, "median-ms-late")
			b.ReportMetric(all[len(all)-1].Seconds()*1000, "most-ms-late")
			b.ReportMetric(perPublish.Seconds()*1e6, "µs/waiting")
		})
	}
}
