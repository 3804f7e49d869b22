package program

import (
	"go/token"

	"golang.org/x/tools/go/ssa"
)

// index records the package's stores, calls, captured variables and closes of channels.
func (m *model) index() {
	m.stores, m.localStores = map[string][]*ssa.Store{}, map[*ssa.Alloc][]*ssa.Store{}
	m.callers, m.bindings = map[*ssa.Function][]ssa.CallInstruction{}, map[*ssa.FreeVar]ssa.Value{}
	m.closers = map[string][]*ssa.Function{}
	for _, fn := range m.funcs { // an enclosing function comes before its literals
		for instr := range instructions[ssa.Instruction](fn) {
			switch instr := instr.(type) {
			case *ssa.MakeClosure:
				if literal, _ := instr.Fn.(*ssa.Function); literal.Parent() != nil {
					for i, free := range literal.FreeVars {
						m.bindings[free] = instr.Bindings[i]
					}
				}
			case *ssa.Store:
				m.indexStore(instr)
			case ssa.CallInstruction:
				if body := m.staticBody(instr); body != nil && m.isEvidenceAbout(instr.Pos(), body.Pos()) {
					m.callers[body] = append(m.callers[body], instr)
				} else if isBuiltin(instr, "close") {
					key := m.keyOf(loadedFrom(instr.Common().Args[0]))
					m.closers[key] = append(m.closers[key], fn)
				}
			}
		}
	}
}

func (m *model) indexStore(store *ssa.Store) {
	base, _ := m.placeOf(store.Addr)
	if local, ok := base.(*ssa.Alloc); ok {
		m.localStores[local] = append(m.localStores[local], store)
	}
	declared := m.bound(store.Addr).Pos()
	if f, ok := store.Addr.(*ssa.FieldAddr); ok {
		_, v := field(f.X.Type(), f.Field)
		declared = v.Pos()
	}
	if key := m.keyOf(store.Addr); key != "" && m.isEvidenceAbout(store.Pos(), declared) {
		m.stores[key] = append(m.stores[key], store)
	}
}

// search finds where values may have been made, anywhere in the package. It does not
// tell the values of one struct type apart: a store to a field counts for all of them.
type search struct {
	*model
	seen  map[ssa.Value]bool
	found []ssa.Value
	// oneStep ends the search at the values that the first one is a copy of.
	oneStep bool
}

// origins returns the values that v may be. For a slice or map, it returns the elements.
func (m *model) origins(v ssa.Value) []ssa.Value {
	s := search{model: m, seen: map[ssa.Value]bool{}}
	s.value(v, true)
	return s.found
}

// localOrigins is origins, but stops at a parameter, which each caller then resolves for itself.
func (m *model) localOrigins(v ssa.Value) []ssa.Value {
	s := search{model: m, seen: map[ssa.Value]bool{}}
	s.value(v, false)
	return s.found
}

// directOrigins returns the values that v is a copy of, without following those further.
func (m *model) directOrigins(v ssa.Value) []ssa.Value {
	s := search{model: m, seen: map[ssa.Value]bool{}, oneStep: true}
	s.follow(v, true)
	return s.found
}

// originsOf returns the values that the last field or variable of r may hold.
func (m *model) originsOf(r Ref) []ssa.Value {
	s := search{model: m, seen: map[ssa.Value]bool{}}
	if keys := r.keys(); len(keys) > 0 {
		s.place(keys[len(keys)-1], true)
	}
	return s.found
}

func (s *search) value(v ssa.Value, intoCallers bool) {
	const maxSeen = 200
	v = unwrap(v)
	if v == nil || s.seen[v] || len(s.seen) > maxSeen {
		return
	}
	s.seen[v] = true
	if (s.oneStep || !s.follow(v, intoCallers)) && !isNil(v) {
		s.found = append(s.found, v)
	}
}

