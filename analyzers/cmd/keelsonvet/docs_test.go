package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/keelson/keelson/analyzers"
)

func TestEachPageHasAWrongExampleThatIsReportedAndARightOneThatIsNot(t *testing.T) {
	const module = "github.com/keelson/keelson"
	root, err := filepath.Abs("../../..")
	if err != nil {
		t.Fatal(err)
	}
	read := func(path string) string {
		content, err := os.ReadFile(filepath.Join(root, path))
		if err != nil {
			t.Fatal(err)
		}
		return string(content)
	}
	dir := t.TempDir()
	writeFile(t, filepath.Join(dir, "go.sum"), read("go.sum"))
	writeFile(t, filepath.Join(dir, "go.mod"), strings.Replace(read("go.mod"), module, "manual", 1)+
		fmt.Sprintf("\nrequire %s v0.0.0\nreplace %[1]s => %q\n", module, root))

	var want, got []string
	examples := regexp.MustCompile("(?s)## (Wrong|Right)\n\n```go\n(.*?)```")
	for _, a := range analyzers.All() {
		found := examples.FindAllStringSubmatch(read("docs/analyzers/"+a.Name+".md"), -1)
		if len(found) != 2 {
			t.Fatalf("the page of %s has %d examples", a.Name, len(found))
		}
		for _, example := range found {
			writeFile(t, filepath.Join(dir, a.Name, example[1], "app.go"), example[2])
		}
		want = append(want, fmt.Sprintf("manual/%s/Wrong: 1 of %[1]s", a.Name))
	}

	out, _ := run(t, dir, 0, binary, "-json", "./...")
	tree, err := parse([]byte(out))
	if err != nil {
		t.Fatal(err)
	}
	for pkg, byAnalyzer := range tree {
		for name, findings := range byAnalyzer {
			got = append(got, fmt.Sprintf("%s: %d of %s", pkg, len(findings), name))
		}
	}
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		t.Errorf("got %q\nwant %q", got, want)
	}
}
