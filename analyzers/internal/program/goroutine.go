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
	spawns, keeps := slices.Contains(spawners, name), slices.Contains(keepers, name)
	effects := s.callback(call, arg)
	if _, named := s.targetOf(arg); !named && (spawns || name == "context.AfterFunc") {
		effects = s.callValue(call, arg, nil)
	}
	for i := range effects {
		if e := &effects[i]; e.Fate == Returned {
			e.Fate = Handled
		}
	}
	switch {
	case spawns && s.waitsForGroup(call):
		return effects
	case spawns:
		return append(inBackground(effects, call.Pos()), Effect{Kind: starts})
	case keeps:
		return inBackground(effects, call.Pos())
	}
	return withMode(effects, Sometime)
}

// callback returns the effects of a function that is handed on, not called. One that
// becomes a service has a life of its own.
func (s *summarizer) callback(at ssa.Instruction, v ssa.Value) []Effect {
	if t, ok := s.targetOf(v); ok && !s.adapted[t.body] {
		return s.apply(at, t, nil)
	}
	return nil
}

// waitsForGroup reports whether the function waits for the group that spawn adds to.
func (s *summarizer) waitsForGroup(spawn ssa.CallInstruction) bool {
	group := spawn.Common().Args[0]
	return has(s.fn, func(wait *ssa.Call) bool {
		return isWait(wait) && len(wait.Call.Args) == 1 && wait.Pos() > spawn.Pos() && s.same(wait.Call.Args[0], group)
	})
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

// joined accounts for the goroutines that the function may see to their end.
func (s *summarizer) joined(effects []Effect) []Effect {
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
			e.Mode = Sometime
		}
	}
	return effects
}

// communicates reports whether fn receives from or closes a channel, which may be
// how it learns that a goroutine is done, or tells it to end.
func (m *model) communicates(fn *ssa.Function, depth int) bool {
	matters := func(ch ssa.Value) bool { return doneOf(ch) == nil && !carriesTime(ch) }
	return has(fn, func(instr ssa.Instruction) bool {
		switch instr := instr.(type) {
		case *ssa.UnOp:
			return instr.Op == token.ARROW && matters(instr.X)
		case *ssa.Select:
			return slices.ContainsFunc(instr.States, func(s *ssa.SelectState) bool { return matters(s.Chan) })
		case *ssa.Go:
			return false
		case ssa.CallInstruction:
			body := m.staticBody(instr)
			return isBuiltin(instr, "close") || body != nil && depth == 0 && m.communicates(body, 1)
		}
		return false
	})
}
