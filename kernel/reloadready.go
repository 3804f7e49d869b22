package kernel

import (
	"slices"
	"time"

	"github.com/keelson/keelson/probes"
)

// keptReady keeps a program that was ready before a reload ready through it, because every
// replica sees the same change at the same moment. It outlasts the reload while checks are
// still down, such as that of a cache which a restart has emptied.
type keptReady struct {
	release func()
	until   time.Time // zero while the reload is under way
}

func (e *reloadEngine) keepReady() {
	if e.keptReady == nil {
		e.keptReady = &keptReady{release: e.core.controller.Probes().KeepReady()}
	}
}

// awaitRecovery is called at the end of a reload, and does not block. A reload that follows
// does not extend the time, or a series of them could hide a lost dependency for good.
func (e *reloadEngine) awaitRecovery() {
	if e.keptReady.until.IsZero() {
		e.keptReady.until = time.Now().Add(e.good.own.reload.Timeout)
	}
	e.releaseIfRecovered()
}

func (e *reloadEngine) releaseIfRecovered() {
	if e.keptReady == nil {
		return
	}
	isDown := func(r probes.Result) bool { return r.Kind == probes.Readiness && r.Status == probes.Down }
	if time.Now().After(e.keptReady.until) || !slices.ContainsFunc(e.core.controller.Probes().Results(), isDown) {
		e.releaseReadiness()
	}
}

func (e *reloadEngine) releaseReadiness() {
	if e.keptReady != nil {
		e.keptReady.release()
		e.keptReady = nil
	}
}
