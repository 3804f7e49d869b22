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

// Ref names a value that comes from outside a function: a parameter or variable, and a path from it.
// A struct and its address are the same Ref.
type Ref struct {
	Param    int        // counted from 1, the receiver first
	Global   string     // the key of a package's variable
	captured *ssa.Alloc // a variable of an enclosing function
	Path     []Step
}

// Step is a field of the struct Owner, a load or an element.
type Step struct{ Owner, Name string }

var (
	load    = Step{Name: "*"}
	element = Step{Name: "[]"}
)

func (s Step) key() string { return s.Owner + "." + s.Name }

func (r Ref) valid() bool { return r.Param > 0 || r.Global != "" || r.captured != nil }

func (r Ref) equal(o Ref) bool {
	return r.Param == o.Param && r.Global == o.Global && r.captured == o.captured && slices.Equal(r.Path, o.Path)
}

// keys returns the variable and the fields on the path, in order.
func (r Ref) keys() []string {
	var keys []string
	if r.Global != "" {
		keys = append(keys, r.Global)
	} else if r.captured != nil {
		keys = append(keys, localKey(r.captured))
	}
	for _, step := range r.Path {
		if step.Owner != "" {
			keys = append(keys, step.key())
		}
	}
	return keys
}

// Spell writes r as source code would, with the names of body's parameters.
func (r Ref) Spell(body *Body) string {
	name := path.Base(r.Global)
	switch {
	case r.captured != nil:
		name = r.captured.Comment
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

func localKey(captured *ssa.Alloc) string {
	return captured.Comment + "@" + strconv.Itoa(int(captured.Pos()))
}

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
		return localKey(addr)
	case *ssa.IndexAddr:
		if array, ok := addr.X.(*ssa.FieldAddr); ok {
			return m.keyOf(array)
		}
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
