package program

import (
	"go/token"
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// Options is a set of the options that the analyzers need to know.
type Options uint8

// The options.
const (
	NoRestart Options = 1 << iota
	Task
	direct // not an option: another service calls its Run

	unknownOptions = NoRestart | Task
)

// registrations says with which options this package registers each function.
type registrations struct {
	*model
	with    map[any]Options // that some registration has
	lacking map[any]Options // that some registration surely lacks
	unready []*Service      // of other packages
}

func (t target) id() any {
	if t.obj != nil {
		return t.obj
	}
	return t.body
}

func (r *registrations) without(t target, o Options) bool { return r.lacking[t.id()]&o != 0 }

func (r *registrations) always(t target, o Options) bool {
	return r.with[t.id()]&o != 0 && !r.without(t, o)
}

func (r *registrations) runDirectly(t target) bool { return r.with[t.id()]&direct != 0 }

func (m *model) registrations() *registrations {
	r := &registrations{model: m, with: map[any]Options{}, lacking: map[any]Options{}}
	for _, fn := range m.funcs {
		if obj := objectOf(fn); obj != nil && obj.Name() == "LifecycleOptions" && fn.Signature.Recv() != nil {
			r.newSearch(fn.Pos(), 0).ofType(fn.Signature.Recv().Type(), false)
		}
		for call := range instructions[ssa.CallInstruction](fn) {
			r.call(call)
		}
	}
	return r
}

// call notes a registration: any call that takes options, so that wrappers count too.
func (r *registrations) call(call ssa.CallInstruction) {
	c, callee := call.Common(), calleeOf(call)
	if callee != nil && isRun(callee) && withinRun(call.Parent()) {
		// A service that runs another may build it anew in each generation, so only the
		// outer service is checked.
		recv := c.Value
		if !c.IsInvoke() {
			recv = c.Args[0]
		}
		r.newSearch(call.Pos(), direct|NoRestart).value(recv, false)
		return
	}
	if len(c.Args) == 0 || !isOptions(c.Args[len(c.Args)-1].Type()) || isBuiltin(call, "append") {
		return
	}
	sure := slices.Contains([]string{
		lifecyclePath + ".Controller.Register", lifecyclePath + ".Supervisor.Attach",
		lifecyclePath + ".Supervisor.Sync", keelsonPath + "/kernel.Service",
	}, fullName(callee))
	options := r.optionsIn(c.Args[len(c.Args)-1])
	if !sure && callee != nil && r.staticBody(call) == nil {
		options |= r.factOf(callee).Options
	}
	for _, arg := range c.Args[:len(c.Args)-1] {
		if name := typeName(arg.Type()); name != lifecyclePath+".Controller" && name != lifecyclePath+".Supervisor" {
			r.newSearch(call.Pos(), options).value(arg, sure)
		}
	}
}

func withinRun(fn *ssa.Function) bool {
	return fn != nil && (takesReady(fn.Signature) || withinRun(fn.Parent()))
}

func isOptions(t types.Type) bool {
	if slice, ok := t.Underlying().(*types.Slice); ok {
		t = slice.Elem()
	}
	return typeName(t) == lifecyclePath+".Option"
}

// optionsIn returns the options that v may hold. One that cannot be read may be any.
func (m *model) optionsIn(v ssa.Value) Options {
	var options Options
	for _, origin := range m.origins(v) {
		call, _ := resultOf(origin)
		if call == nil || calleeOf(call) == nil || call.Call.IsInvoke() {
			return unknownOptions
		}
		switch callee := calleeOf(call); {
		case fullName(callee) == lifecyclePath+".NoRestart":
			options |= NoRestart
		case fullName(callee) == lifecyclePath+".Task", fullName(callee) == lifecyclePath+".EndsProgram":
			options |= Task
		case callee.Pkg().Path() == "slices":
			return unknownOptions
		default:
			options |= m.factOf(callee).Options
		}
	}
	return options
}

func (m *model) returnedOptions(fn *ssa.Function) Options {
	var options Options
	if results := fn.Signature.Results(); results.Len() == 1 && isOptions(results.At(0).Type()) && m.pass.Pkg.Path() != lifecyclePath {
		for ret := range instructions[*ssa.Return](fn) {
			options |= m.optionsIn(ret.Results[0])
		}
	}
	return options
}

// serviceSearch visits the code behind one registered value. In its methods, sure is
// true if the code is that service itself, and false if the service may only wrap it.
type serviceSearch struct {
	*registrations
	at      token.Pos
	options Options
	seen    map[any]bool
}

func (r *registrations) newSearch(at token.Pos, options Options) serviceSearch {
	return serviceSearch{r, at, options, map[any]bool{}}
}

func (s serviceSearch) value(v ssa.Value, sure bool) {
	if s.seen[v] {
		return
	}
	s.seen[v] = true
	origins := s.origins(v)
	// With several values and options from several callers, it is not known which go together.
	sure = sure && (len(origins) == 1 || s.options == 0)
	for _, origin := range origins {
		if t, ok := s.targetOf(origin); ok {
			s.function(t, sure)
			continue
		}
		s.ofType(origin.Type(), sure)
		if call, _ := resultOf(origin); call != nil {
			service, _, _ := s.registeredBy(call)
			for _, arg := range call.Call.Args {
				if mayBeService(arg.Type()) {
					s.value(arg, sure && (service != nil || calleeName(call) == fxPath+".Annotate"))
				}
			}
		}
	}
}

func mayBeService(t types.Type) bool {
	return is[*types.Signature](t) || types.IsInterface(t) && !isContext(t)
}

// function visits a body, or a constructor and what it returns.
func (s serviceSearch) function(t target, sure bool) {
	s.note(t, sure)
	if t.body == nil && t.obj != nil {
		for result := range t.obj.Signature().Results().Variables() {
			s.ofType(result.Type(), sure)
		}
	} else if t.body != nil {
		for ret := range instructions[*ssa.Return](t.body) {
			for _, result := range ret.Results {
				if !isError(result.Type()) {
					s.value(result, sure)
				}
			}
		}
	}
}

// ofType visits the Run of a type, and the services in its fields.
func (s serviceSearch) ofType(t types.Type, sure bool) {
	if s.seen[t] {
		return
	}
	s.seen[t] = true
	run, ok := s.methodOf(t, "Run")
	if ok && isRun(run.obj) {
		if own, ok := s.methodOf(t, "LifecycleOptions"); ok && own.body != nil {
			s.options |= s.returnedOptions(own.body)
		} else if ok {
			s.options |= s.factOf(own.obj).Options
		}
		s.note(run, sure)
		if sure && s.options&Task == 0 && s.factOf(run.obj).NeverReady {
			s.unready = append(s.unready, &Service{Unready: s.at})
		}
	} else if !isResultStruct(t) {
		return
	}
	for i := range fieldCount(t) {
		step, v := field(t, i)
		if inner, ok := s.methodOf(v.Type(), "Run"); ok && isRun(inner.obj) {
			s.ofType(v.Type(), false)
			for _, store := range s.stores[step.key()] {
				s.value(store.Val, false)
			}
		}
	}
}

func isResultStruct(t types.Type) bool {
	for i := range fieldCount(t) {
		if _, v := field(t, i); v.Embedded() && v.Name() == "Out" {
			return true
		}
	}
	return false
}

func (s serviceSearch) note(t target, sure bool) {
	if t.body != nil && !s.isEvidenceAbout(s.at, t.body.Pos()) {
		return
	}
	s.with[t.id()] |= s.options
	if sure {
		s.lacking[t.id()] |= unknownOptions &^ s.options
	}
}
