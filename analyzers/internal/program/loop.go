package program

import (
	"go/ast"
	"go/token"
	"go/types"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// stopName matches a channel that means "shut down". "done" may as well mean that
// the work is finished.
var stopName = regexp.MustCompile(`(?i)\.?(stop|quit|shutdown|closing)[a-z]*(@\d+)?$`)

// loopSearch looks for a loop that only a stop or a failure can end.
type loopSearch struct {
	*summarizer
	ctx ssa.Value // the context whose end stops the loop, if any
}

func (s *summarizer) endlessLoop() []Effect {
	if !slices.ContainsFunc(s.fn.Blocks, isLoopHead) {
		return nil
	}
	l := loopSearch{summarizer: s}
	for _, head := range s.fn.Blocks {
		if !isLoopHead(head) {
			continue
		}
		l.ctx = nil
		blocks := l.reachable(head)
		waits := slices.ContainsFunc(blocks, waitsIn)
		if slices.ContainsFunc(blocks, func(b *ssa.BasicBlock) bool { return leaves(b, waits) }) {
			continue
		}
		if pos := loopPos(s.fn, head, blocks); pos.IsValid() {
			at := head.Instrs[len(head.Instrs)-1]
			if instr, ok := l.ctx.(ssa.Instruction); ok {
				at = instr
			}
			return s.guarded(head.Instrs[0], s.until(at, l.ctx, Effect{Kind: Loops, Name: "a loop", Pos: pos, Use: pos}))
		}
	}
	return nil
}

func isLoopHead(b *ssa.BasicBlock) bool { return slices.ContainsFunc(b.Preds, b.Dominates) }

// reachable returns the blocks that can follow head while nothing is stopping.
func (l *loopSearch) reachable(head *ssa.BasicBlock) []*ssa.BasicBlock {
	blocks, seen := []*ssa.BasicBlock{head}, map[*ssa.BasicBlock]bool{head: true}
	for i := 0; i < len(blocks); i++ {
		for branch, next := range blocks[i].Succs {
			if cond := branchOf(blocks[i]); !seen[next] && (cond == nil || !l.meansStop(cond, branch == 0)) {
				blocks, seen[next] = append(blocks, next), true
			}
		}
	}
	return blocks
}

// meansStop reports whether cond has the given value only when the program stops.
func (l *loopSearch) meansStop(cond ssa.Value, holds bool) bool {
	if tested, null := nilTest(cond, holds); tested != nil {
		if ctx := contextAsked(tested, "Err"); ctx != nil && !null {
			l.ctx = ctx
			return true
		}
		return !null && isError(tested.Type()) && isAcceptResult(tested)
	}
	switch cond := cond.(type) {
	case *ssa.Extract: // the ok of a receive
		recv, ok := cond.Tuple.(*ssa.UnOp)
		return ok && !holds && cond.Index == 1 && l.staysOpen(recv.X)
	case *ssa.BinOp: // the choice of a select
		chosen, _ := cond.X.(*ssa.Extract)
		index, _ := cond.Y.(*ssa.Const)
		if chosen == nil || index == nil || chosen.Index != 0 || !holds {
			return false
		}
		if sel, ok := chosen.Tuple.(*ssa.Select); ok {
			ch := sel.States[index.Int64()].Chan
			if ctx := doneOf(ch); ctx != nil {
				l.ctx = ctx
				return true
			}
			return stopName.MatchString(l.keyOf(loadedFrom(ch))) && l.staysOpen(ch)
		}
	}
	return false
}

// staysOpen reports whether ch is a ticker's, or is made in this package before the
// function runs and is closed only to stop.
func (l *loopSearch) staysOpen(ch ssa.Value) bool {
	addr := loadedFrom(ch)
	key := l.keyOf(addr)
	if key == "time.Ticker.C" || calleeName(ch) == "time.Tick" {
		return true
	}
	if len(l.stores[key]) == 0 || l.isNew(l.fn, addr) || slices.ContainsFunc(l.origins(ch), func(v ssa.Value) bool {
		_, made := v.(*ssa.MakeChan)
		return !made
	}) {
		return false
	}
	return !slices.ContainsFunc(l.closers[key], func(closer *ssa.Function) bool {
		name := strings.ToLower(closer.Name())
		return !strings.Contains(name, "stop") && !strings.Contains(name, "close") && !strings.Contains(name, "shutdown") && !l.isOnStop(closer)
	})
}

func (m *model) isOnStop(fn *ssa.Function) bool {
	return fn.Parent() != nil && has(fn.Parent(), func(store *ssa.Store) bool {
		t, _ := m.targetOf(store.Val)
		return t.body == fn && m.keyOf(store.Addr) == fxPath+".Hook.OnStop"
	})
}

// expectsEOF reports whether the function reads io.EOF, and so may treat a loop's error
// as its normal end.
func (s *summarizer) expectsEOF() bool {
	return has(s.fn, func(read *ssa.UnOp) bool { return isError(read.Type()) && s.keyOf(read.X) == "io.EOF" })
}

func isAcceptResult(v ssa.Value) bool {
	call, _ := resultOf(v)
	return call != nil && isAccept(calleeOf(call))
}

func carriesTime(ch ssa.Value) bool {
	t, ok := ch.Type().Underlying().(*types.Chan)
	return ok && typeName(t.Elem()) == "time.Time"
}

// waitsIn reports whether b waits for time to pass or for something to arrive. A
// loop that never waits may be reading its input, and then an error is its normal end.
func waitsIn(b *ssa.BasicBlock) bool {
	return slices.ContainsFunc(b.Instrs, func(instr ssa.Instruction) bool {
		switch instr := instr.(type) {
		case *ssa.Select:
			return instr.Blocking
		case *ssa.UnOp:
			return instr.Op == token.ARROW
		case *ssa.Call:
			return calleeName(instr) == "time.Sleep" || isAcceptResult(instr)
		}
		return false
	})
}

// leaves reports whether b returns; with exceptFailures, whether it may do so with success.
func leaves(b *ssa.BasicBlock, exceptFailures bool) bool {
	ret, ok := b.Instrs[len(b.Instrs)-1].(*ssa.Return)
	return ok && (!exceptFailures || !fails(ret))
}

// fails reports whether ret surely returns an error.
func fails(ret *ssa.Return) bool {
	err := returnedError(ret)
	if err == nil {
		return false
	}
	if name := calleeName(err); name == "fmt.Errorf" || name == "errors.New" {
		return true
	}
	for cond, holds := range conditions(ret.Block()) {
		if tested, null := nilTest(cond, holds); tested == err && !null {
			return true
		}
	}
	return false
}

// returnedError returns the error result of ret, or nil. In a function that defers,
// results pass through variables.
func returnedError(ret *ssa.Return) ssa.Value {
	if len(ret.Results) == 0 || !isError(ret.Results[len(ret.Results)-1].Type()) {
		return nil
	}
	err := ret.Results[len(ret.Results)-1]
	for _, instr := range slices.Backward(ret.Block().Instrs) {
		if store, ok := instr.(*ssa.Store); ok && store.Addr == loadedFrom(err) {
			return store.Val
		}
	}
	return err
}

// loopPos finds the loop statement whose blocks begin at head.
func loopPos(fn *ssa.Function, head *ssa.BasicBlock, blocks []*ssa.BasicBlock) token.Pos {
	var inside token.Pos
	for _, b := range blocks {
		for _, instr := range b.Instrs {
			if _, phi := instr.(*ssa.Phi); !phi && !inside.IsValid() && head.Dominates(b) {
				inside = instr.Pos()
			}
		}
	}
	if fn.Syntax() == nil {
		return token.NoPos
	}
	for node := range ast.Preorder(fn.Syntax()) {
		switch node.(type) {
		case *ast.ForStmt, *ast.RangeStmt:
			if !inside.IsValid() || node.Pos() <= inside && inside < node.End() {
				return node.Pos()
			}
		}
	}
	return token.NoPos
}
