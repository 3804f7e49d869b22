package program

import (
	"go/token"
	"go/types"
	"maps"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// summary is what one function does.
type summary struct {
	effects []Effect
	writes  []string        // keys that it gives a new value, itself or in another package
	reaches []*ssa.Function // whose writes count as its own
}

// summarizer builds a summary.
type summarizer struct {
	*model
	fn *ssa.Function
	summary
	nesting int // of dynamic calls being resolved
}

// summaryOf returns the summary of fn. While that is being built, a recursive call
// gets an empty one.
func (m *model) summaryOf(fn *ssa.Function) *summary {
	if s := m.summaries[fn]; s != nil {
		return s
	}
	m.summaries[fn] = &summary{}
	s := &summarizer{model: m, fn: fn}
	var set effectSet
	for instr := range instructions[ssa.Instruction](fn) {
		set.add(s.guarded(instr, s.instruction(instr))...)
	}
	if serving := s.acceptLoops(); len(serving) > 0 {
		set.add(serving...)
	} else {
		set.add(s.endlessLoop()...)
	}
	s.effects = s.withListenError(s.accountForWaits(set.list))
	m.summaries[fn] = &s.summary
	return &s.summary
}

func (s *summarizer) instruction(instr ssa.Instruction) []Effect {
	switch instr := instr.(type) {
	case ssa.CallInstruction:
		return s.call(instr)
	case *ssa.Store:
		s.write(instr, instr.Addr)
		return append(s.keptContexts(instr), withMode(s.callback(instr, instr.Val), UnknownTime)...)
	case *ssa.MapUpdate:
		s.write(instr, loadedFrom(instr.Map))
	case *ssa.Return:
		var effects []Effect
		for _, v := range instr.Results {
			effects = append(effects, withMode(s.callback(instr, v), UnknownTime)...)
		}
		return effects
	case *ssa.UnOp:
		if instr.Op == token.ARROW {
			return s.waits(instr, instr.X)
		}
	case *ssa.Select:
		if instr.Blocking && len(instr.States) == 0 {
			return []Effect{{Kind: Waits, Name: "an empty select", Pos: instr.Pos(), Use: instr.Pos()}}
		} else if instr.Blocking {
			var channels []ssa.Value
			for _, state := range instr.States {
				channels = append(channels, state.Chan)
			}
			return s.waits(instr, channels...)
		}
	}
	return nil
}

// write records that instr gives addr a new value, unless it localStores in a new struct
// or is a lazy first assignment.
func (s *summarizer) write(instr ssa.Instruction, addr ssa.Value) {
	if addr == nil || s.isNew(instr.Parent(), addr) {
		return
	}
	key := s.keyOf(addr)
	if key == "" { // *p = T{}
		key = wholeKey(addr.Type())
		if held := s.keyOf(loadedFrom(addr)); held != "" {
			s.writes = append(s.writes, held)
		}
	}
	for cond, holds := range conditions(instr.Block()) {
		if tested, null := nilTest(cond, holds); null && s.keyOf(loadedFrom(tested)) == key {
			s.writes = append(s.writes, firstWrite(key))
			return
		}
	}
	s.writes = append(s.writes, key)
}

// wholeKey is the key of a write to any or all fields of a struct.
func wholeKey(t types.Type) string { return Step{Owner: ownerName(t), Name: load.Name}.key() }

// firstWrite is the key of a write that happens only while the place is nil.
func firstWrite(key string) string { return "first " + key }

// awaited is the key that records a wait on a stop channel.
func awaited(key string) string { return "awaited " + key }

// isNew reports whether addr is within something that fn has just made.
func (m *model) isNew(fn *ssa.Function, addr ssa.Value) bool {
	base, _ := m.placeOf(addr)
	local, ok := base.(*ssa.Alloc)
	return ok && local.Parent() == fn
}

// written returns the wanted keys that the functions may write, directly or not.
func (m *model) written(wanted func(string) bool, fns ...*ssa.Function) []string {
	keys, seen := map[string]bool{}, map[*ssa.Function]bool{}
	for queue := slices.Clone(fns); len(queue) > 0; queue = queue[1:] {
		if fn := queue[0]; !seen[fn] {
			seen[fn] = true
			s := m.summaryOf(fn)
			queue = append(queue, s.reaches...)
			for _, key := range s.writes {
				if wanted(key) {
					keys[key] = true
				}
			}
		}
	}
	return slices.Sorted(maps.Keys(keys))
}

// maxOperators bounds how many nested operators of a condition are read.
const maxOperators = 5

// guarded adjusts the effects of instr for the conditions under which it runs. For
// example, a helper that serves only if a bool parameter says so is not known to serve.
func (s *summarizer) guarded(instr ssa.Instruction, effects []Effect) []Effect {
	for cond := range conditions(instr.Block()) {
		if len(effects) == 0 {
			break
		}
		if slices.ContainsFunc(effects, isUse) && dependsOnStopCause(cond, 0) {
			effects = slices.DeleteFunc(effects, isUse)
		}
		_, chosenByCaller := cond.(*ssa.Parameter)
		kept := effects[:0]
		for _, e := range effects {
			keep := true
			switch {
			case e.harmfulOnlyIfRepeated():
				keys, polls := s.stateIn(cond, 0)
				e.Guards, keep = slices.Concat(e.Guards, keys), !polls
			case e.Kind == Serves, e.Kind == Loops, e.Kind == Waits, e.Kind == Exits:
				keep = !chosenByCaller
			case e.Kind == calls && s.isParameter(cond):
				e.Mode = UnknownTime
			}
			if keep {
				kept = append(kept, e)
			}
		}
		effects = kept
	}
	return effects
}

// isParameter reports whether v is a parameter of the function or of one around it.
func (m *model) isParameter(v ssa.Value) bool {
	return slices.ContainsFunc(m.localOrigins(v), func(origin ssa.Value) bool {
		param, ok := origin.(*ssa.Parameter)
		return ok && is[*types.Basic](param.Type())
	})
}

func isUse(e Effect) bool { return e.Kind == UsesUp }

// stateIn returns the keys that a condition reads. It is opaque if it polls a
// channel or asks a function, either of which may tell a first run from the rest.
func (s *summarizer) stateIn(v ssa.Value, depth int) (keys []string, opaque bool) {
	instr, ok := v.(ssa.Instruction)
	if !ok || depth > maxOperators || isError(v.Type()) {
		return nil, false
	}
	switch v := v.(type) {
	case *ssa.Select:
		return nil, !v.Blocking && slices.ContainsFunc(v.States, func(s *ssa.SelectState) bool { return doneOf(s.Chan) == nil })
	case *ssa.Call:
		_, builtin := v.Call.Value.(*ssa.Builtin)
		callee := calleeOf(v)
		return nil, !builtin && is[*types.Basic](v.Type()) && (callee == nil || callee.Pkg() == nil || callee.Pkg().Path() != "errors")
	}
	if key := s.keyOf(loadedFrom(v)); key != "" {
		return []string{key, firstWrite(key)}, false
	}
	for _, operand := range instr.Operands(nil) {
		more, hidden := s.stateIn(*operand, depth+1)
		keys, opaque = append(keys, more...), opaque || hidden
	}
	return keys, opaque
}
