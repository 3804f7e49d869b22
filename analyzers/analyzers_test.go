package analyzers_test

import (
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/analysis/analysistest"

	"github.com/keelson/keelson/analyzers"
)

// TestFindingsAndFixesAreThoseThatTheCasesWant runs every analyzer on every case, so
// that correct code for one analyzer is reported by no other. The cases import the real libraries,
// which are too slow to load once for each analyzer.
func TestFindingsAndFixesAreThoseThatTheCasesWant(t *testing.T) {
	root, err := filepath.Abs("..")
	if err != nil {
		t.Fatal(err)
	}
	var cases []string
	for _, a := range analyzers.All() {
		cases = append(cases, "./analyzers/"+a.Name+"/testdata/cases/...")
	}
	analysistest.RunWithSuggestedFixes(t, root, combined(), cases...)
}

// combined starts each message with its analyzer's name, and ends it with the text of
// the related line. It keeps fixes only in files named fix.go, which have a golden copy.
func combined() *analysis.Analyzer {
	return &analysis.Analyzer{
		Name: "combined", Doc: "run all analyzers", Requires: analyzers.All()[0].Requires,
		Run: func(pass *analysis.Pass) (any, error) {
			for _, a := range analyzers.All() {
				own := *pass
				own.Analyzer = a
				own.Report = func(d analysis.Diagnostic) {
					d.Message = a.Name + ": " + d.Message
					for _, related := range d.Related {
						at := pass.Fset.Position(related.Pos)
						source, _ := pass.ReadFile(at.Filename)
						d.Message += " SEE " + strings.TrimSpace(strings.Split(string(source), "\n")[at.Line-1])
					}
					if filepath.Base(pass.Fset.File(d.Pos).Name()) != "fix.go" {
						d.SuggestedFixes = nil
					}
					pass.Report(d)
				}
				if _, err := a.Run(&own); err != nil {
					return nil, err
				}
			}
			return nil, nil
		},
	}
}
