package program

import (
	"cmp"
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// callValue returns the effects of calling the function value v.
func (s *summarizer) callValue(at ssa.Instruction, v ssa.Value, args []ssa.Value) []Effect {
	if t, ok := s.targetOf(v); ok {
		return s.apply(at, t, args)
	}
	pending := Effect{Kind: calls, ErrorUse: Returned, Ref: Ref{Param: 1}}
	if isCancel(unwrap(v).Type()) {
		pending.Resource = Cancel
	}
	return s.resolve(at, pending, v, args)
}

// invoke returns the effects of calling an interface's method.
func (s *summarizer) invoke(at ssa.Instruction, method *types.Func, recv ssa.Value, args []ssa.Value) []Effect {
	if in, ok := loadedFrom(recv).(*ssa.IndexAddr); ok {
		if listed := listedIn(in.X, []Step{element, load}); listed != nil {
			var effects []Effect
			for _, v := range listed {
				effects = append(effects, s.invoke(at, method, v, args)...)
			}
			return effects
		}
	}
	abstract := target{obj: method}
	if effects, ok := s.dispatch(at, method.Name(), s.localOrigins(recv), recv, nil, args); ok {
		return append(effects, s.restated(at, abstract, s.marked(method), []ssa.Value{recv})...)
	}
	effects := s.effectsOf(abstract)
	if startsOrStops.MatchString(method.Name()) || method.Name() == "GracefulStop" {
		if !slices.ContainsFunc(effects, func(e Effect) bool { return e.Kind == UsesUp }) {
			for _, r := range s.refs(at, recv) {
				return append(s.restated(at, abstract, effects, slices.Concat([]ssa.Value{recv}, args)),
					Effect{Kind: calls, ErrorUse: Returned, Name: method.Name(), Ref: r, Pos: at.Pos(), Use: at.Pos()})
			}
		}
	}
	return s.restated(at, abstract, effects, slices.Concat([]ssa.Value{recv}, args))
}

const maxDynamicNesting = 4

// dispatch calls a method on what lies at path from recv, which is one of the
// origins. The result ok is false if no origin has a known type.
func (s *summarizer) dispatch(at ssa.Instruction, name string, origins []ssa.Value, recv ssa.Value, path []Step, args []ssa.Value) (effects []Effect, ok bool) {
	if s.nesting == maxDynamicNesting {
		return nil, true
	}
	s.nesting++
	defer func() { s.nesting-- }()
	var seen []*types.Func
	for _, origin := range origins {
		t, found := s.methodOf(origin.Type(), name)
		if !found || slices.Contains(seen, t.obj) || t.isAbstract() && known(t.obj) == nil {
			continue
		}
		seen, t.via = append(seen, t.obj), slices.Concat(path, t.via)
		effects = append(effects, s.restated(at, t, s.effectsOf(t), slices.Concat([]ssa.Value{recv}, args))...)
	}
	return effects, len(seen) > 0
}

// resolve retries a call whose code was not known, on what lies at its path from v.
// If that is still unknown, the call is left for the next caller.
func (s *summarizer) resolve(at ssa.Instruction, pending Effect, v ssa.Value, args []ssa.Value) []Effect {
	if listed := listedIn(v, pending.Ref.Path); listed != nil {
		var effects []Effect
		pending.Ref.Path = pending.Ref.Path[2:]
		for _, v := range listed {
			effects = append(effects, s.resolve(at, pending, v, args)...)
		}
		return effects
	}
	wrapped := s.adapterArguments(at, pending, v)
	refs := s.refs(at, v, pending.Ref.Path...)
	var origins []ssa.Value
	if len(pending.Ref.Path) == 0 {
		origins = s.localOrigins(v)
	} else if len(refs) > 0 {
		origins = s.originsOf(refs[0])
	}

	var effects []Effect
	resolved := false
	if pending.Name != "" {
		effects, resolved = s.dispatch(at, pending.Name, origins, v, pending.Ref.Path, args)
	} else if s.nesting < maxDynamicNesting {
		s.nesting++
		for _, origin := range origins {
			if t, ok := s.targetOf(origin); ok {
				effects, resolved = append(effects, s.applyStored(at, t, args, refs)...), true
			} else if isCancel(origin.Type()) {
				pending.Resource = Cancel
			}
		}
		s.nesting--
	}
	if resolved {
		for i := range effects {
			e := &effects[i]
			if pending.Resource == Listener && e.Resource == Listener {
				e.Name = cmp.Or(pending.Via, e.Name)
			}
			if e.ErrorUse == Returned && pending.ErrorUse == Dropped {
				e.Use = at.Pos()
			}
			e.ErrorUse = e.calledBy(pending).ErrorUse
		}
		if pending.Mode == Background {
			effects = inBackground(effects, at.Pos())
		}
		return append(withMode(effects, pending.Mode), wrapped...)
	}

	switch pending.Resource { // for these, the type alone says what the call does
	case Listener:
		pending.Kind, pending.Name, pending.Via = UsesUp, pending.Via, ""
	case Cancel:
		pending.Kind, pending.Name, pending.Unconfirmed = UsesUp, "the call", !s.sharesStructWithContext(v)
	}
	if pending.Kind != calls {
		pending.ErrorUse = Handled
	}
	for _, r := range refs {
		pending.Ref, pending.Pos, pending.Use = r, at.Pos(), at.Pos()
		effects = append(effects, pending)
	}
	return append(effects, wrapped...)
}

// adapterArguments returns the effects of the functions that v wraps, if v is the
// result of an adapter and pending calls it.
func (s *summarizer) adapterArguments(at ssa.Instruction, pending Effect, v ssa.Value) []Effect {
	made, index := resultOf(unwrap(v))
	if made == nil || pending.Name != "" || len(pending.Ref.Path) > 0 || s.nesting == maxDynamicNesting {
		return nil
	}
	s.nesting++
	defer func() { s.nesting-- }()
	var effects []Effect
	for _, e := range s.callsOfResult(made, index) {
		if e.Ref.Param <= len(made.Call.Args) {
			effects = append(effects, s.resolve(at, e.calledBy(pending), made.Call.Args[e.Ref.Param-1], nil)...)
		}
	}
	return effects
}

// applyStored is apply for a function that may have been made elsewhere, and is stored
// in holders. The values that it has captured last as long as the holders do.
func (s *summarizer) applyStored(at ssa.Instruction, t target, args []ssa.Value, holders []Ref) []Effect {
	madeHere := t.recv == nil || t.recv.Parent() == at.Parent()
	if t.recv == nil && t.body != nil && t.body.Parent() != nil {
		madeHere = encloses(t.body.Parent(), at.Parent())
	}
	if madeHere {
		return s.apply(at, t, args)
	}
	var effects []Effect
	for _, e := range s.effectsOf(t) {
		captured := e.Ref.captured != nil || t.recv != nil && e.Ref.Param == 1
		e.Pos = at.Pos()
		if !e.Ref.valid() {
			e.Use = cmp.Or(e.Use, e.Pos)
			effects = append(effects, e)
		} else if e.Kind == UsesUp && captured && len(holders) > 0 {
			e.Guards, e.Ref, e.Use = slices.Concat(e.Guards, e.Ref.keys()), holders[0], e.Pos
			effects = append(effects, e)
		}
	}
	return effects
}
