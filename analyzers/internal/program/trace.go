package program

import (
	"go/token"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// The bounds of one search: past them, a value is unknown.
const (
	maxPath    = 16
	maxVisited = 160
	maxRefs    = 4
)

// refs says where the value at path from v comes from, as seen by the instruction
// at. It returns nothing for a value that is made in that function, or is unknown.
func (m *model) refs(at ssa.Instruction, v ssa.Value, path ...Step) []Ref {
	return m.trace(at, v, path, new(int))
}

// trace is refs with a count of the values visited, which bounds the search.
func (m *model) trace(at ssa.Instruction, v ssa.Value, path []Step, visited *int) []Ref {
	*visited++
	if *visited > maxVisited || len(path) > maxPath {
		return nil
	}
	from := func(x ssa.Value, steps ...Step) []Ref { return m.trace(at, x, slices.Concat(steps, path), visited) }
	switch v := m.bound(v).(type) {
	case *ssa.Global:
		return []Ref{{Global: globalKey(v), Path: path}}
	case *ssa.Parameter:
		if i := slices.Index(at.Parent().Params, v); i >= 0 {
			return []Ref{{Param: i + 1, Path: path}}
		}
	case *ssa.Alloc:
		if v.Parent() == at.Parent() {
			value, rest := m.content(at, v, path)
			return m.trace(at, value, rest, visited)
		} else if encloses(v.Parent(), at.Parent()) {
			return []Ref{{captured: v, Path: path}}
		}
	case *ssa.FieldAddr:
		step, _ := field(v.X.Type(), v.Field)
		return from(v.X, step)
	case *ssa.Field:
		return from(v.X, valueOf(v.X.Type(), v.Field)...)
	case *ssa.IndexAddr:
		return from(v.X, element)
	case *ssa.UnOp:
		if v.Op == token.MUL && isAggregate(v.Type()) {
			return from(v.X)
		} else if v.Op == token.MUL {
			if _, variable := v.X.(*ssa.Alloc); variable {
				at = v
			}
			return from(v.X, load)
		}
	case *ssa.Slice:
		var all []Ref
		for _, listed := range listedIn(v, path) {
			all = append(all, m.trace(at, listed, path[2:], visited)...)
		}
		return all
	case *ssa.Phi:
		var all []Ref
		for _, edge := range v.Edges {
			all = append(all, from(edge)...)
		}
		return all[:min(len(all), maxRefs)]
	default:
		if inner := unwrap(v); inner != v {
			return from(inner)
		}
		if call, index := resultOf(v); call != nil {
			var all []Ref
			for _, r := range m.results(call, index, path) {
				all = append(all, m.restate(call, r, call.Call.Args, visited)...)
			}
			return all[:min(len(all), maxRefs)]
		}
	}
	return nil
}

// listedIn returns the elements of v, if it is a literal list and path leads to them.
func listedIn(v ssa.Value, path []Step) []ssa.Value {
	if list, ok := v.(*ssa.Slice); ok && len(path) >= 2 && path[0] == element && path[1] == load {
		if _, literal := list.X.(*ssa.Alloc); literal {
			return elementsOf(list.X)
		}
	}
	return nil
}

// restate turns a Ref of a callee into those of its caller.
func (m *model) restate(at ssa.Instruction, r Ref, args []ssa.Value, visited *int) []Ref {
	switch {
	case r.captured != nil:
		return m.trace(at, r.captured, r.Path, visited)
	case r.Global != "":
		return []Ref{r}
	case r.Param > 0 && r.Param <= len(args):
		return m.trace(at, args[r.Param-1], r.Path, visited)
	}
	return nil
}

// content returns what a local holds along path when at runs, and the rest of the
// path. It returns nil if the path stays inside the local, or the answer depends on
// which branches ran.
func (m *model) content(at ssa.Instruction, local *ssa.Alloc, path []Step) (ssa.Value, []Step) {
	inside := slices.Index(path, load)
	if inside < 0 {
		return nil, nil
	}
	var last *ssa.Store
	var rest []Step
	for _, store := range m.localStores[local] {
		_, place := m.placeOf(store.Addr)
		if len(place) > inside || !slices.Equal(place, path[:len(place)]) {
			continue
		}
		if store.Parent() != at.Parent() || !precedes(store, at) && !precedes(at, store) {
			return nil, nil
		}
		if precedes(store, at) && (last == nil || precedes(last, store)) {
			last, rest = store, path[len(place):]
		}
	}
	if last == nil {
		return nil, nil
	}
	if rest[0] == load {
		rest = rest[1:]
	}
	return last.Val, rest
}

// placeOf splits an address into a base and the fields within it.
func (m *model) placeOf(addr ssa.Value) (ssa.Value, []Step) {
	if f, ok := addr.(*ssa.FieldAddr); ok {
		base, place := m.placeOf(f.X)
		step, _ := field(f.X.Type(), f.Field)
		return base, append(place, step)
	}
	return m.bound(addr), nil
}

// results says where the value at path from a call's result comes from, as Refs to
// the callee's parameters.
func (m *model) results(call *ssa.Call, index int, path []Step) []Ref {
	obj := calleeOf(call)
	if param, ok := passesThrough[fullName(obj)]; ok && index == 0 {
		return []Ref{{Param: param, Path: path}}
	}
	if fullName(obj) == errgroupPath+".WithContext" && index == 1 {
		return []Ref{{Param: 1, Path: path}}
	}
	if body := m.staticBody(call); body != nil {
		return m.returned(body, index, path)
	}
	var all []Ref
	if !call.Call.IsInvoke() {
		for _, r := range m.factOf(obj).Results {
			if r.Index == index && len(r.At) <= len(path) && slices.Equal(r.At, path[:len(r.At)]) {
				r.From.Path = slices.Concat(r.From.Path, path[len(r.At):])
				all = append(all, r.From)
			}
		}
	}
	return all
}

func (m *model) returned(fn *ssa.Function, index int, path []Step) []Ref {
	const maxNesting = 3
	if m.depth == maxNesting {
		return nil
	}
	m.depth++
	defer func() { m.depth-- }()
	var all []Ref
	for ret := range instructions[*ssa.Return](fn) {
		all = append(all, m.refs(ret, ret.Results[index], path...)...)
	}
	return all[:min(len(all), maxRefs)]
}
