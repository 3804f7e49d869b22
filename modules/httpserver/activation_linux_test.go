package httpserver_test

import (
	"bufio"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
)

// activate runs a shell script behind a socket named "web", and another that is not used.
func activate(t *testing.T, script string, args ...string) (cmd *exec.Cmd, url string, log *bufio.Reader) {
	if _, err := exec.LookPath("systemd-socket-activate"); err != nil && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	// It cannot choose a port itself, so it is passed the sockets, as systemd would pass them.
	var files []*os.File
	for range 2 {
		l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		check(t, err)
		defer l.Close()
		file, err := l.File()
		check(t, err)
		defer file.Close()
		files, url = append(files, file), "http://"+l.Addr().String()
	}
	cmd = exec.CommandContext(t.Context(), "sh", append([]string{"-c",
		`LISTEN_PID=$$ LISTEN_FDS=2 exec systemd-socket-activate --fdname=spare:web -E RUN_AS_REPLICA=1 -E GORACE=atexit_sleep_ms=0 sh -c "$@"`,
		"sh", script, os.Args[0]}, args...)...)
	cmd.ExtraFiles, cmd.SysProcAttr = files, &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	stderr, err := cmd.StderrPipe()
	check(t, err)
	check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // the end of the test's context kills it
	return cmd, url, bufio.NewReader(stderr)
}

func TestReplacingTheProcessTenTimesBehindAnActivatedSocketFailsNoRequest(t *testing.T) {
	t.Parallel()
	// The shell holds the sockets while no process serves them, as systemd does.
	const restarts = `for i in $(seq 11); do sh -c 'LISTEN_PID=$$ exec "$0" "$@"' "$0" "$@" || exit; done`
	_, url, _ := activate(t, restarts, "--http.listen=systemd:web", "--stop.drain-delay=0s", "--log.level=error")

	var served atomic.Int64
	var done atomic.Bool
	var clients sync.WaitGroup
	defer clients.Wait()
	defer done.Store(true)
	for i := range 4 {
		own := &http.Transport{DisableKeepAlives: i%2 == 0, ResponseHeaderTimeout: patience}
		clients.Go(func() {
			defer own.CloseIdleConnections()
			for !done.Load() && !t.Failed() {
				req, _ := http.NewRequest(http.MethodPost, url, unsized("order")) // which is never sent again
				send(own, req).want(t, http.StatusOK, "order")
				served.Add(1)
			}
		})
	}
	last := ""
	for replaced := 0; !t.Failed(); replaced++ {
		var pid, inherited string
		eventually(t, "another process serves", func() bool {
			req, _ := http.NewRequest(http.MethodGet, url+"/process", nil)
			a := send(&http.Transport{DisableKeepAlives: true, ResponseHeaderTimeout: patience}, req)
			check(t, a.err)
			pid, inherited, _ = strings.Cut(a.body, " ")
			return pid != last
		})
		if inherited != "0 <nil>" {
			t.Errorf("the sockets of a child process: %s", inherited)
		}
		from := served.Load()
		eventually(t, "it has served the clients", func() bool { return served.Load() > from+20 || t.Failed() })
		if replaced == 10 {
			break
		}
		id, err := strconv.Atoi(pid)
		check(t, err)
		check(t, syscall.Kill(id, syscall.SIGTERM))
		last = pid
	}
}

func TestASocketThatSystemdHasNotPassedIsAClearError(t *testing.T) {
	t.Parallel()
	_, url, log := activate(t, `exec "$0" "$@"`, "--http.listen=systemd:wbe")
	conn, err := net.Dial("tcp", strings.TrimPrefix(url, "http://")) // which starts the program
	check(t, err)
	defer conn.Close()
	const want = "listen systemd:wbe: systemd has passed no socket with that FileDescriptorName, only spare, web (set --http.listen)"
	if text, _ := log.ReadString(0); !strings.Contains(text, want) {
		t.Errorf("got %s", text)
	}

	r := newReplica(t, "--http.listen=systemd:web")
	if err := r.Run(); err == nil || !strings.Contains(r.stderr.String(), "not started by a socket unit") {
		t.Errorf("got %v and %s", err, &r.stderr)
	}
}
