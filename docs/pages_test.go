// Package docs_test holds the manual to the code: its Go compiles, its tutorial works,
// its links lead somewhere, and its deployment files agree with the defaults.
package docs_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// page is a Markdown file, taken apart.
type page struct {
	path     string // absolute
	prose    string // all but the fenced blocks
	headings []string
	blocks   []block
}

// block is a fenced block.
type block struct {
	language, text string
	line           int    // of its first line of text
	heading        string // the nearest above it
	lead           string // the last line of prose before it
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func checkout() string { return must(filepath.Abs("..")) }

func readPage(path string) page {
	p := page{path: must(filepath.Abs(path))}
	var next block
	var prose strings.Builder
	fence := ""
	for i, line := range slices.Collect(strings.Lines(string(must(os.ReadFile(path))))) {
		bare := strings.TrimSpace(line)
		switch {
		case fence != "" && bare == fence:
			p.blocks, fence, next.text = append(p.blocks, next), "", ""
		case fence != "":
			next.text += line
		case strings.HasPrefix(bare, "```"):
			next.language, next.line = strings.TrimLeft(bare, "`"), i+2
			fence = strings.TrimSuffix(bare, next.language)
		case bare != "":
			prose.WriteString(line)
			next.lead = bare
			if strings.HasPrefix(line, "#") {
				next.heading = strings.TrimLeft(bare, "# ")
				p.headings = append(p.headings, next.heading)
			}
		}
	}
	p.prose = prose.String()
	return p
}

// manual returns the pages at the top of the checkout and those under docs.
func manual(t *testing.T) (pages []page) {
	paths := must(filepath.Glob("../*.md"))
	if err := filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		if filepath.Ext(path) == ".md" {
			paths = append(paths, path)
		}
		return err
	}); err != nil {
		t.Fatal(err)
	}
	for _, path := range paths {
		pages = append(pages, readPage(path))
	}
	return pages
}

var (
	codeSpan    = regexp.MustCompile("`[^`]*`")
	link        = regexp.MustCompile(`\]\(([^)\s]+)[^)]*\)`)
	notInAnchor = regexp.MustCompile(`[^\pL\pN_ -]`)
)

func anchor(heading string) string {
	return strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(heading), ""), " ", "-")
}

func TestRelativeLinksResolve(t *testing.T) {
	for _, p := range manual(t) {
		for _, m := range link.FindAllStringSubmatch(codeSpan.ReplaceAllString(p.prose, ""), -1) {
			if strings.Contains(m[1], ":") {
				continue
			}
			file, fragment, _ := strings.Cut(m[1], "#")
			target := p.path
			if file != "" {
				target = filepath.Join(filepath.Dir(p.path), file)
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s links to %s, which is not there", p.path, m[1])
			} else if fragment != "" && filepath.Ext(target) == ".md" &&
				!slices.ContainsFunc(readPage(target).headings, func(h string) bool { return anchor(h) == fragment }) {
				t.Errorf("%s links to %s, and there is no such heading", p.path, m[1])
			}
		}
	}
}