// follow visits what v is a copy of, and reports whether there is any such resource.
func (s *search) follow(v ssa.Value, intoCallers bool) bool {
	var next []ssa.Value
	switch v := v.(type) {
	case *ssa.Phi:
		next = v.Edges
	case *ssa.Parameter:
		for i, param := range v.Parent().Params {
			for _, call := range s.callers[v.Parent()] {
				if args := call.Common().Args; intoCallers && param == v && i < len(args) {
					next = append(next, args[i])
				}
			}
		}
	case *ssa.Field:
		step, _ := field(v.X.Type(), v.Field)
		return s.place(step.key(), true)
	case *ssa.UnOp:
		if v.Op != token.MUL || isAggregate(v.Type()) {
			return false
		} else if at, ok := v.X.(*ssa.IndexAddr); ok {
			next = append(next, at.X)
			break
		}
		_, variable := s.bound(v.X).(*ssa.Alloc)
		return s.place(s.keyOf(v.X), intoCallers || !variable)
	case *ssa.Slice:
		next = elementsOf(v.X)
	case *ssa.MakeMap:
		for _, use := range *v.Referrers() {
			if update, ok := use.(*ssa.MapUpdate); ok {
				next = append(next, update.Value)
			}
		}
	default:
		if table := mapOf(v); table != nil {
			next = append(next, table)
			break
		}
		call, index := resultOf(v)
		if call == nil {
			return false
		}
		if isBuiltin(call, "append") {
			next = call.Call.Args
		} else if body := s.staticBody(call); body != nil {
			intoCallers = true
			for ret := range instructions[*ssa.Return](body) {
				next = append(next, ret.Results[index])
			}
		}
	}
	for _, v := range next {
		s.value(v, intoCallers)
	}
	return len(next) > 0
}

func (s *search) place(key string, intoCallers bool) bool {
	for _, store := range s.stores[key] {
		s.value(store.Val, intoCallers)
	}
	return len(s.stores[key]) > 0
}

// mapOf returns the map of which v is a value, or nil.
func mapOf(v ssa.Value) ssa.Value {
	index := 0
	if part, ok := v.(*ssa.Extract); ok {
		v, index = part.Tuple, part.Index
	}
	if lookup, ok := v.(*ssa.Lookup); ok && index == 0 {
		return lookup.X
	}
	if next, ok := v.(*ssa.Next); ok && index == 2 && !next.IsString {
		over, _ := next.Iter.(*ssa.Range)
		return over.X
	}
	return nil
}

// elementsOf returns what a literal or a variadic call puts in its array.
func elementsOf(array ssa.Value) []ssa.Value {
	local, ok := array.(*ssa.Alloc)
	if !ok {
		return []ssa.Value{array}
	}
	var elements []ssa.Value
	for _, use := range *local.Referrers() {
		if at, ok := use.(*ssa.IndexAddr); ok {
			for _, use := range *at.Referrers() {
				if store, ok := use.(*ssa.Store); ok {
					elements = append(elements, store.Val)
				}
			}
		}
	}
	return elements
}

// madeAt returns where the value of r was made or, failing that, declared.
func (m *model) madeAt(r Ref) token.Pos {
	for _, origin := range m.originsOf(r) {
		if call, _ := resultOf(origin); call != nil {
			origin = call
		}
		if origin.Pos().IsValid() && origin.Parent() != nil {
			return origin.Pos()
		}
	}
	keys := r.keys()
	for i := len(keys) - 1; i >= 0; i-- {
		if stores := m.stores[keys[i]]; len(stores) > 0 && stores[0].Pos().IsValid() {
			return stores[0].Pos()
		} else if pos := m.declaredAt(keys[i]); pos.IsValid() {
			return pos
		}
	}
	if r.captured != nil {
		return r.captured.Pos()
	}
	return token.NoPos
}

// declaredAt finds the field or global of this package that has the key.
func (m *model) declaredAt(key string) token.Pos {
	scope := m.pass.Pkg.Scope()
	for _, name := range scope.Names() {
		obj := scope.Lookup(name)
		if m.pass.Pkg.Path()+"."+name == key {
			return obj.Pos()
		}
		for i := range fieldCount(obj.Type()) {
			if step, v := field(obj.Type(), i); step.key() == key && v.Pkg() == m.pass.Pkg {
				return v.Pos()
			}
		}
	}
	return token.NoPos
}
