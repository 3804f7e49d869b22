package ready

import (
	_ "embed"
	"go/ast"
	"go/token"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis"

	"github.com/keelson/keelson/analyzers/internal/program"
)

//go:embed doc.go
var doc string

// Analyzer reports a service that never calls or passes on ready.
var Analyzer = program.NewAnalyzer("ready", doc, find)

const message = "this service never calls ready: it stays starting, and the start fails; " +
	"call ready once it can do its job, or register it with lifecycle.Task() if it is meant to finish"

func find(pass *analysis.Pass, p *program.Program) []analysis.Diagnostic {
	var findings []analysis.Diagnostic
	for _, service := range p.Services {
		if !service.Unready.IsValid() {
			continue
		}
		finding := analysis.Diagnostic{Pos: service.Unready, Message: message}
		if len(service.Bodies) > 0 {
			run := service.Bodies[0]
			name := readyName(run)
			if program.InTest(pass, finding.Pos) && (name == nil || name.Name == "_") {
				continue // a test of a service that stays starting
			}
			finding.SuggestedFixes = callReady(pass, run, name)
		}
		findings = append(findings, finding)
	}
	return findings
}

func readyName(run *program.Body) *ast.Ident {
	signature, _ := run.Source()
	if names := signature.Params.List[1].Names; len(names) > 0 {
		return names[0]
	}
	return nil
}

// callReady calls ready before the statement in which run starts to serve, loop or wait.
func callReady(pass *analysis.Pass, run *program.Body, name *ast.Ident) []analysis.SuggestedFix {
	i := slices.IndexFunc(run.Effects, func(e program.Effect) bool {
		return e.Mode == program.Inline && (e.Kind == program.Loops || e.Kind == program.Waits || e.Kind == program.Serves)
	})
	if i < 0 || name == nil {
		return nil
	}
	// If one call both listens and serves, a ready before it would come before the port
	// is open. A framework's call may be of that kind.
	if work := run.Effects[i]; strings.HasPrefix(work.Name, "ListenAndServe") || work.Kind == program.Serves && work.Via != "" {
		return nil
	}
	_, body := run.Source()
	at := token.NoPos
	for _, stmt := range body.List {
		if stmt.Pos() <= run.Effects[i].Pos {
			at = stmt.Pos()
		}
	}
	fix := analysis.SuggestedFix{Message: "Call ready before the work begins"}
	call := name.Name
	if call == "_" {
		for node := range ast.Preorder(run.Syntax) {
			if other, ok := node.(*ast.Ident); ok && other.Name == "ready" {
				return nil
			}
		}
		call = "ready"
		fix.TextEdits = append(fix.TextEdits, analysis.TextEdit{Pos: name.Pos(), End: name.End(), NewText: []byte(call)})
	}
	indent := strings.Repeat("\t", pass.Fset.Position(at).Column-1)
	fix.TextEdits = append(fix.TextEdits, analysis.TextEdit{Pos: at, End: at, NewText: []byte(call + "()\n" + indent)})
	return []analysis.SuggestedFix{fix}
}
