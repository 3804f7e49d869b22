package signalowner

import (
	_ "embed"
	"go/ast"
	"go/types"
	"slices"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/ast/astutil"

	"github.com/keelson/keelson/analyzers/internal/program"
	"github.com/keelson/keelson/analyzers/internal/report"
)

//go:embed doc.go
var doc string

// Analyzer reports a service or hook that listens for stop signals or exits the process.
var Analyzer = program.NewAnalyzer("signalowner", doc, find)

var messages = map[program.Kind]string{
	program.Exits: " ends the process from inside a service or hook: nothing drains or stops, and nothing is restarted; " +
		"return an error, or call lifecycle.RequestStop or fx.Shutdowner",
	program.Signals: " listens for a stop signal inside a service or hook: it then stops out of order, before the drain delay; " +
		"leave signals to the kernel, and stop when the context ends or the stop hook runs",
}

func find(pass *analysis.Pass, p *program.Program) []analysis.Diagnostic {
	var bodies []*program.Body
	if p.Keelson {
		bodies = slices.Clone(p.Hooks)
	}
	for _, service := range p.Services {
		bodies = append(bodies, service.Bodies...)
	}
	var findings []analysis.Diagnostic
	for _, body := range bodies {
		for _, e := range body.Effects {
			if message, ok := messages[e.Kind]; ok {
				findings = append(findings, analysis.Diagnostic{
					Pos:            e.Use,
					Message:        report.Via(e.Name, e.Via) + message,
					Related:        report.Related(e.Use, e.Pos, "the service or hook reaches it from here"),
					SuggestedFixes: returnError(pass, body, e),
				})
			}
		}
	}
	return findings
}

// returnError replaces Fatal(err) or Fatalf(...), in the body itself, with a return.
func returnError(pass *analysis.Pass, body *program.Body, e program.Effect) []analysis.SuggestedFix {
	signature, _ := body.Source()
	if signature == nil || signature.Results.NumFields() != 1 || !isError(pass, signature.Results.List[0].Type) || e.Via != "" {
		return nil
	}
	path, _ := astutil.PathEnclosingInterval(report.File(pass, e.Use), e.Use, e.Use)
	call, _ := path[0].(*ast.CallExpr)
	if call == nil || e.Pos != e.Use {
		return nil
	}
	fatal, _ := call.Fun.(*ast.SelectorExpr)
	if _, statement := path[1].(*ast.ExprStmt); !statement || fatal == nil || enclosingFunc(path) != body.Syntax {
		return nil
	}
	var edits []analysis.TextEdit
	switch {
	case fatal.Sel.Name == "Fatalf" && report.Imports(pass, e.Use, "fmt"):
		edits = []analysis.TextEdit{{Pos: call.Pos(), End: call.Lparen, NewText: []byte("return fmt.Errorf")}}
	case (fatal.Sel.Name == "Fatal" || fatal.Sel.Name == "Fatalln") && len(call.Args) == 1 && isError(pass, call.Args[0]):
		edits = []analysis.TextEdit{
			{Pos: call.Pos(), End: call.Args[0].Pos(), NewText: []byte("return ")},
			{Pos: call.Args[0].End(), End: call.End()},
		}
	default:
		return nil
	}
	return []analysis.SuggestedFix{{Message: "Return the error", TextEdits: edits}}
}

func enclosingFunc(path []ast.Node) ast.Node {
	for _, node := range path {
		switch node.(type) {
		case *ast.FuncLit, *ast.FuncDecl:
			return node
		}
	}
	return nil
}

func isError(pass *analysis.Pass, e ast.Expr) bool {
	return types.Identical(pass.TypesInfo.TypeOf(e), types.Universe.Lookup("error").Type())
}
