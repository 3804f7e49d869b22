package program

import (
	"slices"

	"golang.org/x/tools/go/ssa"
)

// hooks returns the code that the package registers as start and stop hooks. The
// functions in restartable build the hooks of a bridge.Service.
func (m *model) hooks(restartable map[*ssa.Function]bool) []*Body {
	var hooks []*Body
	for _, fn := range m.funcs {
		for instr := range instructions[ssa.Instruction](fn) {
			_, start, stop := m.registeredBy(instr)
			var foreign hookParams
			call, _ := instr.(*ssa.Call)
			if call != nil && !call.Call.IsInvoke() {
				foreign = m.factOf(calleeOf(call)).Hooks
			}
			if len(start)+len(stop)+len(foreign.Start)+len(foreign.Stop) == 0 {
				continue
			}

			// The hooks of a service get the generation's context, and not the start's.
			how := directCall
			how.OtherContext = restartable[fn] || call != nil && calleeName(call) == lifecyclePath+".Hooks"
			starts := m.searchHooks(instr, start, foreign.Start, how)
			for _, r := range starts.found {
				hook := m.hook(r)
				hook.Start, hook.StartContext = true, !r.call.OtherContext && r.call.Mode == Inline
				hooks = append(hooks, hook)
			}
			stops := m.searchHooks(instr, stop, foreign.Stop, how)
			for _, r := range stops.found {
				hooks = append(hooks, m.hook(r))
			}
			m.startParams = append(m.startParams, starts.params...)
			m.stopParams = append(m.stopParams, stops.params...)
		}
	}
	return hooks
}

// searchHooks searches the values that at registers, and the arguments that its
// callee in another package registers.
func (m *model) searchHooks(at ssa.Instruction, values []ssa.Value, arguments []Effect, how Effect) *adapterSearch {
	search := m.newAdapterSearch(nil)
	for _, v := range values {
		search.value(at, v, nil, how)
	}
	if call, ok := at.(*ssa.Call); ok {
		for _, argument := range arguments {
			search.argument(call, argument.calledBy(how))
		}
	}
	return search
}

// hook returns the Body of r, with the effects that it has when its adapters call it.
func (m *model) hook(r reached) *Body {
	b := m.body(r.target, r.namedAt)
	if r.effects != nil {
		b.Effects = placedAt(r.namedAt, slices.Clone(r.effects))
	}
	b.Effects = slices.DeleteFunc(b.Effects, func(e Effect) bool {
		return r.call.TimedContext && (e.Kind == Loops || e.Kind == Waits) && e.Mode == Inline && b.IsContext(e.Ref)
	})
	for i, e := range b.Effects {
		b.Effects[i] = e.calledBy(r.call)
	}
	return b
}

// hookParams lists the parameters that a function registers as hooks, as calls of them.
type hookParams struct{ Start, Stop []Effect }

func (m *model) hookParamsOf(fn *ssa.Function) hookParams {
	if m.pass.Pkg.Path() == fxPath { // registeredBy describes its functions
		return hookParams{}
	}
	return hookParams{Start: callsOf(m.startParams, fn), Stop: callsOf(m.stopParams, fn)}
}
