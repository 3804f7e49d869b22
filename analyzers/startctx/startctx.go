package startctx

import (
	_ "embed"
	"go/ast"
	"go/token"
	"go/types"
	"slices"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/ast/astutil"

	"github.com/keelson/keelson/analyzers/internal/program"
	"github.com/keelson/keelson/analyzers/internal/report"
)

//go:embed doc.go
var doc string

// Analyzer reports an OnStart context that is used after its hook returns.
var Analyzer = program.NewAnalyzer("startctx", doc, find)

const consequence = ": it ends with the start's time limit, and the work ends with it; use context.WithoutCancel, and end the work in OnStop"

func find(pass *analysis.Pass, p *program.Program) []analysis.Diagnostic {
	var findings []analysis.Diagnostic
	for _, hook := range p.Hooks {
		for _, e := range hook.Effects {
			if !hook.StartContext || !hook.IsContext(e.Ref) {
				continue
			}
			var what string
			switch {
			case e.Kind == program.KeepsContext && !program.InTest(pass, e.Use): // a test keeps it to look at it
				what = "is kept in " + e.Into.Spell(hook)
			case e.Mode == program.Background && slices.Contains([]program.Kind{program.UsesContext, program.Loops, program.Waits}, e.Kind):
				what = "is used by a goroutine that outlives the hook"
			default:
				continue
			}
			findings = append(findings, analysis.Diagnostic{
				Pos:            e.Use,
				Message:        "the OnStart context " + report.Via(what, e.Via) + consequence,
				Related:        report.Related(e.Use, e.Pos, "the hook reaches it from here"),
				SuggestedFixes: detach(pass, e.Use),
			})
		}
	}
	return findings
}

// detach wraps the context that the statement at pos passes to a goroutine or assigns.
func detach(pass *analysis.Pass, pos token.Pos) []analysis.SuggestedFix {
	file := report.File(pass, pos)
	if file == nil {
		return nil
	}
	var given []ast.Expr
	path, _ := astutil.PathEnclosingInterval(file, pos, pos)
	for _, node := range path {
		if stmt, ok := node.(ast.Stmt); ok {
			if spawn, ok := stmt.(*ast.GoStmt); ok {
				given = spawn.Call.Args
			} else if assign, ok := stmt.(*ast.AssignStmt); ok {
				given = assign.Rhs
			}
			break
		}
	}
	given = slices.DeleteFunc(slices.Clone(given), func(e ast.Expr) bool {
		return types.TypeString(pass.TypesInfo.TypeOf(e), nil) != "context.Context"
	})
	if len(given) != 1 || !report.Imports(pass, pos, "context") {
		return nil
	}
	return []analysis.SuggestedFix{{
		Message: "Detach the context from the start",
		TextEdits: []analysis.TextEdit{
			{Pos: given[0].Pos(), End: given[0].Pos(), NewText: []byte("context.WithoutCancel(")},
			{Pos: given[0].End(), End: given[0].End(), NewText: []byte(")")},
		},
	}}
}
