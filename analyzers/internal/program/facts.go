package program

import (
	"go/ast"
	"go/token"
	"go/types"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// funcFact is what other packages need to know of a function.
type funcFact struct {
	Effects []Effect
	Writes  []string
	Results []result
	// IdleContext is whether it takes a context, but does no work that ends with it.
	IdleContext bool
	// NeverReady is whether it is a Run that ignores ready, and might be a task.
	NeverReady bool
	// Options are the lifecycle options that it returns.
	Options Options
	// ResultEffects says, by the index of a result that is a function, what calling it does.
	ResultEffects [][]Effect
	Hooks         hookParams
}

// result says that the value At a result is the value From.
type result struct {
	Index int
	At    []Step
	From  Ref
}

// singleUseFact marks a type that has the keelson:singleuse directive.
type singleUseFact struct{ Methods []string }

func (*funcFact) AFact()      {}
func (*singleUseFact) AFact() {}

func (m *model) factOf(fn *types.Func) (fact funcFact) {
	if fn != nil && fn.Pkg() != nil && fn.Pkg() != m.pass.Pkg {
		m.pass.ImportObjectFact(fn, &fact)
	}
	return fact
}

// marked returns the effect of calling a method of a type that has the keelson:singleuse directive.
func (m *model) marked(fn *types.Func) []Effect {
	if fn == nil || fn.Signature().Recv() == nil {
		return nil
	}
	var fact singleUseFact
	if t := namedOf(fn.Signature().Recv().Type()); t != nil && m.pass.ImportObjectFact(t, &fact) && slices.Contains(fact.Methods, fn.Name()) {
		return []Effect{usesUp(Marked, fn.Name(), Ref{Param: 1})}
	}
	return nil
}

// declared returns the effects of a function whose body is not in this package.
func (m *model) declared(fn *types.Func) []Effect {
	if effects := known(fn); effects != nil {
		return effects
	}
	effects := slices.Clone(m.factOf(fn).Effects)
	for i := range effects {
		effects[i].Via = shortName(fn)
	}
	return effects
}

func (m *model) exportFacts() {
	if m.pass.Pkg.Name() == "main" {
		return
	}
	exported := slices.DeleteFunc(slices.Clone(m.funcs), func(fn *ssa.Function) bool {
		return objectOf(fn) == nil || !objectOf(fn).Exported() || fn.Signature.Recv() == nil && InTest(m.pass, fn.Pos())
	})
	facts, used := make([]funcFact, len(exported)), map[string]bool{}
	for i, fn := range exported {
		facts[i] = m.describe(fn)
		for _, e := range facts[i].Effects {
			for _, key := range slices.Concat(e.Guards, e.Ref.keys()) {
				used[key] = true
			}
		}
	}
	// To keep facts small, they list only the writes that another package can ask about:
	// those to what these effects name, and those to exported names.
	wanted := func(key string) bool {
		last := key[strings.LastIndexByte(key, '.')+1:]
		return used[key] || token.IsExported(last) || !token.IsIdentifier(last) && !strings.Contains(last, "@")
	}
	for i, fn := range exported {
		f := &facts[i]
		f.Writes = m.written(wanted, fn)
		entries := len(f.Effects) + len(f.Writes) + len(f.Results) + len(f.ResultEffects) + len(f.Hooks.Start) + len(f.Hooks.Stop)
		if entries > 0 || f.IdleContext || f.NeverReady || f.Options != 0 {
			m.pass.ExportObjectFact(objectOf(fn), f)
		}
	}
}

func (m *model) describe(fn *ssa.Function) funcFact {
	fact := funcFact{
		IdleContext: slices.ContainsFunc(fn.Params, func(p *ssa.Parameter) bool { return isContext(p.Type()) }),
		NeverReady:  isRun(objectOf(fn)) && ignoresReady(fn) && !m.runsUntilStopped(fn) && maySucceed(fn),
		Options:     m.returnedOptions(fn),
		Hooks:       m.hookParamsOf(fn),
	}
	var set effectSet
	for _, e := range m.summaryOf(fn).effects {
		if e.Kind == UsesContext {
			fact.IdleContext = false
		}
		callsArgument := e.Kind == calls && e.Name == "" && e.Ref.Param > 0 && len(e.Ref.keys()) == 0
		if !m.library || concernsServer(e) || e.Resource == Listener || callsArgument {
			set.add(m.forOtherPackages(e))
		}
	}
	fact.Effects = set.list

	for i, r := range slices.Collect(fn.Signature.Results().Variables()) {
		if is[*types.Basic](r.Type()) || isError(r.Type()) {
			continue
		}
		if is[*types.Signature](r.Type()) {
			if effects := m.resultEffects(fn, i); len(effects) > 0 {
				fact.ResultEffects = append(fact.ResultEffects, make([][]Effect, i-len(fact.ResultEffects))...)
				fact.ResultEffects = append(fact.ResultEffects, effects)
			}
		}
		places := [][]Step{nil}
		if len(m.returned(fn, i, nil)) == 0 { // a new struct, whose fields may hold the arguments
			places = nil
			for f := range fieldCount(r.Type()) {
				if _, v := field(r.Type(), f); !is[*types.Basic](v.Type()) {
					places = append(places, valueOf(r.Type(), f))
				}
			}
		}
		for _, at := range places {
			for _, from := range m.returned(fn, i, at) {
				fact.Results = append(fact.Results, result{i, at, from})
			}
		}
	}
	return fact
}

// forOtherPackages returns e as a fact holds it.
func (m *model) forOtherPackages(e Effect) Effect {
	e.Pos, e.Use = token.NoPos, token.NoPos
	if m.library && e.Name == AcceptLoop && e.ErrorUse == Dropped {
		e.ErrorUse = Handled // the library's users never get this error, so they cannot act on it
	}
	return e
}

// startsOrStops matches the methods that use up a marked type, unless it names its own.
var startsOrStops = regexp.MustCompile(`^(?i:run|start|serve|listen|open|connect|stop|close|shutdown|drain)([A-Z]|$)`)

func (m *model) exportDirectives() {
	for _, file := range m.pass.Files {
		for _, decl := range file.Decls {
			decl, ok := decl.(*ast.GenDecl)
			if !ok || decl.Tok != token.TYPE {
				continue
			}
			for _, spec := range decl.Specs {
				spec, _ := spec.(*ast.TypeSpec)
				words, ok := directiveIn(decl.Doc, spec.Doc, spec.Comment)
				if obj := m.pass.TypesInfo.Defs[spec.Name]; ok && obj != nil {
					m.pass.ExportObjectFact(obj, &singleUseFact{Methods: usingMethods(obj.Type(), words)})
				}
			}
		}
	}
}

func directiveIn(groups ...*ast.CommentGroup) (args []string, found bool) {
	for _, group := range groups {
		if group == nil {
			continue
		}
		for _, comment := range group.List {
			if words := strings.Fields(comment.Text); words[0] == "//keelson:singleuse" {
				return words[1:], true
			}
		}
	}
	return nil, false
}

// usingMethods returns the methods of t that the words name; or else those that
// start or stop something; or else all.
func usingMethods(t types.Type, words []string) []string {
	if !types.IsInterface(t) {
		t = types.NewPointer(t)
	}
	var named, likely, all []string
	for method := range types.NewMethodSet(t).Methods() {
		name := method.Obj().Name()
		all = append(all, name)
		if slices.Contains(words, name) {
			named = append(named, name)
		} else if startsOrStops.MatchString(name) {
			likely = append(likely, name)
		}
	}
	switch {
	case len(named) > 0:
		return named
	case len(likely) > 0:
		return likely
	}
	return all
}
