package program

import (
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// followError updates the fate of a server's error, which is the result of call if
// the callee returned it.
func (s *summarizer) followError(e *Effect, call ssa.CallInstruction) {
	if e.Fate == Returned {
		e.Fate, e.Use = Dropped, call.Pos()
		if result := call.Value(); result != nil {
			e.Fate = fateOf(result, map[ssa.Value]bool{})
		}
	}
	if _, spawned := call.(*ssa.Go); e.Fate == Dropped && e.Mode == Inline && !spawned && reactsAfter(call) {
		e.Fate = Handled
	}
}

// carriesServeError reports whether ch is the function's own channel, on which its
// goroutines send nothing but what their servers end with.
func (s *summarizer) carriesServeError(ch ssa.Value) bool {
	if t, ok := ch.Type().Underlying().(*types.Chan); !ok || !isError(t.Elem()) {
		return false
	}
	made := s.localOrigins(ch)
	if len(made) != 1 || made[0].Parent() != s.fn {
		return false
	}
	isIt := func(v ssa.Value) bool {
		return types.Identical(v.Type(), ch.Type()) && slices.Contains(s.localOrigins(v), made[0])
	}
	served := false
	for _, fn := range append([]*ssa.Function{s.fn}, s.fn.AnonFuncs...) {
		for send := range instructions[*ssa.Send](fn) {
			if call, _ := resultOf(send.X); isIt(send.Chan) {
				if served = call != nil && slices.ContainsFunc(known(calleeOf(call)), func(e Effect) bool { return e.Kind == Serves }); !served {
					return false
				}
			}
		}
		handsItOn := has(fn, func(call ssa.CallInstruction) bool {
			return !isBuiltin(call, "close") && slices.ContainsFunc(call.Common().Args, func(arg ssa.Value) bool { return isIt(unwrap(arg)) })
		})
		if handsItOn {
			return false
		}
	}
	return served
}

// closesBefore reports whether the function may have ended a server by the time of wait.
func closesBefore(wait ssa.Instruction) bool {
	return has(wait.Parent(), func(call *ssa.Call) bool {
		callee := calleeOf(call)
		return callee != nil && stops(callee.Name()) && !precedes(wait, call)
	})
}

// fateOf says what a function does with err. Comparing it is no use of it, unless
// something is then done.
func fateOf(err ssa.Value, seen map[ssa.Value]bool) Fate {
	fate := Dropped
	if seen[err] {
		return fate
	}
	seen[err] = true
	for _, use := range *err.Referrers() {
		next := Handled
		switch use := use.(type) {
		case *ssa.Return:
			next = Returned
		case *ssa.Store:
			if ret, ok := use.Block().Instrs[len(use.Block().Instrs)-1].(*ssa.Return); ok && returnedError(ret) == err {
				next = Returned
			}
		case *ssa.If:
			if !slices.ContainsFunc(use.Block().Succs, acts) {
				next = Dropped
			}
		case *ssa.Phi, *ssa.BinOp, *ssa.UnOp, *ssa.Extract:
			v, _ := use.(ssa.Value)
			next = fateOf(v, seen)
		case *ssa.Call:
			if producer(use) == "errors.Is" {
				next = fateOf(use, seen)
			}
		}
		fate = min(fate, next)
	}
	return fate
}

// acts reports whether a branch does anything but test and return.
func acts(branch *ssa.BasicBlock) bool {
	return slices.ContainsFunc(branch.Dominees(), acts) || slices.ContainsFunc(branch.Instrs, func(instr ssa.Instruction) bool {
		switch instr := instr.(type) {
		case *ssa.Call:
			return producer(instr) != "errors.Is"
		case *ssa.Store:
			_, local := instr.Addr.(*ssa.Alloc)
			return !local
		case *ssa.Send, *ssa.Select, *ssa.Panic, *ssa.Go:
			return true
		}
		return false
	})
}

// reactsAfter reports whether the function may end the program, or tell someone who
// can, once serve returns.
func reactsAfter(serve ssa.CallInstruction) bool {
	return has(serve.Parent(), func(instr ssa.Instruction) bool {
		if _, deferred := instr.(*ssa.Defer); !deferred && !precedes(serve, instr) {
			return false
		}
		switch instr := instr.(type) {
		case *ssa.Send, *ssa.Select, *ssa.Panic:
			return true
		case ssa.CallInstruction:
			callee := calleeOf(instr)
			if callee == nil || callee.Pkg() == nil {
				return !isBuiltin(instr, "close")
			}
			bookkeeping := callee.Name() == "Close" || slices.Contains([]string{"sync", "fmt", "errors"}, callee.Pkg().Path())
			return isFatal(callee) || !bookkeeping && !slices.Contains(loggers, callee.Pkg().Path())
		}
		return false
	})
}
