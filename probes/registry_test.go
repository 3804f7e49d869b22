package probes_test

import (
	"fmt"
	"testing"

	"github.com/keelson/keelson/probes"
)

func TestCausesComeBeforeTheChecksThatOnlyWait(t *testing.T) {
	r := probes.NewRegistry()
	must(r.Gate("a", probes.Readiness)).Wait("for z")
	z := must(r.Gate("z", probes.Readiness))
	z.SetOwner("db")
	z.Close("refused")
	problems := r.Report(probes.Readiness).Problems
	if problems[0].Owner != "db" || problems[0].Waiting || !problems[1].Waiting {
		t.Errorf("got %+v", problems)
	}
}

func TestKeepReadyHidesOnlyWhatComesAfterItAndNeverAStop(t *testing.T) {
	r := probes.NewRegistry()
	g := must(r.Gate("db", probes.Readiness))
	defer r.KeepReady()() // the program is not ready, so this does nothing
	expect(t, r, probes.Readiness, 503)

	g.Open()
	release := r.KeepReady()
	g.Close("restarting")
	expect(t, r, probes.Readiness, 200, "degraded", "restarting")
	r.Hold("stopping")
	expect(t, r, probes.Readiness, 503)
	r.Release()
	release()
	release()
	expect(t, r, probes.Readiness, 503)
}

func TestTheHistoryKeepsTheLatestChangesOfStatus(t *testing.T) {
	r := probes.NewRegistry()
	g := must(r.Gate("db", probes.Readiness))
	g.Open()
	if len(r.History()) != 0 {
		t.Errorf("a first result is in the history: %+v", r.History())
	}
	for i := range 200 {
		g.Close(fmt.Sprint(i))
		g.Close("another reason")
		g.Open()
	}
	history := r.History()
	if len(history) != 256 || history[0].Reason != "72" || history[255].Status != probes.OK {
		t.Errorf("got %d changes, from %+v", len(history), history[0])
	}
}
