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
	// UsedUp lists what outlives a generation and is used up by it, with one use for each value.
	UsedUp []Use
	// Unready is set if the service is not a task and never calls ready. It is the position
	// of Run, or of the registration if Run is in another package.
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

// services returns the package's services. It also returns the functions that build
// the hooks of a bridge.Service, which run again in each generation.
func (m *model) services() (services []*Service, restartable map[*ssa.Function]bool) {
	regs := m.registrations()
	var sites []site
	for _, fn := range m.funcs {
		for instr := range instructions[ssa.Instruction](fn) {
			funcs, _, _ := m.registeredBy(instr)
			if len(funcs) == 0 {
				continue
			}
			sites = append(sites, site{instr, funcs})
			for _, t := range m.targets(funcs) {
				if t.body != nil && !regs.runDirectly(t) {
					m.serviceFuncs[t.body] = true
				}
			}
		}
	}

	restartable = map[*ssa.Function]bool{}
	for _, s := range sites {
		if bodies := m.bodies(s); len(bodies) > 0 {
			services = append(services, m.service(bodies, regs))
			if call, ok := s.at.(*ssa.Call); ok && calleeName(call) == bridgeService {
				m.markReach(bodies[0].body, restartable)
			}
		}
	}
	for _, fn := range m.funcs {
		if obj := objectOf(fn); obj != nil && isRun(obj) {
			services = append(services, m.service([]*Body{m.body(target{body: fn, obj: obj}, fn.Pos())}, regs))
		}
	}
	return append(services, regs.unready...), restartable
}

// site is an instruction that makes functions into a service.
type site struct {
	at    ssa.Instruction
	funcs []ssa.Value
}

const bridgeService = lifecyclePath + "/bridge.Service"

// registeredBy returns the functions that instr makes into a service, a start hook
// and a stop hook.
func (m *model) registeredBy(instr ssa.Instruction) (service, start, stop []ssa.Value) {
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
		switch args := instr.Call.Args; calleeName(instr) {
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
			if t, ok := m.calledTarget(origin, ""); ok {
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
	b := &Body{target: t, Effects: placedAt(namedAt, s.effectsOf(t)), summary: &s.summary}
	if t.body != nil {
		b.Syntax = t.body.Syntax()
	}
	return b
}

// placedAt gives pos to the effects that have no position in this package.
func placedAt(pos token.Pos, effects []Effect) []Effect {
	for i := range effects {
		e := &effects[i]
		e.Pos, e.Use = cmp.Or(e.Pos, pos), cmp.Or(e.Use, pos)
	}
	return effects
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
			return u.Resource == Channel && regs.always(u.Body.target, Task) // how a task says that it is done
		})
	}
	// A service that can finish by itself may be a task, which need not call ready. It is
	// reported only if a registration shows that it is not one.
	if b := bodies[0]; b.body != nil && takesReady(b.body.Signature) && ignoresReady(b.body) && !regs.always(b.target, Task) &&
		(m.runsUntilStopped(b.body) || regs.without(b.target, Task) && maySucceed(b.body)) {
		svc.Unready = b.body.Pos()
	}
	return svc
}

func ignoresReady(run *ssa.Function) bool {
	return len(*run.Params[len(run.Params)-1].Referrers()) == 0
}

// runsUntilStopped reports whether fn serves, loops or waits until it is stopped.
func (m *model) runsUntilStopped(fn *ssa.Function) bool {
	return slices.ContainsFunc(m.summaryOf(fn).effects, func(e Effect) bool {
		return e.Kind == Serves && e.Mode != UnknownTime || (e.Kind == Loops || e.Kind == Waits) && e.Mode == Inline
	})
}

func maySucceed(fn *ssa.Function) bool {
	return has(fn, func(ret *ssa.Return) bool {
		return ret.Block() != fn.Recover && !fails(ret) && loadedFrom(returnedError(ret)) == nil
	})
}
