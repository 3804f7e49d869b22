package overload_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/ops"
)

const (
	descriptors = 256
	patience    = time.Minute
)

func TestMain(m *testing.M) {
	if os.Getenv("RUN_AS_SERVER") == "" {
		os.Exit(m.Run())
	}
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: descriptors, Max: descriptors}); err != nil {
		panic(err)
	}
	var running atomic.Int64
	var leaked []*os.File
	slots := make(chan struct{}, 1)
	kernel.Main("server", ops.Module, httpserver.Module,
		httpserver.Route("GET /work", func(http.ResponseWriter, *http.Request) {
			running.Add(1)
			defer running.Add(-1)
			slots <- struct{}{}
			time.Sleep(20 * time.Millisecond)
			<-slots
		}),
		httpserver.Route("GET /open", func(w http.ResponseWriter, _ *http.Request) {
			file, err := os.Open(os.DevNull)
			if err != nil {
				http.Error(w, err.Error(), http.StatusInternalServerError)
			}
			file.Close()
		}),
		httpserver.Route("GET /leak", func(http.ResponseWriter, *http.Request) {
			for file, err := os.Open(os.DevNull); err == nil; file, err = os.Open(os.DevNull) {
				leaked = append(leaked, file)
			}
		}),
		kernel.Service("store", lifecycle.Hooks(nil, func(context.Context) error {
			fmt.Println("the store stops with", running.Load(), "handlers running")
			return nil
		})),
		fx.Invoke(func(c *lifecycle.Controller) { go announce(c) }))
}

// announce prints the addresses of the HTTP and ops servers, once both have one.
func announce(c *lifecycle.Controller) {
	addresses := map[string]string{}
	for addresses["http"] == "" || addresses["ops"] == "" {
		time.Sleep(10 * time.Millisecond)
		for _, service := range c.Status().Services {
			addresses[service.Name] = service.Address
		}
	}
	fmt.Println(addresses["http"], addresses["ops"])
}

type server struct {
	*exec.Cmd
	http, ops string
	stdout    *bufio.Reader
	stderr    strings.Builder
	client    *http.Client
}

func startServer(t *testing.T) *server {
	ctx, cancel := context.WithTimeout(t.Context(), 3*patience)
	s := &server{client: &http.Client{Timeout: patience, Transport: &http.Transport{MaxIdleConnsPerHost: descriptors}}}
	s.Cmd = exec.CommandContext(ctx, os.Args[0], "--http.listen=127.0.0.1:0", "--ops.listen=127.0.0.1:0", "--stop.drain-delay=0s")
	s.Env, s.Stderr = append(os.Environ(), "RUN_AS_SERVER=1", "GORACE=atexit_sleep_ms=0"), &s.stderr
	stdout, err := s.StdoutPipe()
	if err == nil {
		err = s.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		cancel()
		_ = s.Wait() // a test that cares has waited already
		s.client.CloseIdleConnections()
	})
	s.stdout = bufio.NewReader(stdout)
	if _, err := fmt.Fscanln(s.stdout, &s.http, &s.ops); err != nil {
		t.Fatal(err)
	}
	eventually(t, "it is ready", func() bool { return s.get(s.ops+"/ready") == http.StatusOK })
	return s
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// get returns the status, or zero if there was no reply.
func (s *server) get(url string) int {
	reply, err := s.client.Get("http://" + url)
	if err != nil {
		return 0
	}
	defer reply.Body.Close()
	_, _ = io.Copy(io.Discard, reply.Body) // so that the connection is kept
	return reply.StatusCode
}

func (s *server) want(t *testing.T, urls ...string) {
	t.Helper()
	for _, url := range urls {
		if status := s.get(url); status != http.StatusOK {
			t.Errorf("%s: %d", url, status)
		}
	}
}

func openIdle(t *testing.T, address string, n int) {
	for range n {
		conn, err := net.DialTimeout("tcp", address, patience)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { conn.Close() })
	}
}

// wantOrderlyStop relies on the exit code for the time, since a stop that passes its limit fails.
func (s *server) wantOrderlyStop(t *testing.T) {
	t.Helper()
	if err := s.Process.Signal(syscall.SIGTERM); err != nil {
		t.Fatal(err)
	}
	said, _ := io.ReadAll(s.stdout)
	err := s.Wait()
	if err != nil || string(said) != "the store stops with 0 handlers running\n" || strings.Contains(s.stderr.String(), "ran out of time") {
		t.Errorf("%v, after %q and the log %s", err, said, &s.stderr)
	}
}

func TestSIGTERMAtThePeakOfOverloadStopsInOrderAndOnTime(t *testing.T) {
	s := startServer(t)
	var refused atomic.Int64
	var callers sync.WaitGroup
	defer callers.Wait()
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	defer cancel()
	for range 150 { // which is three seconds of work
		callers.Go(func() {
			for ctx.Err() == nil {
				if s.get(s.http+"/work") == http.StatusServiceUnavailable {
					refused.Add(1)
				}
				time.Sleep(200 * time.Millisecond)
			}
		})
	}
	eventually(t, "it sheds", func() bool { return refused.Load() > 100 })
	s.want(t, s.ops+"/ready", s.ops+"/health", s.ops+"/metrics")
	s.wantOrderlyStop(t)
	if lines := strings.Count(s.stderr.String(), "is refusing calls"); lines < 1 || lines > 3 {
		t.Errorf("%d refusals made this log: %s", refused.Load(), &s.stderr)
	}
}

func TestIdleConnectionsLeaveDescriptorsForCallsOpsAndFiles(t *testing.T) {
	s := startServer(t)
	openIdle(t, s.http, 2*descriptors)
	openIdle(t, s.ops, descriptors/4)
	s.client.CloseIdleConnections()
	began := time.Now()
	s.want(t, s.http+"/open", s.ops+"/health")
	if took := time.Since(began); took > 9*time.Second {
		t.Errorf("it took %v, as if they had to time out", took)
	}
	s.wantOrderlyStop(t)
}

func TestSIGTERMWithNoDescriptorLeftStopsInOrderAndOnTime(t *testing.T) {
	s := startServer(t)
	openIdle(t, s.http, 50)
	s.want(t, s.http+"/leak")
	s.client = &http.Client{Timeout: patience, Transport: &http.Transport{}}
	s.want(t, s.ops+"/health") // an idle connection gives way to it
	openIdle(t, s.http, 100)
	s.wantOrderlyStop(t)
}
