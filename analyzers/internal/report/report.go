// Package report reports findings, except those that a directive silences.
package report

import (
	"bytes"
	"go/ast"
	"go/token"
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis"
)

const directive = "//keelson:ignore"

// Findings reports each finding once, in source order. It leaves out those on a line
// with a directive for this analyzer, or under a comment that has one.
func Findings(pass *analysis.Pass, findings []analysis.Diagnostic) {
	slices.SortStableFunc(findings, func(a, b analysis.Diagnostic) int { return int(a.Pos - b.Pos) })
	for i, finding := range findings {
		if slices.ContainsFunc(findings[:i], func(d analysis.Diagnostic) bool { return d.Pos == finding.Pos && d.Message == finding.Message }) {
			continue
		}
		switch ignored, hasReason := directiveFor(pass, finding.Pos); {
		case ignored && hasReason:
			continue
		case ignored:
			finding.Message += " (" + directive + " needs a reason after the analyzer's name)"
		}
		pass.Report(finding)
	}
}

// File returns the file that holds pos, or nil.
func File(pass *analysis.Pass, pos token.Pos) *ast.File {
	for _, file := range pass.Files {
		if file.FileStart <= pos && pos <= file.FileEnd {
			return file
		}
	}
	return nil
}

// Related points to a second place, unless it is unknown or the same.
func Related(finding, pos token.Pos, message string) []analysis.RelatedInformation {
	if !pos.IsValid() || pos == finding {
		return nil
	}
	return []analysis.RelatedInformation{{Pos: pos, Message: message}}
}

// Via adds to the name of a call the function of another package that makes it.
func Via(name, via string) string {
	if via == "" {
		return name
	}
	return name + " (in " + via + ")"
}

func directiveFor(pass *analysis.Pass, pos token.Pos) (found, hasReason bool) {
	file := File(pass, pos)
	if file == nil {
		return false, false
	}
	lineOf := func(pos token.Pos) int { return pass.Fset.PositionFor(pos, false).Line }
	for _, group := range file.Comments {
		for _, comment := range group.List {
			words := strings.Fields(comment.Text)
			if len(words) < 2 || words[0] != directive || !slices.Contains(strings.Split(words[1], ","), pass.Analyzer.Name) {
				continue
			}
			if lineOf(comment.Pos()) == lineOf(pos) || lineOf(group.End())+1 == lineOf(pos) && standsAlone(pass, comment) {
				found, hasReason = true, hasReason || len(words) > 2 && words[2] != "//"
			}
		}
	}
	return found, hasReason
}

func standsAlone(pass *analysis.Pass, comment *ast.Comment) bool {
	at := pass.Fset.PositionFor(comment.Pos(), false)
	source, err := pass.ReadFile(at.Filename)
	return err == nil && at.Offset <= len(source) && len(bytes.TrimSpace(source[at.Offset-at.Column+1:at.Offset])) == 0
}

// Imports reports whether, at pos, the name of a standard package refers to it.
func Imports(pass *analysis.Pass, pos token.Pos, name string) bool {
	_, obj := pass.Pkg.Scope().Innermost(pos).LookupParent(name, pos)
	pkg, ok := obj.(*types.PkgName)
	return ok && pkg.Imported().Path() == name
}
