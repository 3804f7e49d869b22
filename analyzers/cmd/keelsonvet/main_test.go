package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var binary string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "keelsonvet")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	binary = filepath.Join(dir, "keelsonvet.exe")
	// Without the VCS stamp the binary is the same each time, and go vet's cache holds.
	if out, err := exec.Command("go", "build", "-buildvcs=false", "-o", binary, ".").CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v: %s", err, out))
	}
	m.Run()
}

// program has two findings: one that needs the facts of another package, and one with a fix.
var program = map[string]string{
	"go.mod": "module shop\n\ngo 1.26\n",
	"feed/feed.go": `package feed

//keelson:singleuse
type Feed struct{}

func (*Feed) Start() {}

func Begin(f *Feed) { f.Start() }
`,
	"a,b.go": `package shop

import (
	"context"

	"shop/feed"
)

type Reader struct{ feed *feed.Feed }

func NewReader() *Reader { return &Reader{feed: new(feed.Feed)} }

func (r *Reader) Run(ctx context.Context, ready func()) error {
	feed.Begin(r.feed)
	<-ctx.Done()
	return nil
}
`,
	"shop_test.go": "package shop\n",
}

func writeProgram(t *testing.T) string {
	t.Helper()
	dir, err := filepath.EvalSymlinks(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	for name, source := range program {
		writeFile(t, filepath.Join(dir, name), source)
	}
	return dir
}

func writeFile(t *testing.T, path, content string) {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644)); err != nil {
		t.Fatal(err)
	}
}

// run runs a command as if dir were a folder at the top of a CI system's checkout.
func run(t *testing.T, dir string, wantCode int, command ...string) (stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, &out, &errs
	cmd.Env = append(cmd.Environ(), "GOWORK=off", githubRoot+"="+filepath.Dir(dir), gitlabRoot+"="+filepath.Dir(dir))
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != wantCode {
		t.Fatalf("%v: %v, want exit code %d\n%s%s", command[1:], err, wantCode, &out, &errs)
	}
	return out.String(), errs.String()
}

func match(t *testing.T, got, pattern string) {
	t.Helper()
	if !regexp.MustCompile(pattern).MatchString(got) {
		t.Errorf("got:\n%s\nwant a match of %s", got, pattern)
	}
}

func TestPrintsEachFindingOnceWithItsOriginAlsoFromTheCache(t *testing.T) {
	dir := writeProgram(t)
	for range 2 {
		_, text := run(t, dir, exitFindings, binary, "./...")
		match(t, text, `^a,b.go:13:18: .* \(ready\)\na,b.go:14:12: Start \(in feed.Begin\) .* \(singleuse\)\n\ta,b.go:11:52: r.feed comes from here\n$`)
	}
}

func TestRunsUnderGoVet(t *testing.T) {
	_, text := run(t, writeProgram(t), 1, "go", "vet", "-vettool="+binary, "./...")
	match(t, text, `a,b.go:14:12: Start \(in feed.Begin\) uses up`)
}

func TestFlagsChooseAnalyzers(t *testing.T) {
	dir := writeProgram(t)
	_, text := run(t, dir, exitFindings, binary, "-ready", "./...")
	match(t, text, `^[^\n]* \(ready\)\n$`)
	run(t, dir, 0, binary, "-ready=false", "-singleuse=false", "./...")
}

func TestJSONIsOneDocument(t *testing.T) {
	out, _ := run(t, writeProgram(t), 0, binary, "-json", "./...")
	var tree map[string]map[string][]struct{ Posn, Message string }
	if err := json.Unmarshal([]byte(out), &tree); err != nil || len(tree) != 1 {
		t.Fatalf("%v in %s", err, out)
	}
	for _, byAnalyzer := range tree {
		match(t, fmt.Sprint(byAnalyzer["singleuse"]), `a,b.go:14:12 Start`)
	}
}

func TestGitHubCommandsAreEscapedAndRelativeToTheCheckout(t *testing.T) {
	dir := writeProgram(t)
	out, _ := run(t, dir, exitFindings, binary, "-format=github", "./...")
	folder := filepath.Base(dir)
	match(t, out, `\n::warning file=`+folder+`/a%2Cb.go,line=14,col=12,title=keelsonvet singleuse::Start .*%0A`+folder+`/a,b.go:11: r.feed comes from here\n$`)
}

