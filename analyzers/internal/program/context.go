package program

import (
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// doneOf returns the context of which ch is the Done channel, or nil.
func doneOf(ch ssa.Value) ssa.Value { return contextAsked(ch, "Done") }

func contextAsked(result ssa.Value, method string) ssa.Value {
	if call, ok := result.(*ssa.Call); ok && call.Call.IsInvoke() && call.Call.Method.Name() == method && isContext(call.Call.Value.Type()) {
		return call.Call.Value
	}
	return nil
}

// usedContexts returns the contexts on which a call depends, unless the callee has
// been analyzed and its own effects say so.
func (s *summarizer) usedContexts(call ssa.CallInstruction) []Effect {
	c, callee := call.Common(), calleeOf(call)
	used := c.Args
	if c.IsInvoke() && isContext(c.Value.Type()) && (c.Method.Name() == "Done" || c.Method.Name() == "Err") {
		used = []ssa.Value{c.Value}
	} else if !slices.ContainsFunc(used, func(v ssa.Value) bool { return isContext(v.Type()) }) ||
		s.staticBody(call) != nil || s.factOf(callee).IdleContext || readsOnlyValues(callee) {
		return nil
	}
	var effects []Effect
	for _, v := range used {
		if isContext(v.Type()) {
			for _, r := range s.refs(call, v) {
				effects = append(effects, Effect{Kind: UsesContext, Ref: r, Pos: call.Pos(), Use: call.Pos()})
			}
		}
	}
	return effects
}

// followContext records which context call passes on to e, a call of unknown code.
func (s *summarizer) followContext(e *Effect, call ssa.CallInstruction) {
	passesOwn := false
	for _, arg := range call.Common().Args {
		if isContext(arg.Type()) {
			passesOwn = passesOwn || slices.ContainsFunc(s.refs(call, arg), func(r Ref) bool { return r.Param > 0 && len(r.Path) == 0 })
			e.TimedContext = e.TimedContext || s.endsByItself(arg, 0)
		}
	}
	e.OtherContext = e.OtherContext || !passesOwn
}

// readsOnlyValues recognizes functions that log, derive a context or look into one.
func readsOnlyValues(fn *types.Func) bool {
	if fn == nil || fn.Pkg() == nil {
		return false
	}
	results := fn.Signature().Results()
	return fn.Pkg().Path() == "context" || slices.Contains(loggers, fn.Pkg().Path()) ||
		strings.HasPrefix(fn.Pkg().Path(), "go.opentelemetry.io/otel/metric") ||
		strings.Contains(fn.Name(), "From") && strings.HasSuffix(fn.Name(), "Context") ||
		slices.ContainsFunc(slices.Collect(results.Variables()), func(v *types.Var) bool { return isContext(v.Type()) })
}

// keptContexts returns the contexts that a store keeps after the function has returned:
// the value itself, a field of it, or what a server's BaseContext returns.
func (s *summarizer) keptContexts(store *ssa.Store) []Effect {
	var kept []Ref
	if t := store.Val.Type(); isContext(t) {
		kept = s.refs(store, store.Val)
	} else {
		for i := range fieldCount(t) {
			if _, v := field(t, i); isContext(v.Type()) && typeName(t) != "net/http.Request" {
				kept = append(kept, s.refs(store, store.Val, valueOf(t, i)...)...)
			}
		}
	}
	var into []Ref
	if t, ok := s.targetOf(store.Val); ok && t.body != nil && s.keyOf(store.Addr) == "net/http.Server.BaseContext" {
		into = []Ref{{Global: "net/http.Server.BaseContext"}}
		for _, r := range s.returned(t.body, 0, nil) {
			kept = append(kept, s.restate(store, r, nil, new(int))...)
		}
	} else if len(kept) > 0 {
		into = s.refs(store, store.Addr)
	}
	if len(kept) == 0 || len(into) == 0 || s.onlyInspected(s.keyOf(store.Addr)) {
		return nil
	}
	return []Effect{{Kind: KeepsContext, Ref: kept[0], Into: into[0], Pos: store.Pos(), Use: store.Pos()}}
}

// onlyInspected reports whether the package reads the context under key, and only for
// its deadline or values.
func (m *model) onlyInspected(key string) bool {
	inspected := false
	for _, fn := range m.funcs {
		for read := range instructions[*ssa.UnOp](fn) {
			if !isContext(read.Type()) || m.keyOf(read.X) != key {
				continue
			}
			for _, use := range *read.Referrers() {
				if call, ok := use.(*ssa.Call); !ok || contextAsked(call, "Deadline") == nil && contextAsked(call, "Value") == nil {
					return false
				}
				inspected = true
			}
		}
	}
	return inspected
}

// dependsOnStopCause reports whether v depends on why a generation ends, and so may tell
// a restart from the program's stop.
func dependsOnStopCause(v ssa.Value, depth int) bool {
	if name := calleeName(v); name == "context.Cause" || name == lifecyclePath+".ProgramStopping" {
		return true
	}
	instr, ok := v.(ssa.Instruction)
	return ok && depth < maxOperators && slices.ContainsFunc(instr.Operands(nil), func(operand *ssa.Value) bool {
		return dependsOnStopCause(*operand, depth+1)
	})
}

// startedCommand returns the context of a command that is started and not waited
// for, and so is killed when that ends.
func (s *summarizer) startedCommand(start ssa.CallInstruction) []Effect {
	if fullName(calleeOf(start)) != "os/exec.Cmd.Start" ||
		has(s.fn, func(call *ssa.Call) bool { return calleeName(call) == "os/exec.Cmd.Wait" }) {
		return nil
	}
	var effects []Effect
	for _, origin := range s.localOrigins(start.Common().Args[0]) {
		if made, _ := resultOf(origin); calleeName(origin) == "os/exec.CommandContext" && made.Parent() == s.fn {
			for _, r := range s.refs(made, made.Call.Args[0]) {
				effects = append(effects, Effect{Kind: KeepsContext, Ref: r, Into: Ref{Global: "a running command"}, Pos: made.Pos(), Use: made.Pos()})
			}
		}
	}
	return effects
}

func isCancel(t types.Type) bool { return strings.HasPrefix(typeName(t), "context.Cancel") }

// until restates e, which lasts until the context at its path from v ends, for the
// function of at. It returns nothing if that context ends by itself.
func (s *summarizer) until(at ssa.Instruction, v ssa.Value, e Effect) []Effect {
	path := e.Ref.Path
	e.Ref = Ref{}
	if v == nil {
		return []Effect{e}
	}
	if refs := s.refs(at, v, path...); len(refs) > 0 {
		e.Ref = refs[0]
	}
	if local, ok := v.(*ssa.Alloc); ok && local.Parent() == at.Parent() {
		v, path = s.content(at, local, path)
	}
	if e.Mode == Inline && v != nil && len(path) == 0 && s.endsByItself(v, 0) {
		return nil
	}
	return []Effect{e}
}

// endsByItself reports whether ctx may be one that its creator ends: by a timeout, or
// by a cancel function that it does not store for later.
func (m *model) endsByItself(ctx ssa.Value, depth int) bool {
	const maxParents = 4
	return slices.ContainsFunc(m.localOrigins(ctx), func(origin ssa.Value) bool {
		call, _ := resultOf(origin)
		switch name := calleeName(origin); {
		case call == nil, name == "context.Background", name == "context.TODO", name == "context.WithoutCancel":
			return false
		case name == "context.WithValue", name == errgroupPath+".WithContext", strings.HasPrefix(name, "context.WithCancel") && m.storesCancel(call):
			return depth < maxParents && m.endsByItself(call.Call.Args[0], depth+1)
		}
		return true
	})
}

func (m *model) storesCancel(with *ssa.Call) bool {
	return has(with.Parent(), func(store *ssa.Store) bool {
		call, index := resultOf(unwrap(store.Val))
		local, _ := store.Addr.(*ssa.Alloc)
		return call == with && index == 1 && (local == nil || takesLifecycle(local.Parent()))
	})
}

// takesLifecycle reports whether fn is a constructor that can append hooks.
func takesLifecycle(fn *ssa.Function) bool {
	return slices.ContainsFunc(fn.Params, func(p *ssa.Parameter) bool { return typeName(p.Type()) == fxPath+".Lifecycle" })
}

// sharesStructWithContext reports whether cancel is a field of a struct that also holds a context.
func (m *model) sharesStructWithContext(cancel ssa.Value) bool {
	if addr, ok := loadedFrom(cancel).(*ssa.FieldAddr); ok {
		for i := range fieldCount(addr.X.Type()) {
			if _, v := field(addr.X.Type(), i); isContext(v.Type()) {
				return true
			}
		}
	}
	return false
}
