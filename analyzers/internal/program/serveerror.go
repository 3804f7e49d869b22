package program

import (
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// followError updates what becomes of the error of e, which is an effect of call.
func (s *summarizer) followError(e *Effect, call ssa.CallInstruction) {
	_, spawned := call.(*ssa.Go)
	switch {
	case e.ErrorUse == Returned:
		e.ErrorUse, e.Use = s.errorUseAt(call, nil), call.Pos()
	case e.ErrorUse == Dropped && e.Mode == Inline && !spawned && happensAfter(call, nil, s.isReaction):
		e.ErrorUse = Handled
	}
}

// errorUseAt says what the function does with the error of call. If call is the Accept
// of a loop, loop holds its blocks: what they do is serving, and no reaction to its end.
func (s *summarizer) errorUseAt(call ssa.CallInstruction, loop []*ssa.BasicBlock) ErrorUse {
	if _, spawned := call.(*ssa.Go); spawned {
		return Dropped
	}
	use := Dropped
	if result := call.Value(); result != nil {
		// A framework may log the error or clean up, but it expects its caller to act.
		if s.library && mayFailAfter(call) && !happensAfter(call, loop, s.endsProgram) {
			return Returned
		}
		search := errorSearch{model: s.model, serving: loop, seen: map[ssa.Value]bool{}}
		use = search.useOf(result)
	}
	reacts := s.isReaction
	if use == Returned {
		// In a function that returns the error, a deferred call is most often its cleanup.
		reacts = func(instr ssa.Instruction) bool {
			_, deferred := instr.(*ssa.Defer)
			return s.endsProgram(instr) || !deferred && s.isReaction(instr)
		}
	}
	if use != Handled && happensAfter(call, loop, reacts) {
		return Handled
	}
	return use
}

// withListenError marks the error of the function's own servers as returned if the
// function listens and returns the error of that. Whatever it does once it serves,
// only its caller can learn that the port is taken.
func (s *summarizer) withListenError(effects []Effect) []Effect {
	for i := range effects {
		if e := &effects[i]; e.Kind == Serves && e.Mode == Inline && has(s.fn, s.returnsListenError) {
			e.ErrorUse = Returned
		}
	}
	return effects
}

func (s *summarizer) returnsListenError(listen *ssa.Call) bool {
	if !isListen(calleeOf(listen)) || happensAfter(listen, nil, s.endsProgram) {
		return false
	}
	serving := slices.DeleteFunc(slices.Clone(s.fn.Blocks), func(block *ssa.BasicBlock) bool {
		for cond, holds := range conditions(block) {
			tested, null := nilTest(cond, holds)
			if call, _ := resultOf(tested); call == listen && !null {
				return true
			}
		}
		return false
	})
	search := errorSearch{model: s.model, serving: serving, seen: map[ssa.Value]bool{}}
	use := search.useOf(listen)
	return use == Returned || s.library && use == Handled && mayFailAfter(listen)
}

// errorSearch follows an error through the values that are made from it.
type errorSearch struct {
	*model
	serving []*ssa.BasicBlock // what these blocks do is no reaction to the error
	seen    map[ssa.Value]bool
}

// useOf says what is done with v, which is an error, holds one or is a test of one.
func (s errorSearch) useOf(v ssa.Value) ErrorUse {
	use := Dropped
	if s.seen[v] {
		return use
	}
	s.seen[v] = true
	for _, user := range *v.Referrers() {
		use = min(use, s.useBy(user, v))
	}
	return use
}

func (s errorSearch) useBy(user ssa.Instruction, v ssa.Value) ErrorUse {
	switch user := user.(type) {
	case *ssa.Return:
		return Returned
	case *ssa.If: // a comparison counts only if something is then done
		if slices.ContainsFunc(user.Block().Succs, s.reactsIn) {
			return Handled
		}
		return Dropped
	case *ssa.Extract:
		if _, ofCall := user.Tuple.(*ssa.Call); ofCall && !isError(user.Type()) {
			return Dropped // another result, such as the connection
		}
		return s.useOf(user)
	case *ssa.Phi, *ssa.BinOp, *ssa.UnOp, *ssa.ChangeInterface, *ssa.MakeInterface, *ssa.TypeAssert, *ssa.Slice, *ssa.IndexAddr:
		derived, _ := user.(ssa.Value)
		return s.useOf(derived)
	case *ssa.Store:
		addr := user.Addr
		if addr == v {
			return Dropped
		}
		if in, ok := addr.(*ssa.IndexAddr); ok { // perhaps the arguments of a variadic call
			addr = in.X
		}
		if local, ok := addr.(*ssa.Alloc); ok {
			return s.useOf(local)
		}
	case *ssa.Call:
		return s.useByCall(user, v)
	}
	return Handled
}

// useByCall follows an error through a function that only wraps, filters or tests it.
func (s errorSearch) useByCall(call *ssa.Call, v ssa.Value) ErrorUse {
	if body := s.staticBody(call); body != nil {
		if i := slices.Index(call.Call.Args, v); i >= 0 {
			inner := errorSearch{model: s.model, seen: s.seen}
			if !s.seen[body.Params[i]] && inner.useOf(body.Params[i]) == Handled {
				return Handled
			}
			return s.useOf(call)
		}
	}
	callee := calleeOf(call)
	isOwnMethod := call.Call.IsInvoke() && call.Call.Value == v && is[*types.Basic](call.Type())
	wrapsOrTests := callee != nil && callee.Pkg() != nil && callee.Pkg().Name() == "errors" && callee.Name() != "As"
	if isOwnMethod || wrapsOrTests || fullName(callee) == "fmt.Errorf" {
		return s.useOf(call)
	}
	return Handled
}

// reactsIn reports whether a branch does more than log, clean up and return.
func (s errorSearch) reactsIn(branch *ssa.BasicBlock) bool {
	if slices.Contains(s.serving, branch) {
		return false
	}
	return slices.ContainsFunc(branch.Dominees(), s.reactsIn) ||
		slices.ContainsFunc(branch.Instrs, func(instr ssa.Instruction) bool { return s.setsFlag(instr) || s.isReaction(instr) })
}

// mayFailAfter reports whether the function can return an error once instr has run.
func mayFailAfter(instr ssa.Instruction) bool {
	later := blocksAfter(instr.Block())
	return has(instr.Parent(), func(ret *ssa.Return) bool {
		err := returnedError(ret)
		return err != nil && !isNil(err) && (later[ret.Block()] || ret.Block() == instr.Block())
	})
}