func TestGitLabFingerprintsSurviveAMove(t *testing.T) {
	type issue struct {
		Description, Fingerprint, Severity string
		CheckName                          string `json:"check_name"`
		Location                           struct {
			Path  string
			Lines struct{ Begin int }
		}
	}
	dir := writeProgram(t)
	last := func() issue {
		out, _ := run(t, dir, exitFindings, binary, "-format=gitlab", "./...")
		var issues []issue
		if err := json.Unmarshal([]byte(out), &issues); err != nil || len(issues) != 2 || issues[0].Fingerprint == issues[1].Fingerprint {
			t.Fatalf("%v in %s", err, out)
		}
		return issues[1]
	}
	before := last()
	match(t, fmt.Sprint(before), `(?s)^\{Start .* major singleuse \{`+filepath.Base(dir)+`/a,b.go \{14\}\}\}$`)
	writeFile(t, filepath.Join(dir, "a,b.go"), "\n"+program["a,b.go"])
	if after := last(); after.Location.Lines.Begin != 15 || after.Fingerprint != before.Fingerprint {
		t.Errorf("%v became %v", before, after)
	}
	out, _ := run(t, dir, 0, binary, "-format=gitlab", "./feed")
	match(t, out, `^\[\]\n$`)
}

func TestFixRemovesTheFinding(t *testing.T) {
	dir := writeProgram(t)
	patch, _ := run(t, dir, exitFindings, binary, "-diff", "./...")
	match(t, patch, `\+\tready\(\)\n \t<-ctx.Done`)
	run(t, dir, exitFindings, binary, "-ready", "./...")
	run(t, dir, 0, binary, "-fix", "./...")
	run(t, dir, 0, binary, "-ready", "./...")
}

func TestABrokenPackageFailsTheRunButHidesNoFinding(t *testing.T) {
	dir := writeProgram(t)
	writeFile(t, filepath.Join(dir, "broken", "broken.go"), "package broken\n\nvar _ = missing\n")
	_, text := run(t, dir, exitFailed, binary, "./...")
	match(t, text, `(?s)undefined: missing.*\(singleuse\)`)
}

func TestALibraryIsFollowedOnlyToItsServers(t *testing.T) {
	dir := t.TempDir()
	for name, source := range map[string]string{
		"go.mod":             "module shop\n\ngo 1.26\n\nrequire example.com/web v1.0.0\n",
		"vendor/modules.txt": "# example.com/web v1.0.0\n## explicit; go 1.26\nexample.com/web\n",
		"vendor/example.com/web/web.go": `package web

import "net/http"

type Web struct {
	server *http.Server
	wake   chan int
}

func (w *Web) Wake()        { close(w.wake) }
func (w *Web) Start() error { return w.server.ListenAndServe() }
`,
		"shop.go": `package shop

import (
	"context"

	"example.com/web"
)

type Shop struct{ web *web.Web }

func (s Shop) Run(_ context.Context, ready func()) error {
	ready()
	s.web.Wake()
	return s.web.Start()
}
`,
	} {
		writeFile(t, filepath.Join(dir, name), source)
	}
	_, text := run(t, dir, exitFindings, binary, ".")
	match(t, text, `^shop.go:14:20: ListenAndServe \(in web.Web.Start\) uses up .*\n\t.*\n$`)
}

func TestBadUsageNamesTheMistake(t *testing.T) {
	for args, want := range map[string]string{
		"":                  "usage: keelsonvet",
		"-format=xml .":     `not "xml"`,
		". -json":           "-json must come before",
		"-fix -json .":      "take no format",
		"-nosuchanalyzer .": "not defined: -nosuchanalyzer",
	} {
		_, text := run(t, t.TempDir(), exitUsage, append([]string{binary}, strings.Fields(args)...)...)
		match(t, text, want)
	}
}

func TestHelpIsTheManual(t *testing.T) {
	list, _ := run(t, t.TempDir(), 0, binary, "help")
	match(t, list, `-lostserve\s+report a start hook that serves`)
	manual, _ := run(t, t.TempDir(), 0, binary, "help", "singleuse")
	match(t, manual, `(?s)^singleuse: report a service.*\n\t//keelson:singleuse Consume\n`)
}
