// Package program is the model of a package that the analyzers share: which
// functions run as services and hooks, and what calling a function does.
//
// What a function does is a list of [Effect] values, in terms of its parameters and
// of what it captures. A caller restates them in its own terms, and forgets those
// that touch only its locals. Facts carry the lists between packages, and a table
// stands in for the standard library and a few others. Whatever cannot be followed
// has no effect, so doubt ends in silence.
package program

import (
	"go/ast"
	"go/token"
	"go/types"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/ssa"
)

const (
	keelsonPath   = "github.com/keelson/keelson"
	lifecyclePath = keelsonPath + "/lifecycle"
	fxPath        = "go.uber.org/fx"
)

// Analyzer builds a [*Program].
var Analyzer = &analysis.Analyzer{
	Name:       "keelsonprogram",
	Doc:        "find services and hooks, and summarize what functions do",
	Run:        run,
	ResultType: reflect.TypeFor[*Program](),
	FactTypes:  []analysis.Fact{new(funcFact), new(singleUseFact)},
}

// Program describes one package. It does not change once Analyzer returns it.
type Program struct {
	Services []*Service
	Hooks    []*Body
	// Keelson is whether the package is visibly part of a Keelson program.
	Keelson bool
}

// model is the working state from which a Program is made.
type model struct {
	pass  *analysis.Pass
	prog  *ssa.Program
	funcs []*ssa.Function // all that have a body here, literals included

	stores   map[string][]*ssa.Store     // by the key of a field or variable
	fills    map[*ssa.Alloc][]*ssa.Store // to a local or any part of it
	callers  map[*ssa.Function][]ssa.CallInstruction
	bindings map[*ssa.FreeVar]ssa.Value
	closers  map[string][]*ssa.Function // by the key of a channel

	adapted   map[*ssa.Function]bool // functions that are made into services
	summaries map[*ssa.Function]*summary
	depth     int // of the callees whose results are being traced
}

func run(pass *analysis.Pass) (any, error) {
	p := &Program{}
	if isStandard(pass) {
		return p, nil
	}
	m := &model{pass: pass, adapted: map[*ssa.Function]bool{}, summaries: map[*ssa.Function]*summary{}}
	m.exportDirectives()
	if !m.matters() {
		return p, nil
	}
	m.build()
	m.index()
	p.Keelson = importsKeelson(pass.Pkg, map[*types.Package]bool{})
	p.Services, p.Hooks = m.entries()
	m.exportFacts()
	return p, nil
}

func isStandard(pass *analysis.Pass) bool {
	if mod := pass.Module; mod != nil && mod.Path != "" {
		return mod.Path == "std" || mod.Path == "cmd"
	}
	first, _, _ := strings.Cut(pass.Pkg.Path(), "/")
	return !strings.Contains(first, ".") && first != "command-line-arguments"
}

// isLibrary reports whether the package is a released dependency. Of those, only
// the use of servers is followed: what else they close or reopen is their own affair.
// A module that is replaced by a directory has a version too, but not in its path.
func (m *model) isLibrary() bool {
	if m.pass.Module == nil || m.pass.Module.Version == "" || len(m.pass.Files) == 0 {
		return false
	}
	file := filepath.ToSlash(m.pass.Fset.Position(m.pass.Files[0].Package).Filename)
	return strings.Contains(file, "@v") || strings.Contains(file, "/vendor/")
}

// matters decides whether the package is worth its SSA form, which costs about as
// much as the rest of a vet run.
func (m *model) matters() bool {
	if slices.ContainsFunc(m.pass.Pkg.Imports(), func(p *types.Package) bool {
		return p.Path() == fxPath || strings.HasPrefix(p.Path(), keelsonPath+"/")
	}) {
		return true
	}
	for _, obj := range m.pass.TypesInfo.Defs {
		if fn, ok := obj.(*types.Func); ok && isRun(fn) {
			return true
		}
	}
	if !m.isLibrary() {
		return m.pass.Pkg.Name() != "main" // which has no importers
	}
	seen := map[*types.Func]bool{}
	for _, obj := range m.pass.TypesInfo.Uses {
		if fn, ok := obj.(*types.Func); ok && !seen[fn] && fn.Pkg() != m.pass.Pkg {
			seen[fn] = true
			if slices.ContainsFunc(m.declared(fn.Origin()), concernsServer) {
				return true
			}
		}
	}
	return false
}

func (m *model) build() {
	m.prog = ssa.NewProgram(m.pass.Fset, 0)
	for _, imported := range m.pass.Pkg.Imports() {
		m.prog.CreatePackage(imported, nil, nil, true)
	}
	pkg := m.prog.CreatePackage(m.pass.Pkg, m.pass.Files, m.pass.TypesInfo, false)
	pkg.Build()

	var add func(fn *ssa.Function)
	add = func(fn *ssa.Function) {
		if fn != nil && len(fn.Blocks) > 0 {
			m.funcs = append(m.funcs, fn)
			for _, literal := range fn.AnonFuncs {
				add(literal)
			}
		}
	}
	add(pkg.Func("init"))
	for _, file := range m.pass.Files {
		for _, decl := range file.Decls {
			if decl, ok := decl.(*ast.FuncDecl); ok {
				obj, _ := m.pass.TypesInfo.Defs[decl.Name].(*types.Func)
				add(m.bodyOf(obj))
			}
		}
	}
}

// bodyOf returns the SSA form of a function of this package, or nil.
func (m *model) bodyOf(obj *types.Func) *ssa.Function {
	if obj == nil || obj.Pkg() != m.pass.Pkg {
		return nil
	}
	if fn := m.prog.FuncValue(obj.Origin()); fn != nil && len(fn.Blocks) > 0 {
		return fn
	}
	return nil
}

func importsKeelson(pkg *types.Package, seen map[*types.Package]bool) bool {
	if seen[pkg] {
		return false
	}
	seen[pkg] = true
	return pkg.Path() == lifecyclePath || pkg.Path() == keelsonPath+"/kernel" ||
		slices.ContainsFunc(pkg.Imports(), func(p *types.Package) bool { return importsKeelson(p, seen) })
}

// InTest reports whether pos is in a test file.
func InTest(pass *analysis.Pass, pos token.Pos) bool {
	file := pass.Fset.File(pos)
	return file != nil && strings.HasSuffix(file.Name(), "_test.go")
}

// speaksFor reports whether code at one place is evidence about a declaration at
// another. What a test does with a type says nothing of the program.
func (m *model) speaksFor(code, declaration token.Pos) bool {
	return !InTest(m.pass, code) || InTest(m.pass, declaration)
}
