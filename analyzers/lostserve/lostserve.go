package lostserve

import (
	_ "embed"

	"golang.org/x/tools/go/analysis"

	"github.com/keelson/keelson/analyzers/internal/program"
	"github.com/keelson/keelson/analyzers/internal/report"
)

//go:embed doc.go
var doc string

// Analyzer reports a start hook that serves in a goroutine and drops the error.
var Analyzer = program.NewAnalyzer("lostserve", doc, find)

func find(_ *analysis.Pass, p *program.Program) []analysis.Diagnostic {
	var findings []analysis.Diagnostic
	for _, hook := range p.Hooks {
		for _, e := range hook.Effects {
			if hook.Start && e.Kind == program.Serves && e.Mode == program.Background && e.ErrorUse == program.Dropped {
				findings = append(findings, analysis.Diagnostic{
					Pos: e.Use,
					Message: "the error of " + report.Via(e.Name, e.Via) + " is dropped in a start hook's goroutine: if serving fails, " +
						"the program runs on without its server; make the server a service, or call fx.Shutdowner when it fails",
					Related: report.Related(e.Use, e.Pos, "the hook reaches it from here"),
				})
			}
		}
	}
	return findings
}
