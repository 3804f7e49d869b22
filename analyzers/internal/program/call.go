package program

import (
	"cmp"
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// target is a function that a call may reach.
type target struct {
	body *ssa.Function // nil if it is not in this package
	obj  *types.Func   // nil for a literal
	recv ssa.Value     // of a method value
	via  []Step        // from the receiver to the embedded field that has the method
}

// targetOf returns the function that v names, if it names one.
func (m *model) targetOf(v ssa.Value) (target, bool) {
	var t target
	v = unwrap(v)
	if closure, ok := v.(*ssa.MakeClosure); ok {
		v = closure.Fn
		if v.Parent() == nil {
			t.recv = closure.Bindings[0]
		}
	}
	fn, ok := v.(*ssa.Function)
	if !ok {
		return t, false
	}
	t.obj = objectOf(fn)
	if fn.Parent() != nil {
		t.body = fn
	} else {
		t.body = m.bodyOf(t.obj)
	}
	return t, true
}

// methodOf returns the method that a value of type t has under name.
func (m *model) methodOf(t types.Type, name string) (target, bool) {
	obj, index, _ := types.LookupFieldOrMethod(t, true, m.pass.Pkg, name)
	method, ok := obj.(*types.Func)
	if !ok {
		return target{}, false
	}
	var via []Step
	for _, i := range index[:len(index)-1] {
		via = append(via, valueOf(t, i)...)
		_, embedded := field(t, i)
		t = embedded.Type()
	}
	return target{body: m.bodyOf(method), obj: method.Origin(), via: via}, true
}

func (t target) isAbstract() bool {
	return t.obj != nil && t.obj.Signature().Recv() != nil && types.IsInterface(t.obj.Signature().Recv().Type())
}

// effectsOf returns the effects of t, with Refs to t's own parameters.
func (s *summarizer) effectsOf(t target) []Effect {
	effects := s.marked(t.obj)
	marked := len(effects) > 0
	if t.body != nil && known(t.obj) == nil {
		s.reaches = append(s.reaches, t.body)
		effects = append(effects, s.summaryOf(t.body).effects...)
	} else if t.obj != nil {
		s.writes = append(s.writes, s.factOf(t.obj).Writes...)
		effects = append(effects, s.declared(t.obj)...)
	}
	if action := actionKey(t.obj); action != "" {
		s.writes = append(s.writes, action)
	}
	effects = slices.DeleteFunc(effects, func(e Effect) bool { // the directive replaces what is known about the type's fields
		return marked && e.Kind == UsesUp && e.Resource != Marked && e.Ref.Param == 1
	})
	for i := range effects {
		if r := &effects[i].Ref; r.Param == 1 {
			r.Path = slices.Concat(t.via, r.Path)
		}
	}
	return effects
}

// doesInline reports whether the function that call names has an effect of the kind
// before it returns.
func (m *model) doesInline(call *ssa.Call, kind Kind) bool {
	callee := target{body: m.staticBody(call), obj: calleeOf(call)}
	effects := (&summarizer{model: m}).effectsOf(callee)
	return slices.ContainsFunc(effects, func(e Effect) bool { return e.Kind == kind && e.Mode == Inline })
}

func (s *summarizer) call(call ssa.CallInstruction) []Effect {
	c, callee := call.Common(), calleeOf(call)
	if isBuiltin(call, "close") {
		return s.restated(call, target{}, []Effect{usesUp(Channel, "close", Ref{Param: 1})}, c.Args)
	} else if _, builtin := c.Value.(*ssa.Builtin); builtin {
		return nil
	}
	if fullName(callee) == "sync.Once.Do" {
		return s.once(call)
	}

	var effects []Effect
	if c.IsInvoke() {
		effects = s.invoke(call, c.Method, c.Value, c.Args)
	} else {
		effects = s.callValue(call, c.Value, c.Args)
	}
	effects = slices.Concat(effects, s.usedContexts(call), s.startedCommand(call), s.signals(call))
	if callee != nil && callee.Name() == "Register" && !failsOnDuplicate(call) {
		effects = slices.DeleteFunc(effects, func(e Effect) bool { return e.Resource == Registry && e.Name == "Register" })
	}
	for i := range effects {
		if e := &effects[i]; e.Kind == Serves {
			s.followError(e, call)
		} else if e.Kind == calls {
			s.followError(e, call)
			s.followContext(e, call)
		} else if e.Kind == Loops && s.expectsEOF() {
			e.Mode = UnknownTime
		}
	}
	if _, spawned := call.(*ssa.Go); spawned {
		effects = append(inBackground(effects, call.Pos()), Effect{Kind: starts})
	}

	dynamic := c.StaticCallee() == nil
	for _, arg := range c.Args {
		effects = append(effects, s.argument(call, arg)...)
		switch pointer, ok := arg.Type().(*types.Pointer); {
		case !ok:
		case !isAggregate(pointer.Elem()) && s.keyOf(arg) != "":
			s.write(call, arg) // f(&s.field)
		case dynamic:
			s.writes = append(s.writes, wholeKey(pointer)) // s.builder.Build(s)
		}
	}
	return effects
}

// apply returns the effects of calling t, with Refs to the caller's values.
func (s *summarizer) apply(at ssa.Instruction, t target, args []ssa.Value) []Effect {
	if t.recv != nil && t.isAbstract() {
		return s.invoke(at, t.obj, t.recv, args)
	} else if t.recv != nil {
		args = slices.Concat([]ssa.Value{t.recv}, args)
	}
	return s.restated(at, t, s.effectsOf(t), args)
}

// restated turns the effects of t into those of a call of it with args.
func (s *summarizer) restated(at ssa.Instruction, t target, effects []Effect, args []ssa.Value) []Effect {
	var out []Effect
	for _, e := range effects {
		// If a helper uses up its argument, the line to change is the call of the helper.
		given := e.Ref.Param > 0 && len(e.Ref.keys()) == 0 && e.Kind == UsesUp
		e.Pos = cmp.Or(at.Pos(), e.Pos)
		if given || !e.Use.IsValid() {
			e.Use = e.Pos
		}
		var root ssa.Value
		if e.Ref.captured != nil {
			root = e.Ref.captured
		} else if 0 < e.Ref.Param && e.Ref.Param <= len(args) {
			root = args[e.Ref.Param-1]
		}
		switch {
		case !e.Ref.valid():
			out = append(out, e)
		case e.Kind == calls && root != nil:
			out = append(out, s.resolve(at, e, root, nil)...)
		case e.Kind == Loops || e.Kind == Waits:
			out = append(out, s.until(at, root, e)...)
		default:
			if e.Kind == KeepsContext {
				into := s.restate(at, e.Into, args, new(int))
				if len(into) == 0 {
					continue
				}
				e.Into = into[0]
			}
			if e.Kind == UsesUp && e.Ref.captured == nil {
				e.Guards = union(e.Guards, e.Ref.keys())
			}
			e.Unconfirmed = e.Unconfirmed && (e.Resource != Once || t.obj == nil || !startsOrStops.MatchString(t.obj.Name()))
			for _, r := range s.restate(at, e.Ref, args, new(int)) {
				e.Ref = r
				out = append(out, e)
			}
		}
	}
	return out
}

func union(a, b []string) []string {
	all := slices.Concat(a, b)
	slices.Sort(all)
	return slices.Compact(all)
}
