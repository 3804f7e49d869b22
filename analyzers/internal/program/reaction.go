package program

import (
	"slices"

	"golang.org/x/tools/go/ssa"
)

// happensAfter reports whether an instruction that passes the test is deferred, or
// can follow serve outside of the loop.
func happensAfter(serve ssa.CallInstruction, loop []*ssa.BasicBlock, test func(ssa.Instruction) bool) bool {
	later := blocksAfter(serve.Block())
	return has(serve.Parent(), func(instr ssa.Instruction) bool {
		_, deferred := instr.(*ssa.Defer)
		follows := later[instr.Block()] && !precedes(instr, serve) || precedes(serve, instr)
		return instr != serve && (deferred || follows) && !slices.Contains(loop, instr.Block()) && test(instr)
	})
}

// isReaction reports whether instr does more than log and clean up. If it does, it
// may end the program, or tell someone who can.
func (m *model) isReaction(instr ssa.Instruction) bool {
	const maxHelpers = 3
	return m.isReactionWithin(instr, maxHelpers)
}

// isReactionWithin is isReaction, and reads helpers of this package to the given depth.
func (m *model) isReactionWithin(instr ssa.Instruction, depth int) bool {
	switch instr := instr.(type) {
	case *ssa.Send, *ssa.Select, *ssa.Panic:
		return true
	case ssa.CallInstruction:
		callee := calleeOf(instr)
		if body := m.staticBody(instr); body != nil && depth > 0 && body.Name() != "Close" {
			return has(body, func(inner ssa.Instruction) bool { return m.setsFlag(inner) || m.isReactionWithin(inner, depth-1) })
		}
		if callee == nil || callee.Pkg() == nil {
			_, builtin := instr.Common().Value.(*ssa.Builtin)
			return !builtin && (callee == nil || callee.Name() != "Error")
		}
		pkg := callee.Pkg()
		cleansUp := callee.Name() == "Close" || pkg.Path() == "sync" || pkg.Path() == "time" && callee.Name() != "AfterFunc"
		formats := pkg.Path() == "fmt" || pkg.Name() == "errors"
		logs := slices.Contains(loggers, pkg.Path()) && !isPanic(callee)
		return isFatal(callee) || !cleansUp && !formats && !logs
	}
	return false
}

// setsFlag reports whether instr closes a channel, or writes a variable that others can read.
func (m *model) setsFlag(instr ssa.Instruction) bool {
	switch instr := instr.(type) {
	case *ssa.Store:
		base, _ := m.placeOf(instr.Addr)
		if in, ok := base.(*ssa.IndexAddr); ok {
			base = in.X
		}
		local, ok := base.(*ssa.Alloc)
		return !ok || local.Parent() != instr.Parent()
	case *ssa.Call:
		return isBuiltin(instr, "close")
	}
	return false
}

// endsProgram reports whether instr exits or asks for the program's stop, itself or
// through the functions that it calls.
func (m *model) endsProgram(instr ssa.Instruction) bool {
	call, ok := instr.(ssa.CallInstruction)
	if !ok {
		return false
	}
	if body := m.staticBody(call); body != nil {
		return len(m.written(func(key string) bool { return key == stopsProgram }, body)) > 0
	}
	callee := calleeOf(call)
	return actionKey(callee) == stopsProgram || slices.Contains(m.factOf(callee).Writes, stopsProgram)
}
