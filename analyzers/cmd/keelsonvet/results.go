package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
)

// results is go vet's JSON: diagnostics by package, then by analyzer.
type results map[string]map[string][]json.RawMessage

// parse merges the documents that go vet prints, one for each package.
func parse(output []byte) (results, error) {
	all := results{}
	for decoder := json.NewDecoder(bytes.NewReader(output)); decoder.More(); {
		if err := decoder.Decode(&all); err != nil {
			return nil, fmt.Errorf("reading the output of go vet: %w", err)
		}
	}
	return all, nil
}

type finding struct {
	Analyzer string
	Posn     position
	Message  string
	Related  []finding
}

// findings returns the diagnostics in the order of their positions.
func (r results) findings() ([]finding, error) {
	var all []finding
	for _, byAnalyzer := range r {
		for analyzer, diagnostics := range byAnalyzer {
			for _, diagnostic := range diagnostics {
				f := finding{Analyzer: analyzer}
				if err := json.Unmarshal(diagnostic, &f); err != nil {
					return nil, err
				}
				all = append(all, f)
			}
		}
	}
	slices.SortFunc(all, func(a, b finding) int {
		return cmp.Or(cmp.Compare(a.Posn.file, b.Posn.file), a.Posn.line-b.Posn.line, a.Posn.column-b.Posn.column, cmp.Compare(a.Message, b.Message))
	})
	return all, nil
}

type position struct {
	file         string
	line, column int
}

var positionPattern = regexp.MustCompile(`^(.*?)(?::(\d+))?(?::(\d+))?$`)

func (p *position) UnmarshalText(text []byte) error {
	parts := positionPattern.FindStringSubmatch(string(text))
	if parts == nil {
		return fmt.Errorf("%q is not a position", text)
	}
	p.file = parts[1]
	p.line, _ = strconv.Atoi(parts[2])
	p.column, _ = strconv.Atoi(parts[3])
	return nil
}

// under returns the file's path from root, or from the working directory if root is
// empty. A file outside that keeps its full path.
func (p position) under(root string) string {
	root, _ = filepath.Abs(root)
	if path, err := filepath.Rel(root, p.file); err == nil && filepath.IsLocal(path) {
		return filepath.ToSlash(path)
	}
	return p.file
}

// inRepository returns the file's path from the checkout that the environment variable names.
func (p position) inRepository(variable string) string { return p.under(os.Getenv(variable)) }
