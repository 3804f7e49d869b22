package probes_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/keelson/keelson/probes"
)

func TestRecheckWaitsForARunThatBeginsAfterIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var runs atomic.Int32
		var broken atomic.Bool
		r := probes.NewRegistry()
		p := must(r.Poll(probes.Check{Name: "db", Interval: time.Hour, Run: func(context.Context) error {
			runs.Add(1)
			wasBroken := broken.Load()
			time.Sleep(time.Second)
			if wasBroken {
				return errors.New("refused")
			}
			return nil
		}}))
		<-p.Recheck() // it is not being polled
		go p.Run(t.Context(), nil)
		synctest.Wait()

		broken.Store(true) // the first run has already seen it healthy
		answered := p.Recheck()
		time.Sleep(1500 * time.Millisecond)
		duringTheSecondRun := p.Recheck()
		<-answered
		expect(t, r, probes.Readiness, 503, "refused")
		<-duringTheSecondRun
		time.Sleep(time.Minute)
		if runs.Load() != 2 {
			t.Errorf("%d runs, want 2: a check that is down needs no more", runs.Load())
		}
	})
}
