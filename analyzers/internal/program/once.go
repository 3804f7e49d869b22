package program

import (
	"slices"

	"golang.org/x/tools/go/ssa"
)

// once returns the effects of a call of sync.Once.Do.
func (s *summarizer) once(call ssa.CallInstruction) []Effect {
	once, f := call.Common().Args[0], call.Common().Args[1]
	held := s.refs(call, once)
	if len(held) == 0 {
		return s.callValue(call, f, nil)
	}
	// f runs only once, so what it assigns is not renewed for the next generation. Its
	// writes therefore go to a summary that is discarded.
	inner := &summarizer{model: s.model, fn: s.fn}
	effects := slices.DeleteFunc(inner.callValue(call, f, nil), func(e Effect) bool { return e.harmfulOnlyIfRepeated() && e.Resource != Channel })
	for i := range effects { // a channel that is closed once does not panic, but stays closed
		e := &effects[i]
		e.Unconfirmed = e.Unconfirmed || e.Resource == Channel
	}

	sure := slices.ContainsFunc(effects, func(e Effect) bool {
		callsReady := e.Kind == calls && e.Name == "" && takesReady(s.fn.Signature) && e.Ref.equal(Ref{Param: len(s.fn.Params)})
		runsWithContext := e.Kind == Loops || e.Kind == Waits || e.Kind == UsesContext && e.Mode == Background
		return callsReady || e.Kind == Serves || e.Kind == UsesUp && e.Name == "Start" ||
			runsWithContext && e.Ref.Param > 0 && len(e.Ref.Path) == 0
	})
	if !sure && !slices.ContainsFunc(effects, func(e Effect) bool { return e.Kind == starts }) {
		return effects
	}
	// A goroutine that a helper starts once may be meant to outlast the generation, so
	// that use needs confirmation in usedUp.
	guard := Effect{Kind: UsesUp, Resource: Once, Name: "Do", Ref: held[0], Unconfirmed: !sure, Pos: call.Pos(), Use: call.Pos()}
	return append(slices.DeleteFunc(effects, func(e Effect) bool { return e.Kind == UsesUp }), guard)
}
