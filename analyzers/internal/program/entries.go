package program

import (
	"cmp"
	"go/ast"
	"go/token"
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// Body is a function that the lifecycle calls.
type Body struct {
	Effects []Effect
	// Syntax is an *ast.FuncDecl or *ast.FuncLit, or nil for a function of another
	// package, whose effects are placed where it is named.
	Syntax ast.Node
	// Start is whether it is a hook that must return before the start goes on.
	Start bool
	// StartContext is whether the context that it is given ends with the start.
	StartContext bool

	target
	summary *summary
}

// Service is code that can run as a generation.
type Service struct {
	Bodies []*Body
	// UsedUp lists what outlives a generation and is used up by it, one use a value.
	UsedUp []Use
	// Unready is set if it is no task and cannot become ready: to its Run, or to its
	// registration if Run is in another package.
	Unready token.Pos
}

// Use is an effect of one of a service's bodies.
type Use struct {
	Effect
	Body *Body
	Made token.Pos // where the value comes from
}

// Source returns the two parts of Syntax, or nils.
func (b *Body) Source() (*ast.FuncType, *ast.BlockStmt) {
	switch fn := b.Syntax.(type) {
	case *ast.FuncDecl:
		return fn.Type, fn.Body
	case *ast.FuncLit:
		return fn.Type, fn.Body
	}
	return nil, nil
}

// IsContext reports whether r is the context that b is given.
func (b *Body) IsContext(r Ref) bool {
	params := b.params()
	return r.Param > 0 && r.Param <= len(params) && len(r.Path) == 0 && isContext(params[r.Param-1].Type())
}

func (b *Body) params() []*types.Var {
	var sig *types.Signature
	if b.body != nil {
		sig = b.body.Signature
	} else {
		sig = b.obj.Signature()
	}
	params := slices.Collect(sig.Params().Variables())
	if sig.Recv() != nil {
		params = slices.Insert(params, 0, sig.Recv())
	}
	return params
}

func (b *Body) paramName(i int) string {
	param := b.params()[i]
	if named := namedOf(param.Type()); named != nil && (b.body == nil || param.Name() == "") {
		return named.Name()
	}
	return param.Name()
}

// site is a place where functions are handed to the lifecycle.
type site struct {
	at    ssa.Instruction
	funcs []ssa.Value
}

func (m *model) entries() (services []*Service, hooks []*Body) {
	regs := m.registrations()
	var adapters, starts, stops []site
	for _, fn := range m.funcs {
		for instr := range instructions[ssa.Instruction](fn) {
			adapted, start, stop := m.handedOver(instr)
			if len(adapted)+len(start)+len(stop) == 0 {
				continue
			}
			adapters = append(adapters, site{instr, adapted})
			starts, stops = append(starts, site{instr, start}), append(stops, site{instr, stop})
			for _, t := range m.targets(adapted) {
				if t.body != nil && !regs.runDirectly(t) {
					m.adapted[t.body] = true
				}
			}
		}
	}

	restartable := map[*ssa.Function]bool{} // what builds the hooks of a bridge.Service
	for _, s := range adapters {
		if bodies := m.bodies(s); len(bodies) > 0 {
			services = append(services, m.service(bodies, regs))
			if call, ok := s.at.(*ssa.Call); ok && producer(call) == bridgeService {
				m.markReach(bodies[0].body, restartable)
			}
		}
	}
	for _, fn := range m.funcs {
		if obj := objectOf(fn); obj != nil && isRun(obj) {
			services = append(services, m.service([]*Body{m.body(target{body: fn, obj: obj}, fn.Pos())}, regs))
		}
	}
	services = append(services, regs.unready...)

	for _, s := range starts {
		call, _ := s.at.(*ssa.Call)
		generation := restartable[s.at.Parent()] || call != nil && producer(call) == lifecyclePath+".Hooks"
		for _, b := range m.bodies(s) {
			b.Start, b.StartContext = true, !generation
			hooks = append(hooks, b)
		}
	}
	for _, s := range stops {
		hooks = append(hooks, m.bodies(s)...)
	}
	return services, hooks
}

const bridgeService = lifecyclePath + "/bridge.Service"

// handedOver returns the functions that instr makes into a service, a start hook
// and a stop hook.
func (m *model) handedOver(instr ssa.Instruction) (service, start, stop []ssa.Value) {
	switch instr := instr.(type) {
	case *ssa.ChangeType:
		if typeName(instr.Type()) == lifecyclePath+".Func" {
			service = []ssa.Value{instr.X}
		}
	case *ssa.Store:
		if addr, ok := instr.Addr.(*ssa.FieldAddr); ok && typeName(addr.X.Type()) == fxPath+".Hook" {
			switch step, _ := field(addr.X.Type(), addr.Field); step.Name {
			case "OnStart":
				start = []ssa.Value{instr.Val}
			case "OnStop":
				stop = []ssa.Value{instr.Val}
			}
		}
	case *ssa.Call:
		switch args := instr.Call.Args; producer(instr) {
		case lifecyclePath + ".Worker", bridgeService:
			service = args
		case lifecyclePath + ".Hooks":
			service, start = args, args[:1]
		case fxPath + ".StartHook", fxPath + ".OnStart":
			start = args
		case fxPath + ".StopHook", fxPath + ".OnStop":
			stop = args
		case fxPath + ".StartStopHook":
			start, stop = args[:1], args[1:]
		}
	}
	return service, start, stop
}

func (m *model) targets(funcs []ssa.Value) []target {
	var all []target
	for _, v := range funcs {
		for _, origin := range m.origins(v) {
			if t, ok := m.targetOf(origin); ok && (t.body != nil || t.obj != nil) {
				all = append(all, t)
			}
		}
	}
	return all
}

func (m *model) bodies(s site) []*Body {
	var all []*Body
	for _, t := range m.targets(s.funcs) {
		pos := s.at.Pos()
		if t.recv != nil {
			pos = cmp.Or(pos, t.recv.Pos())
		}
		all = append(all, m.body(t, cmp.Or(pos, s.at.Parent().Pos())))
	}
	return all
}

func (m *model) body(t target, namedAt token.Pos) *Body {
	s := &summarizer{model: m}
	b := &Body{target: t, Effects: s.effectsOf(t), summary: &s.summary}
	if t.body != nil {
		b.Syntax = t.body.Syntax()
	}
	for i := range b.Effects {
		e := &b.Effects[i]
		e.Pos, e.Use = cmp.Or(e.Pos, namedAt), cmp.Or(e.Use, namedAt)
	}
	return b
}

func (m *model) markReach(fn *ssa.Function, reached map[*ssa.Function]bool) {
	if fn != nil && !reached[fn] {
		reached[fn] = true
		for _, next := range m.summaryOf(fn).reaches {
			m.markReach(next, reached)
		}
	}
}

func (m *model) service(bodies []*Body, regs *registrations) *Service {
	svc := &Service{Bodies: bodies}
	if !slices.ContainsFunc(bodies, func(b *Body) bool { return regs.always(b.target, NoRestart) }) {
		svc.UsedUp = slices.DeleteFunc(m.usedUp(bodies), func(u Use) bool {
			return u.Thing == Channel && regs.always(u.Body.target, Task) // how a task says that it is done
		})
	}
	// One that may finish by itself may be a task, unless it is seen not to be.
	if b := bodies[0]; b.body != nil && takesReady(b.body.Signature) && ignoresReady(b.body) && !regs.always(b.target, Task) &&
		(m.runsOn(b.body) || regs.without(b.target, Task) && maySucceed(b.body)) {
		svc.Unready = b.body.Pos()
	}
	return svc
}

func ignoresReady(run *ssa.Function) bool {
	return len(*run.Params[len(run.Params)-1].Referrers()) == 0
}

// runsOn reports whether fn visibly works until it is stopped.
func (m *model) runsOn(fn *ssa.Function) bool {
	return slices.ContainsFunc(m.summaryOf(fn).effects, func(e Effect) bool {
		return e.Kind == Serves && e.Mode != Sometime || (e.Kind == Loops || e.Kind == Waits) && e.Mode == Inline
	})
}

func maySucceed(fn *ssa.Function) bool {
	return has(fn, func(ret *ssa.Return) bool {
		return ret.Block() != fn.Recover && !fails(ret) && loadedFrom(returnedError(ret)) == nil
	})
}
