package program

import (
	"go/token"
	"go/types"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// Ref names a value that comes from outside a function: a root, and a way from it.
// A struct and its address are the same Ref.
type Ref struct {
	Param  int        // counted from 1, the receiver first
	Global string     // the key of a package's variable
	cell   *ssa.Alloc // a variable of an enclosing function
	Path   []Step
}

// Step is a field of the struct Owner, a load or an element.
type Step struct{ Owner, Name string }

var (
	load    = Step{Name: "*"}
	element = Step{Name: "[]"}
)

const (
	maxPath  = 16
	maxDepth = 40
	maxRefs  = 4
)

func (s Step) key() string { return s.Owner + "." + s.Name }

func (r Ref) valid() bool { return r.Param > 0 || r.Global != "" || r.cell != nil }

func (r Ref) equal(o Ref) bool {
	return r.Param == o.Param && r.Global == o.Global && r.cell == o.cell && slices.Equal(r.Path, o.Path)
}

// keys returns the variable and the fields on the way, in order.
func (r Ref) keys() []string {
	var keys []string
	if r.Global != "" {
		keys = append(keys, r.Global)
	} else if r.cell != nil {
		keys = append(keys, cellKey(r.cell))
	}
	for _, step := range r.Path {
		if step.Owner != "" {
			keys = append(keys, step.key())
		}
	}
	return keys
}

// Spell writes r as source code would, in the terms of body.
func (r Ref) Spell(body *Body) string {
	name := path.Base(r.Global)
	switch {
	case r.cell != nil:
		name = r.cell.Comment
	case r.Param > 0:
		name = body.paramName(r.Param - 1)
	}
	for _, step := range r.Path {
		if step == element {
			name += "[i]"
		} else if step != load && !strings.HasPrefix(step.Owner, "net.") {
			name += "." + step.Name
		}
	}
	return name
}

func cellKey(cell *ssa.Alloc) string { return cell.Comment + "@" + strconv.Itoa(int(cell.Pos())) }

func globalKey(g *ssa.Global) string { return g.Pkg.Pkg.Path() + "." + g.Name() }

// field returns the step to a field of t, a struct or a pointer to one.
func field(t types.Type, index int) (Step, *types.Var) {
	t = deref(t)
	s, ok := t.Underlying().(*types.Struct)
	if !ok { // a type parameter
		return Step{Owner: "?", Name: strconv.Itoa(index)}, types.NewField(token.NoPos, nil, "", t, false)
	}
	return Step{Owner: ownerName(t), Name: s.Field(index).Name()}, s.Field(index)
}

func ownerName(t types.Type) string {
	if name := typeName(t); name != "" {
		return name
	}
	return "struct"
}

// valueOf returns the steps from a struct to the value of one of its fields.
func valueOf(t types.Type, index int) []Step {
	step, v := field(t, index)
	if isAggregate(v.Type()) {
		return []Step{step}
	}
	return []Step{step, load}
}

// keyOf names the field or variable at addr, or returns "".
func (m *model) keyOf(addr ssa.Value) string {
	switch addr := m.bound(addr).(type) {
	case *ssa.FieldAddr:
		step, _ := field(addr.X.Type(), addr.Field)
		return step.key()
	case *ssa.Global:
		return globalKey(addr)
	case *ssa.Alloc:
		return cellKey(addr)
	case *ssa.IndexAddr:
		return m.keyOf(loadedFrom(addr.X))
	}
	return ""
}

// bound returns the variable that v captures, or v.
func (m *model) bound(v ssa.Value) ssa.Value {
	for {
		free, ok := v.(*ssa.FreeVar)
		if !ok || m.bindings[free] == nil {
			return v
		}
		v = m.bindings[free]
	}
}

// refs says where the value at path from v comes from, as seen by the instruction
// at. It returns nothing for a value that is made in that function, or is unknown.
func (m *model) refs(at ssa.Instruction, v ssa.Value, path ...Step) []Ref {
	return m.trace(at, v, path, new(int))
}

// trace is refs with a count of the values visited, which bounds the search.
func (m *model) trace(at ssa.Instruction, v ssa.Value, path []Step, visited *int) []Ref {
	if *visited++; *visited > 4*maxDepth || len(path) > maxPath {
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
			return []Ref{{cell: v, Path: path}}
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

// restate turns a Ref of a callee into those of its caller.
func (m *model) restate(at ssa.Instruction, r Ref, args []ssa.Value, visited *int) []Ref {
	switch {
	case r.cell != nil:
		return m.trace(at, r.cell, r.Path, visited)
	case r.Global != "":
		return []Ref{r}
	case r.Param > 0 && r.Param <= len(args):
		return m.trace(at, args[r.Param-1], r.Path, visited)
	}
	return nil
}

// content returns what a local holds along path when at runs, and the rest of the
// path. It returns nil if the path stays inside the local, or the answer depends on
// the way taken.
func (m *model) content(at ssa.Instruction, local *ssa.Alloc, path []Step) (ssa.Value, []Step) {
	inside := slices.Index(path, load)
	if inside < 0 {
		return nil, nil
	}
	var last *ssa.Store
	var rest []Step
	for _, store := range m.fills[local] {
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

// results says where the value at path from a call's result comes from, in the
// callee's terms.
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
