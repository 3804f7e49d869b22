// Package program is the model of a package that the analyzers share: which
// functions run as services and hooks, and what calling a function does.
//
// What a function does is a list of [Effect] values, which refer to its parameters and
// to the variables that it captures. For each call, the caller replaces those with its
// own arguments, and drops the effects that touch only its local variables. Analysis
// facts carry the lists between packages. The standard library and a few other
// packages are not analyzed, but described in known.go.
//
// Code that cannot be followed counts as having no effect, so an analyzer that is
// unsure reports nothing.
//
// To read the package, start with effect.go and summary.go. Then service.go and hook.go
// find the code that the lifecycle calls. Two searches follow values: trace.go says
// which parameter or variable a value comes from, and origin.go where it was made.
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
	// Keelson is whether the package imports lifecycle or kernel, directly or not.
	Keelson bool
}

// model is the working state from which a Program is made.
type model struct {
	pass    *analysis.Pass
	library bool // see isLibrary
	prog    *ssa.Program
	funcs   []*ssa.Function // all that have a body here, literals included

	stores      map[string][]*ssa.Store     // by the key of a field or variable
	localStores map[*ssa.Alloc][]*ssa.Store // to a local or any part of it
	callers     map[*ssa.Function][]ssa.CallInstruction
	bindings    map[*ssa.FreeVar]ssa.Value
	closers     map[string][]*ssa.Function // by the key of a channel

	serviceFuncs map[*ssa.Function]bool // functions that are made into services
	summaries    map[*ssa.Function]*summary
	depth        int // of the callees whose results are being traced

	resultSearches          map[funcResult]*adapterSearch
	startParams, stopParams []calledParam // the parameters that become hooks
}

func run(pass *analysis.Pass) (any, error) {
	p := &Program{}
	if isStandard(pass) {
		return p, nil
	}
	m := &model{
		pass:           pass,
		library:        isLibrary(pass),
		resultSearches: map[funcResult]*adapterSearch{},
		serviceFuncs:   map[*ssa.Function]bool{},
		summaries:      map[*ssa.Function]*summary{},
	}
	m.exportDirectives()
	if !m.needsAnalysis() {
		return p, nil
	}
	m.build()
	m.index()
	p.Keelson = importsKeelson(pass.Pkg, map[*types.Package]bool{})
	services, restartable := m.services()
	p.Services, p.Hooks = services, m.hooks(restartable)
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

// isLibrary reports whether the package is a released dependency. In those, only
// servers are followed, because users cannot change what else a library closes or reopens.
// A module that is replaced by a directory has a version too, but not in its path.
func isLibrary(pass *analysis.Pass) bool {
	if pass.Module == nil || pass.Module.Version == "" || len(pass.Files) == 0 {
		return false
	}
	file := filepath.ToSlash(pass.Fset.Position(pass.Files[0].Package).Filename)
	return strings.Contains(file, "@v") || strings.Contains(file, "/vendor/")
}

// needsAnalysis reports whether the package can lead to a finding. Others are skipped,
// because building the SSA form costs about as much as the rest of a vet run.
func (m *model) needsAnalysis() bool {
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
	if !m.library {
		return m.pass.Pkg.Name() != "main" // no other package can call into main
	}
	seen := map[*types.Func]bool{}
	for _, obj := range m.pass.TypesInfo.Uses {
		if fn, ok := obj.(*types.Func); ok && !seen[fn] {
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

// isEvidenceAbout reports whether code at one place counts when judging a declaration at
// another. What a test does with a type does not show what the program does with it.
func (m *model) isEvidenceAbout(code, declaration token.Pos) bool {
	return !InTest(m.pass, code) || InTest(m.pass, declaration)
}
