package program

import (
	"strings"

	"golang.org/x/tools/go/analysis"

	"github.com/keelson/keelson/analyzers/internal/report"
)

// NewAnalyzer returns an analyzer that reports what find finds. Its help is the
// section "Analyzer <name>" of the package comment in docFile.
func NewAnalyzer(name, docFile string, find func(*analysis.Pass, *Program) []analysis.Diagnostic) *analysis.Analyzer {
	_, doc, _ := strings.Cut(docFile, "// # Analyzer "+name+"\n//\n// "+name+": ")
	doc, _, _ = strings.Cut(doc, "\npackage ")
	return &analysis.Analyzer{
		Name:     name,
		Doc:      strings.NewReplacer("\n// ", "\n", "\n//", "\n").Replace(doc),
		URL:      "https://pkg.go.dev/" + keelsonPath + "/analyzers/" + name,
		Requires: []*analysis.Analyzer{Analyzer},
		Run: func(pass *analysis.Pass) (any, error) {
			p, _ := pass.ResultOf[Analyzer].(*Program)
			report.Findings(pass, find(pass, p))
			return nil, nil
		},
	}
}
