package program

import (
	"go/token"
	"go/types"
	"iter"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// instructions yields those of fn that are a T.
func instructions[T ssa.Instruction](fn *ssa.Function) iter.Seq[T] {
	return func(yield func(T) bool) {
		for _, block := range fn.Blocks {
			for _, instr := range block.Instrs {
				if t, ok := instr.(T); ok && !yield(t) {
					return
				}
			}
		}
	}
}

// has reports whether fn has an instruction that is a T and passes the test.
func has[T ssa.Instruction](fn *ssa.Function, test func(T) bool) bool {
	for instr := range instructions[T](fn) {
		if test(instr) {
			return true
		}
	}
	return false
}

// precedes reports whether a always runs before b, in the same function.
func precedes(a, b ssa.Instruction) bool {
	if block := a.Block(); block == b.Block() {
		return slices.Index(block.Instrs, a) < slices.Index(block.Instrs, b)
	}
	return a.Block().Dominates(b.Block())
}

// blocksAfter returns the blocks that can run after start.
func blocksAfter(start *ssa.BasicBlock) map[*ssa.BasicBlock]bool {
	later := map[*ssa.BasicBlock]bool{}
	for queue := slices.Clone(start.Succs); len(queue) > 0; queue = queue[1:] {
		if block := queue[0]; !later[block] {
			later[block] = true
			queue = append(queue, block.Succs...)
		}
	}
	return later
}

func encloses(outer, inner *ssa.Function) bool {
	for ; inner != nil; inner = inner.Parent() {
		if inner == outer {
			return true
		}
	}
	return false
}

// conditions yields each condition that decides whether block runs, with the value
// that it must have.
func conditions(block *ssa.BasicBlock) iter.Seq2[ssa.Value, bool] {
	return func(yield func(ssa.Value, bool) bool) {
		for ; block != nil; block = block.Idom() {
			if len(block.Preds) != 1 {
				continue
			}
			if cond := branchOf(block.Preds[0]); cond != nil && !yield(cond, block.Preds[0].Succs[0] == block) {
				return
			}
		}
	}
}

func branchOf(block *ssa.BasicBlock) ssa.Value {
	if branch, ok := block.Instrs[len(block.Instrs)-1].(*ssa.If); ok {
		return branch.Cond
	}
	return nil
}

// nilTest returns what cond compares with nil, if anything, and whether that is nil
// when cond has the given value.
func nilTest(cond ssa.Value, holds bool) (tested ssa.Value, null bool) {
	if op, ok := cond.(*ssa.BinOp); ok && isNil(op.Y) {
		return op.X, (op.Op == token.EQL) == holds
	}
	return nil, false
}

func isNil(v ssa.Value) bool {
	c, ok := v.(*ssa.Const)
	return ok && c.IsNil()
}

// unwrap looks through conversions that keep a value's identity.
func unwrap(v ssa.Value) ssa.Value {
	switch v := v.(type) {
	case *ssa.MakeInterface:
		return unwrap(v.X)
	case *ssa.ChangeInterface:
		return unwrap(v.X)
	case *ssa.ChangeType:
		return unwrap(v.X)
	case *ssa.TypeAssert:
		return unwrap(v.X)
	case *ssa.Extract:
		if assert, ok := v.Tuple.(*ssa.TypeAssert); ok && v.Index == 0 {
			return unwrap(assert.X)
		}
	}
	return v
}

// loadedFrom returns the address that v is read from, or nil.
func loadedFrom(v ssa.Value) ssa.Value {
	if op, ok := unwrap(v).(*ssa.UnOp); ok && op.Op == token.MUL {
		return op.X
	}
	return nil
}

// resultOf returns the call of which v is a result, or nil.
func resultOf(v ssa.Value) (call *ssa.Call, index int) {
	if part, ok := v.(*ssa.Extract); ok {
		v, index = part.Tuple, part.Index
	}
	call, _ = v.(*ssa.Call)
	return call, index
}

// calleeName returns the full name of the function of which v is a result, or "".
func calleeName(v ssa.Value) string {
	if call, _ := resultOf(v); call != nil {
		return fullName(calleeOf(call))
	}
	return ""
}

// calleeOf returns the declared function or interface method that is called, or nil.
func calleeOf(call ssa.CallInstruction) *types.Func {
	if c := call.Common(); c.IsInvoke() {
		return c.Method
	} else if fn, ok := c.Value.(*ssa.Function); ok {
		return objectOf(fn)
	}
	return nil
}

func objectOf(fn *ssa.Function) *types.Func {
	if obj, ok := fn.Object().(*types.Func); ok {
		return obj.Origin()
	}
	return nil
}

// staticBody returns the function of this package that a call names, or nil.
func (m *model) staticBody(call ssa.CallInstruction) *ssa.Function {
	if fn := call.Common().StaticCallee(); fn != nil && fn.Parent() != nil {
		return fn
	}
	return m.bodyOf(calleeOf(call))
}

func isBuiltin(call ssa.CallInstruction, name string) bool {
	builtin, ok := call.Common().Value.(*ssa.Builtin)
	return ok && builtin.Name() == name
}

// fullName is "net/http.Serve" for a function and "net/http.Server.Serve" for a method.
func fullName(fn *types.Func) string {
	if fn == nil || fn.Pkg() == nil {
		return ""
	}
	if recv := fn.Signature().Recv(); recv != nil {
		return typeName(recv.Type()) + "." + fn.Name()
	}
	return fn.Pkg().Path() + "." + fn.Name()
}

// shortName is fullName with the package's name for its path.
func shortName(fn *types.Func) string {
	if recv := fn.Signature().Recv(); recv != nil {
		if named := namedOf(recv.Type()); named != nil {
			return named.Pkg().Name() + "." + named.Name() + "." + fn.Name()
		}
		return fn.Name()
	}
	return fn.Pkg().Name() + "." + fn.Name()
}

// namedOf returns the declaration of t or of what it points to, or nil.
func namedOf(t types.Type) *types.TypeName {
	if named, ok := types.Unalias(deref(t)).(*types.Named); ok && named.Obj().Pkg() != nil {
		return named.Obj()
	}
	return nil
}

func typeName(t types.Type) string {
	if named := namedOf(t); named != nil {
		return named.Pkg().Path() + "." + named.Name()
	}
	return ""
}

func deref(t types.Type) types.Type {
	if pointer, ok := types.Unalias(t).(*types.Pointer); ok {
		return pointer.Elem()
	}
	return t
}

func is[T types.Type](t types.Type) bool {
	_, ok := t.Underlying().(T)
	return ok
}

func hasMethod(t types.Type, name string) bool {
	obj, _, _ := types.LookupFieldOrMethod(t, true, nil, name)
	_, ok := obj.(*types.Func)
	return ok
}

func isAggregate(t types.Type) bool { return is[*types.Struct](t) || is[*types.Array](t) }

func isContext(t types.Type) bool {
	named := namedOf(t)
	return named != nil && named.Name() == "Context" && named.Pkg().Path() == "context" && types.IsInterface(t)
}

func isError(t types.Type) bool { return types.Identical(t, types.Universe.Lookup("error").Type()) }

// takesReady reports whether sig is that of a service's Run.
func takesReady(sig *types.Signature) bool {
	return sig.Params().Len() == 2 && sig.Results().Len() == 1 &&
		isContext(sig.Params().At(0).Type()) && isError(sig.Results().At(0).Type()) &&
		types.Identical(sig.Params().At(1).Type(), types.NewSignatureType(nil, nil, nil, nil, nil, false))
}

func isRun(fn *types.Func) bool {
	return fn.Name() == "Run" && fn.Signature().Recv() != nil && takesReady(fn.Signature())
}

// fieldCount returns how many fields t has, as a struct or a pointer to one.
func fieldCount(t types.Type) int {
	if s, ok := deref(t).Underlying().(*types.Struct); ok {
		return s.NumFields()
	}
	return 0
}
