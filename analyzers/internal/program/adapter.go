package program

import (
	"cmp"
	"go/token"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// An adapter is a function that takes a function, and returns or registers another
// one that calls it. This file finds the code that a hook runs through its adapters.

// directCall describes a call with no adapter in between.
var directCall = Effect{Kind: calls, ErrorUse: Returned}

// reached is a function that runs when some function value is called.
type reached struct {
	target
	namedAt token.Pos
	call    Effect   // how the adapters in between call it
	effects []Effect // if set, it is what target returns, and these are its effects
}

// adapterSearch finds what a call of a function value runs. Unlike [model.origins],
// it keeps the calls of one adapter apart, since one may make a start hook and
// another a stop hook.
type adapterSearch struct {
	*model
	// within is the adapter that is being summarized, whose callers are not searched.
	within *ssa.Function
	seen   map[searchKey]bool

	found  []reached
	params []calledParam
}

// calledParam is a parameter of fn that the search has come through. The Ref of call names it.
type calledParam struct {
	fn   *ssa.Function
	call Effect
}

type searchKey struct {
	at       ssa.Instruction
	value    ssa.Value
	steps    int
	method   string
	mode     Mode
	errorUse ErrorUse
}

func (m *model) newAdapterSearch(within *ssa.Function) *adapterSearch {
	return &adapterSearch{model: m, within: within, seen: map[searchKey]bool{}}
}

// value visits what lies at path from v, which the instruction at uses.
func (s *adapterSearch) value(at ssa.Instruction, v ssa.Value, path []Step, call Effect) {
	v = s.bound(unwrap(v))
	key := searchKey{at, v, len(path), call.Name, call.Mode, call.ErrorUse}
	if v == nil || s.seen[key] || len(path) > maxPath {
		return
	}
	s.seen[key] = true

	if t, ok := s.calledTarget(v, call.Name); ok && len(path) == 0 {
		s.function(at, t, call)
		return
	}
	if listed := listedIn(v, path); listed != nil {
		for _, item := range listed {
			s.value(at, item, path[2:], call)
		}
		return
	}
	if made, index := resultOf(v); made != nil && !isBuiltin(made, "append") {
		s.result(made, index, path, call)
		return
	}
	switch v := v.(type) {
	case *ssa.Parameter:
		s.parameter(v, path, call)
	case *ssa.Phi:
		for _, edge := range v.Edges {
			s.value(at, edge, path, call)
		}
	case *ssa.Alloc:
		s.local(at, v, path, call)
	default:
		addr := s.bound(loadedFrom(v))
		if _, local := addr.(*ssa.Alloc); local {
			if !isAggregate(v.Type()) {
				path = slices.Concat([]Step{load}, path)
			}
			s.value(at, addr, path, call)
			return
		}
		for _, origin := range s.directOrigins(v) {
			s.value(at, origin, path, call)
		}
	}
}

// calledTarget returns the function that v is or, given a name, that method of v.
func (m *model) calledTarget(v ssa.Value, method string) (target, bool) {
	if method == "" {
		t, ok := m.targetOf(v)
		return t, ok && (t.body != nil || t.obj != nil)
	}
	t, ok := m.methodOf(v.Type(), method)
	return t, ok && !t.isAbstract()
}

// function records t, and visits the functions that it has captured and calls.
func (s *adapterSearch) function(at ssa.Instruction, t target, call Effect) {
	pos := at.Pos()
	if t.recv != nil {
		pos = cmp.Or(pos, t.recv.Pos())
	}
	s.found = append(s.found, reached{target: t, namedAt: cmp.Or(pos, at.Parent().Pos()), call: call})
	for _, e := range (&summarizer{model: s.model}).effectsOf(t) {
		switch {
		case e.Kind != calls || e.Resource != 0:
		case e.Ref.captured != nil:
			s.value(at, e.Ref.captured, e.Ref.Path, e.calledBy(call))
		case e.Ref.Param == 1 && t.recv != nil:
			s.value(at, t.recv, e.Ref.Path, e.calledBy(call))
		}
	}
}

// local visits the values that are stored at path in a local variable.
func (s *adapterSearch) local(at ssa.Instruction, local *ssa.Alloc, path []Step, call Effect) {
	for _, store := range s.localStores[local] {
		_, place := s.placeOf(store.Addr)
		if len(place) < len(path) && slices.Equal(place, path[:len(place)]) {
			rest := path[len(place):]
			if rest[0] == load {
				rest = rest[1:]
			}
			s.value(at, store.Val, rest, call)
		}
	}
}

func (s *adapterSearch) parameter(param *ssa.Parameter, path []Step, call Effect) {
	fn := param.Parent()
	index := slices.Index(fn.Params, param)
	call.Ref, call.Pos, call.Use = Ref{Param: index + 1, Path: path}, token.NoPos, token.NoPos
	s.params = append(s.params, calledParam{fn, call})
	if fn != s.within {
		for _, caller := range s.callers[fn] {
			s.argument(caller, call)
		}
	}
}

// argument visits the argument of at that the Ref of call names.
func (s *adapterSearch) argument(at ssa.CallInstruction, call Effect) {
	if args := at.Common().Args; 0 < call.Ref.Param && call.Ref.Param <= len(args) {
		s.value(at, args[call.Ref.Param-1], call.Ref.Path, call)
	}
}

// result visits what lies at path from a result of made, which may call an adapter.
func (s *adapterSearch) result(made *ssa.Call, index int, path []Step, call Effect) {
	if len(path) > 0 {
		for _, from := range s.results(made, index, path) {
			call.Ref = from
			s.argument(made, call)
		}
		return
	}
	if body := s.staticBody(made); body != nil {
		for _, r := range s.searchResult(body, index).found {
			r.call = r.call.calledBy(call)
			s.found = append(s.found, r)
		}
	} else if effects := s.importedResultEffects(made, index); len(effects) > 0 {
		s.found = append(s.found, reached{target{obj: calleeOf(made)}, made.Pos(), call, effects})
	}
	for _, e := range s.callsOfResult(made, index) {
		s.argument(made, e.calledBy(call))
	}
}
