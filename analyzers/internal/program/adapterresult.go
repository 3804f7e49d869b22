package program

import (
	"slices"

	"golang.org/x/tools/go/ssa"
)

// callsOfResult returns the calls that a result of made makes to the arguments of made.
func (m *model) callsOfResult(made *ssa.Call, index int) []Effect {
	if body := m.staticBody(made); body != nil {
		return callsOf(m.searchResult(body, index).params, body)
	}
	return slices.DeleteFunc(m.importedResultEffects(made, index), func(e Effect) bool { return e.Kind != calls })
}

// importedResultEffects returns the [model.resultEffects] of a callee in another package.
func (m *model) importedResultEffects(made *ssa.Call, index int) []Effect {
	callee := calleeOf(made)
	results := m.factOf(callee).ResultEffects
	if made.Call.IsInvoke() || index >= len(results) {
		return nil
	}
	effects := slices.Clone(results[index])
	for i := range effects {
		effects[i].Via = shortName(callee)
	}
	return effects
}

type funcResult struct {
	fn    *ssa.Function
	index int
}

// searchResult returns the search of what fn returns at index. A recursive call gets
// what has been found so far.
func (m *model) searchResult(fn *ssa.Function, index int) *adapterSearch {
	key := funcResult{fn, index}
	if m.resultSearches[key] == nil {
		search := m.newAdapterSearch(fn)
		m.resultSearches[key] = search
		for ret := range instructions[*ssa.Return](fn) {
			search.value(ret, ret.Results[index], nil, directCall)
		}
	}
	return m.resultSearches[key]
}

func callsOf(params []calledParam, fn *ssa.Function) []Effect {
	var set effectSet
	for _, param := range params {
		if param.fn == fn {
			set.add(param.call)
		}
	}
	return set.list
}

// resultEffects returns what other packages can know about a call of the function
// that fn returns at index: which arguments of fn it calls, and whether it serves.
func (m *model) resultEffects(fn *ssa.Function, index int) []Effect {
	search := m.searchResult(fn, index)
	set := effectSet{list: callsOf(search.params, fn)}
	for _, r := range search.found {
		for _, e := range m.hook(r).Effects {
			if e.Kind == Serves {
				set.add(m.forOtherPackages(e))
			}
		}
	}
	return set.list
}
