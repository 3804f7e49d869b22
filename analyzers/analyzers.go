// Package analyzers lists the checks of keelsonvet, for programs that run them in a
// driver of their own. Each is a package below this one, documented there.
package analyzers

import (
	"golang.org/x/tools/go/analysis"

	"github.com/keelson/keelson/analyzers/blockinghook"
	"github.com/keelson/keelson/analyzers/lostserve"
	"github.com/keelson/keelson/analyzers/ready"
	"github.com/keelson/keelson/analyzers/signalowner"
	"github.com/keelson/keelson/analyzers/singleuse"
	"github.com/keelson/keelson/analyzers/startctx"
)

// All returns every analyzer.
func All() []*analysis.Analyzer {
	return []*analysis.Analyzer{
		singleuse.Analyzer, startctx.Analyzer, blockinghook.Analyzer,
		lostserve.Analyzer, ready.Analyzer, signalowner.Analyzer,
	}
}
