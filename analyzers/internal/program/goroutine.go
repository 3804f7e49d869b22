package program

import (
	"cmp"
	"go/token"
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// argument returns the effects of a function that is passed to a call.
func (s *summarizer) argument(call ssa.CallInstruction, arg ssa.Value) []Effect {
	if !is[*types.Signature](unwrap(arg).Type()) {
		return nil
	}
	name := fullName(calleeOf(call))
	spawns, installs := slices.Contains(spawners, name), slices.Contains(handlerInstallers, name)
	effects := s.callback(call, arg)
	if _, named := s.targetOf(arg); !named && (spawns || name == "context.AfterFunc") {
		effects = s.callValue(call, arg, nil)
	}
	var wait *ssa.Call
	if spawns {
		wait = s.groupWait(call)
	}
	// The callee gets the function's error. A group passes it on as the result of Wait.
	if wait == nil || s.errorUseAt(wait, nil) != Returned {
		for i := range effects {
			if e := &effects[i]; e.ErrorUse == Returned {
				e.ErrorUse = Handled
			}
		}
	}
	switch {
	case wait != nil:
		return effects
	case spawns:
		return append(inBackground(effects, call.Pos()), Effect{Kind: starts})
	case installs:
		return inBackground(effects, call.Pos())
	}
	return withMode(effects, UnknownTime)
}

// callback returns the effects of a function that is passed on and not called here.
// A function that becomes a service is left out, because it is checked separately.
func (s *summarizer) callback(at ssa.Instruction, v ssa.Value) []Effect {
	if t, ok := s.targetOf(v); ok && !s.serviceFuncs[t.body] {
		return s.apply(at, t, nil)
	}
	return nil
}

// groupWait returns the call that waits for the group that spawn adds to, or nil.
func (s *summarizer) groupWait(spawn ssa.CallInstruction) *ssa.Call {
	group := spawn.Common().Args[0]
	for wait := range instructions[*ssa.Call](s.fn) {
		if isWait(wait) && len(wait.Call.Args) == 1 && wait.Pos() > spawn.Pos() && s.same(wait.Call.Args[0], group) {
			return wait
		}
	}
	return nil
}

// same reports whether a and b are one value, or are read from one place.
func (m *model) same(a, b ssa.Value) bool {
	place := func(v ssa.Value) string { return cmp.Or(m.keyOf(v), m.keyOf(loadedFrom(v))) }
	return a == b || place(a) != "" && place(a) == place(b)
}

func isWait(call ssa.CallInstruction) bool {
	_, spawned := call.(*ssa.Go)
	callee := calleeOf(call)
	return !spawned && callee != nil && callee.Name() == "Wait"
}

func inBackground(effects []Effect, at token.Pos) []Effect {
	for i := range effects {
		if e := &effects[i]; e.Mode == Inline && (e.Kind == UsesContext || e.Kind == Loops || e.Kind == Waits) {
			e.Use = at
		}
	}
	return withMode(effects, Background)
}

func withMode(effects []Effect, mode Mode) []Effect {
	for i := range effects {
		effects[i].Mode = max(effects[i].Mode, mode)
	}
	return effects
}

// accountForWaits changes the mode of the effects whose goroutine the function may wait
// for, since such a goroutine does not outlive it.
func (s *summarizer) accountForWaits(effects []Effect) []Effect {
	for i := range effects {
		e := &effects[i]
		if e.Mode != Background || e.Kind != UsesContext && e.Kind != Waits && e.Kind != Loops && e.Kind != calls {
			continue
		}
		awaited := has(s.fn, func(call ssa.CallInstruction) bool {
			_, deferred := call.(*ssa.Defer)
			return isWait(call) && (deferred || call.Pos() > e.Pos)
		})
		if awaited || e.Kind != Loops && s.communicates(s.fn, 0) {
			e.Mode = UnknownTime
		}
	}
	return effects
}

// communicates reports whether fn receives from or closes a channel, which may be
// how it learns that a goroutine is done, or tells it to end.
func (m *model) communicates(fn *ssa.Function, depth int) bool {
	isSignal := func(ch ssa.Value) bool { return doneOf(ch) == nil && !carriesTime(ch) }
	return has(fn, func(instr ssa.Instruction) bool {
		switch instr := instr.(type) {
		case *ssa.UnOp:
			return instr.Op == token.ARROW && isSignal(instr.X)
		case *ssa.Select:
			return slices.ContainsFunc(instr.States, func(s *ssa.SelectState) bool { return isSignal(s.Chan) })
		case *ssa.Go:
			return false
		case ssa.CallInstruction:
			body := m.staticBody(instr)
			return isBuiltin(instr, "close") || body != nil && depth == 0 && m.communicates(body, 1)
		}
		return false
	})
}
