package docs_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
)

const keelson = "github.com/keelson/keelson"

// folder is a directory outside the checkout, and what its commands add to the environment.
type folder struct {
	dir string
	env []string
}

func (f folder) command(t *testing.T, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), name, args...)
	// A program under test must not report to the collector or the manager of the test itself,
	// and need not wait out the second that -race adds to each exit.
	cmd.Dir, cmd.Env = f.dir, slices.Concat(os.Environ(), []string{"GOWORK=off", "OTEL_SDK_DISABLED=true", "NOTIFY_SOCKET=", "GORACE=atexit_sleep_ms=0"}, f.env)
	return cmd
}

func (f folder) run(t *testing.T, name string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := f.command(t, name, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s%s", name, strings.Join(args, " "), err, &stderr, out)
	}
	return strings.TrimSpace(string(out))
}

func (f folder) write(t *testing.T, name, text string) {
	t.Helper()
	path := filepath.Join(f.dir, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

// writeBlock makes the compiler's errors point into the page.
func (f folder) writeBlock(t *testing.T, name string, p page, b block) {
	t.Helper()
	f.write(t, name, fmt.Sprintf("//line %s:%d\n%s", p.path, b.line, b.text))
}

func read(path string) string { return string(must(os.ReadFile(path))) }

// watchSources has go test run again when the code changes. It knows only of the files
// that the test itself looks at, and not of those that its commands read.
func watchSources() {
	for _, tree := range []string{"probes", "lifecycle", "kernel", "modules", "analyzers", "examples"} {
		_ = filepath.Walk(filepath.Join("..", tree), func(string, os.FileInfo, error) error { return nil }) // it stats each
	}
}

// newModule returns a module that uses the checkout, at the checkout's own versions and
// with the test's own -race, so that the build cache already holds nearly all of it.
func newModule(t *testing.T) folder {
	watchSources()
	flags := "GOFLAGS=-mod=mod -buildvcs=false"
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		flags += " -race"
	}
	f := folder{dir: t.TempDir(), env: []string{flags}}
	f.write(t, "go.mod", strings.Replace(read("../go.mod"), keelson, "example.com/notes", 1)+
		fmt.Sprintf("\nrequire %s v0.0.0\nreplace %[1]s => %q\n", keelson, checkout()))
	f.write(t, "go.sum", read("../go.sum")+read("testdata/driver.sum"))
	return f
}

func TestEveryGoBlockCompiles(t *testing.T) {
	t.Parallel()
	f, count := newModule(t), 0
	for _, p := range manual(t) {
		for _, b := range p.blocks {
			// The blocks of these pages are the files of one package, and have tests of their own.
			if b.language == "go" && !slices.Contains([]string{"tutorial.md", "modules.md"}, filepath.Base(p.path)) {
				count++
				f.writeBlock(t, fmt.Sprintf("block%d/block.go", count), p, b)
			}
		}
	}
	// Listing export data compiles each package, and links none.
	if got := strings.Fields(f.run(t, "go", "list", "-export", "./...")); count == 0 || len(got) != count {
		t.Errorf("compiled %d of %d blocks", len(got), count)
	}
}

var (
	fileLead = regexp.MustCompile("`(\\w+\\.go)`:$")
	driver   = regexp.MustCompile(`go get (modernc\.org/sqlite@\S+)`)
)

// newModuleFrom returns a module whose files are the Go blocks of a page.
func newModuleFrom(t *testing.T, path string) folder {
	f, p := newModule(t), readPage(path)
	for _, b := range p.blocks {
		if b.language != "go" {
			continue
		}
		name := fileLead.FindStringSubmatch(b.lead)
		if name == nil {
			t.Fatalf("%s:%d: the line before a Go block must end with the name of its file", path, b.line)
		}
		f.writeBlock(t, name[1], p, b)
	}
	return f
}

func TestTheTutorialsProgram(t *testing.T) {
	t.Parallel()
	f := newModuleFrom(t, "tutorial.md")
	f.run(t, "go", "mod", "edit", "-require", driver.FindStringSubmatch(read("tutorial.md"))[1])

	t.Run("passes its tests", func(t *testing.T) {
		out := f.run(t, "go", "test", "-vet=off", "-v", "-ldflags=-s -w")
		if want := strings.Count(read("tutorial.md"), "\nfunc Test"); want == 0 || strings.Count(out, "--- PASS") != want {
			t.Errorf("want %d passes:\n%s", want, out)
		}
	})
	f.run(t, "go", "build", "-ldflags=-s -w")
	t.Run("fits the Dockerfile", func(t *testing.T) { checkDockerfile(t, f) })
	t.Run("fits the Kubernetes manifest", func(t *testing.T) { checkManifest(t, f) })
	t.Run("fits the systemd unit", func(t *testing.T) { checkUnit(t, f) })
}
