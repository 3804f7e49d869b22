//go:build unix

package docs_test

import (
	"bufio"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"testing"
)

// commands returns the shell blocks under a heading.
func (p page) commands(t *testing.T, heading string) (script string) {
	for _, b := range p.blocks {
		if b.language == "sh" && b.heading == heading {
			script += b.text
		}
	}
	if script == "" {
		t.Fatalf("%s has no commands under %q", p.path, heading)
	}
	return script
}

// TestANewModuleRunsHello runs the tutorial's own commands. They fill an empty module
// cache from the real one, which thus gains no version of Keelson, and use no network.
func TestANewModuleRunsHello(t *testing.T) {
	t.Parallel()
	watchSources()
	tutorial, here := readPage("tutorial.md"), folder{dir: checkout()}
	here.run(t, "go", "mod", "graph") // puts each go.mod that a new module reads in the cache
	here.run(t, "go", "list", "-deps", "./examples/hello")
	env := []string{
		"GOMODCACHE=" + t.TempDir(), "GOFLAGS=-modcacherw -trimpath -buildvcs=false", "GOSUMDB=off", "GOTOOLCHAIN=local",
		"GOPROXY=file://" + filepath.Join(here.run(t, "go", "env", "GOMODCACHE"), "cache", "download"),
		"PATH=" + filepath.Join(here.run(t, "go", "env", "GOROOT"), "bin") + ":" + os.Getenv("PATH"),
		"GONOPROXY=", "GIT_CONFIG_GLOBAL=" + os.DevNull, "GIT_CONFIG_NOSYSTEM=1", "GIT_ALLOW_PROTOCOL=file",
	}
	for way, source := range map[string]func(*testing.T, []string) string{
		"Through a replace":       func(*testing.T, []string) string { return checkout() },
		"Through a local git URL": snapshot,
	} {
		t.Run(way, func(t *testing.T) {
			f := folder{dir: t.TempDir(), env: slices.Concat(env, []string{"KEELSON=" + source(t, env)})}
			f.run(t, "sh", "-ec", tutorial.commands(t, way)+tutorial.commands(t, "2. Run hello"))
			if got := askHello(t, f); got != "Hello, world\n" {
				t.Errorf("got %q", got)
			}
		})
	}
}

// snapshot returns a new repository that holds the checkout's files as they are now.
func snapshot(t *testing.T, env []string) string {
	if _, err := exec.LookPath("git"); err != nil && os.Getenv("CI") != "true" {
		t.Skip("git is not installed")
	}
	f := folder{dir: t.TempDir(), env: slices.Concat(env, []string{
		"KEELSON=" + checkout(), "GIT_AUTHOR_DATE=2026-01-01T00:00:00Z", "GIT_COMMITTER_DATE=2026-01-01T00:00:00Z",
	})}
	// Under a git hook, the environment names the checkout's own repository and index.
	f.run(t, "sh", "-ec", `unset GIT_DIR GIT_INDEX_FILE GIT_WORK_TREE
		(cd "$KEELSON" && tar -c go.mod go.sum probes lifecycle kernel modules examples/hello) | tar -x
		git init -q && git add . && git -c user.name=test -c user.email=test@example.com commit -q -m Snapshot`)
	return f.dir
}

var loopback = regexp.MustCompile(`127\.0\.0\.1:[1-9]\d*`)

// askHello runs the folder's program, fetches its page and interrupts it.
func askHello(t *testing.T, f folder) string {
	cmd := f.command(t, filepath.Join(f.dir, "notes"), "--http.listen=127.0.0.1:0")
	log := bufio.NewScanner(must(cmd.StderrPipe()))
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	var address string
	for address == "" && log.Scan() {
		t.Log(log.Text())
		address = loopback.FindString(log.Text())
	}
	if address == "" {
		t.Fatalf("it logged no address: %v", cmd.Wait())
	}
	response, err := http.Get("http://" + address)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body := must(io.ReadAll(response.Body))

	if err := cmd.Process.Signal(os.Interrupt); err != nil {
		t.Fatal(err)
	}
	for log.Scan() {
		t.Log(log.Text())
	}
	if err := cmd.Wait(); err != nil {
		t.Errorf("after an interrupt: %v", err)
	}
	return string(body)
}
