package main

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"strings"
)

// The variables in which the CI systems name their checkout.
const (
	githubRoot = "GITHUB_WORKSPACE"
	gitlabRoot = "CI_PROJECT_DIR"
)

var formats = map[string]func(results) error{
	"text":   ofFindings(writeText),
	"github": ofFindings(writeGitHub),
	"gitlab": ofFindings(writeGitLab),
	"json":   func(r results) error { return writeJSON(r) },
}

func ofFindings(write func([]finding) error) func(results) error {
	return func(r results) error {
		findings, err := r.findings()
		if err != nil {
			return err
		}
		return write(findings)
	}
}

func writeJSON(v any) error {
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "\t")
	return encoder.Encode(v)
}

// writeText prints to standard error, as go vet does.
func writeText(findings []finding) error {
	var out strings.Builder
	for _, f := range findings {
		fmt.Fprintf(&out, "%s:%d:%d: %s (%s)\n", f.Posn.under(""), f.Posn.line, f.Posn.column, f.Message, f.Analyzer)
		for _, r := range f.Related {
			fmt.Fprintf(&out, "\t%s:%d:%d: %s\n", r.Posn.under(""), r.Posn.line, r.Posn.column, r.Message)
		}
	}
	_, err := os.Stderr.WriteString(out.String())
	return err
}

// description is the message with the related places, for a format that has one text.
func (f finding) description(rootVariable string) string {
	text := f.Message
	for _, r := range f.Related {
		text += fmt.Sprintf("\n%s:%d: %s", r.Posn.inRepository(rootVariable), r.Posn.line, r.Message)
	}
	return text
}

func writeGitHub(findings []finding) error {
	data := strings.NewReplacer("%", "%25", "\r", "%0D", "\n", "%0A")
	property := strings.NewReplacer("%", "%25", "\r", "%0D", "\n", "%0A", ":", "%3A", ",", "%2C")
	for _, f := range findings {
		_, err := fmt.Printf("::warning file=%s,line=%d,col=%d,title=keelsonvet %s::%s\n",
			property.Replace(f.Posn.inRepository(githubRoot)), f.Posn.line, f.Posn.column, f.Analyzer, data.Replace(f.description(githubRoot)))
		if err != nil {
			return err
		}
	}
	return nil
}

func writeGitLab(findings []finding) error {
	type object = map[string]any
	issues, repeats := []object{}, map[string]int{}
	for _, f := range findings {
		// The fingerprint has no line in it, so that a finding that moves is not new.
		path := f.Posn.inRepository(gitlabRoot)
		identity := path + "\n" + f.Message
		repeats[identity]++
		issues = append(issues, object{
			"check_name":  f.Analyzer,
			"description": f.description(gitlabRoot),
			"severity":    "major",
			"fingerprint": fmt.Sprintf("%x", sha256.Sum256(fmt.Appendln(nil, identity, repeats[identity]))),
			"location":    object{"path": path, "lines": object{"begin": f.Posn.line}},
		})
	}
	return writeJSON(issues)
}
