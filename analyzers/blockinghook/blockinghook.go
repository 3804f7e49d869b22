package blockinghook

import (
	_ "embed"

	"golang.org/x/tools/go/analysis"

	"github.com/keelson/keelson/analyzers/internal/program"
	"github.com/keelson/keelson/analyzers/internal/report"
)

//go:embed doc.go
var doc string

// Analyzer reports a start hook that blocks because it serves or loops.
var Analyzer = program.NewAnalyzer("blockinghook", doc, find)

func find(pass *analysis.Pass, p *program.Program) []analysis.Diagnostic {
	var findings []analysis.Diagnostic
	for _, hook := range p.Hooks {
		for _, e := range hook.Effects {
			// Tests use a hook that only waits to cause a timeout on purpose.
			blocks := e.Kind == program.Serves || e.Kind == program.Loops || e.Kind == program.Waits && !program.InTest(pass, e.Pos)
			if hook.Start && blocks && e.Mode == program.Inline {
				findings = append(findings, analysis.Diagnostic{
					Pos: e.Pos,
					Message: report.Via(e.Name, e.Via) + " keeps this start hook from returning: nothing after it starts, and the start times out; " +
						"make the work a service, or move it to a goroutine that the stop hook ends",
					Related: report.Related(e.Pos, e.Use, "it blocks here"),
				})
			}
		}
	}
	return findings
}
