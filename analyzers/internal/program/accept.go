package program

import (
	"go/token"
	"go/types"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// AcceptLoop is the Name of a [Serves] effect that was recognized by its loop around
// a listener's Accept. This is how a server is found without knowing its framework.
const AcceptLoop = "an accept loop"

// isAccept reports whether fn is a listener's method that waits for one connection.
// It goes by shape, because listeners such as QUIC's do not implement net.Listener.
func isAccept(fn *types.Func) bool {
	if fn == nil || !strings.HasPrefix(fn.Name(), "Accept") {
		return false
	}
	recv, results := fn.Signature().Recv(), fn.Signature().Results()
	if recv == nil || results.Len() != 2 || !isError(results.At(1).Type()) {
		return false
	}
	return hasMethod(recv.Type(), "Addr") || hasMethod(results.At(0).Type(), "RemoteAddr")
}

// acceptLoops returns a Serves effect for each loop of the function that accepts
// connections until it is stopped or fails.
func (s *summarizer) acceptLoops() []Effect {
	var effects []Effect
	for _, head := range s.fn.Blocks {
		if !isLoopHead(head) {
			continue
		}
		loop := loopBlocks(head)
		accept := s.acceptIn(loop)
		if accept == nil || s.mayFinish(loop) {
			continue
		}
		pos := loopPos(s.fn, head, loop)
		if !pos.IsValid() { // a loop made with goto
			pos = accept.Pos()
		}
		serves := Effect{Kind: Serves, Name: AcceptLoop, Pos: pos, Use: pos}
		// A loop with no way out cannot fail, so it has no error to lose.
		if len(exitsOf(loop)) > 0 {
			serves.ErrorUse = s.errorUseAt(accept, loop)
		}
		effects = append(effects, s.guarded(head.Instrs[0], []Effect{serves})...)
	}
	return effects
}

// loopBlocks returns head, and the blocks after it from which it can be reached again.
func loopBlocks(head *ssa.BasicBlock) []*ssa.BasicBlock {
	blocks, seen := []*ssa.BasicBlock{head}, map[*ssa.BasicBlock]bool{head: true}
	for i := 0; i < len(blocks); i++ {
		for _, before := range blocks[i].Preds {
			if !seen[before] && head.Dominates(before) {
				seen[before] = true
				blocks = append(blocks, before)
			}
		}
	}
	return blocks
}

// acceptIn returns a call in the loop that accepts a connection, itself or through
// helpers. It returns nil if there is none.
func (s *summarizer) acceptIn(loop []*ssa.BasicBlock) *ssa.Call {
	for _, block := range loop {
		for _, instr := range block.Instrs {
			if call, ok := instr.(*ssa.Call); ok && s.doesInline(call, accepts) {
				return call
			}
		}
	}
	return nil
}

// loopExit is a branch out of a loop. It is taken when cond has the value holds.
type loopExit struct {
	from, to *ssa.BasicBlock
	cond     ssa.Value
	holds    bool
}

func exitsOf(loop []*ssa.BasicBlock) []loopExit {
	var exits []loopExit
	for _, block := range loop {
		for branch, next := range block.Succs {
			if !slices.Contains(loop, next) {
				exits = append(exits, loopExit{block, next, branchOf(block), branch == 0})
			}
		}
	}
	return exits
}

// mayFinish reports whether the loop can end without a failure or a stop. Such a loop
// is no server: it retries one Accept, or waits for a number of peers.
func (s *summarizer) mayFinish(loop []*ssa.BasicBlock) bool {
	return slices.ContainsFunc(exitsOf(loop), func(exit loopExit) bool {
		switch last := exit.to.Instrs[len(exit.to.Instrs)-1].(type) {
		case *ssa.Panic:
			return false
		case *ssa.Return:
			if fails(last) {
				return false
			}
		}
		for cond, holds := range conditions(exit.from) {
			test, ok := cond.(ssa.Instruction)
			if ok && slices.Contains(loop, test.Block()) && meansFailure(cond, holds) {
				return false
			}
		}
		return !meansFailure(exit.cond, exit.holds) && !s.testsForStop(exit.cond, 0)
	})
}

// meansFailure reports whether cond has the value holds only if there is an error.
func meansFailure(cond ssa.Value, holds bool) bool {
	if tested, null := nilTest(cond, holds); tested != nil {
		return !null && isError(tested.Type())
	}
	if comparison, ok := cond.(*ssa.BinOp); ok {
		return isError(comparison.X.Type()) && (comparison.Op == token.EQL) == holds
	}
	return holds && calleeName(cond) == "errors.Is"
}

// stopFlagName matches a field or function that says whether a server still runs.
var stopFlagName = regexp.MustCompile(`(?i)(stop|quit|shut|clos|exit|cancel|done|drain|run|start|serving|listening|active|alive|state)[^.]*$`)

// testsForStop reports whether cond is the choice of a select, or reads a flag that
// says whether to stop.
func (s *summarizer) testsForStop(cond ssa.Value, depth int) bool {
	if depth > maxOperators {
		return false
	}
	switch cond := cond.(type) {
	case *ssa.Select:
		return !slices.ContainsFunc(cond.States, func(state *ssa.SelectState) bool { return carriesTime(state.Chan) })
	case *ssa.Extract:
		return s.testsForStop(cond.Tuple, depth+1)
	case *ssa.BinOp:
		return (cond.Op == token.EQL || cond.Op == token.NEQ) && s.testsForStop(cond.X, depth+1)
	case *ssa.UnOp:
		return stopFlagName.MatchString(s.keyOf(cond.X)) || s.testsForStop(cond.X, depth+1)
	case *ssa.Call:
		name := calleeName(cond)
		if strings.HasPrefix(name, "sync/atomic.") {
			name = s.keyOf(cond.Call.Args[0])
		}
		return stopFlagName.MatchString(name)
	}
	return false
}
