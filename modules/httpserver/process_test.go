package httpserver_test

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpserver"
)

func TestMain(m *testing.M) {
	if os.Getenv("RUN_AS_REPLICA") == "" {
		os.Exit(m.Run())
	}
	kernel.Main("replica", httpserver.Module, httpserver.Probes(), kernel.Service("store", func() *store { return &store{} }),
		httpserver.Route("POST /", echo), httpserver.Route("GET /process", describeProcess),
		httpserver.Route("GET /slow", newSlow), kernel.Service("announcer", newAnnouncer, lifecycle.InPhase(lifecycle.Ingress)))
}

// describeProcess answers with the process's id, and the number of sockets that a child of it has.
func describeProcess(w http.ResponseWriter, _ *http.Request) {
	open, err := exec.Command("ls", "-l", "/proc/self/fd/").Output()
	fmt.Fprint(w, os.Getpid(), " ", strings.Count(string(open), "socket:"), " ", err)
}

type store struct{ open lifecycle.Handle[string] }

func (s *store) Run(ctx context.Context, ready func()) error {
	s.open.Publish(ctx, "stored")
	ready()
	<-ctx.Done()
	return s.open.Withdraw(lifecycle.StopContext(ctx))
}

func newSlow(s *store) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		fmt.Println("began")
		<-httpserver.Draining(r.Context())
		time.Sleep(time.Second)
		err := s.open.Use(r.Context(), func(value string) error {
			fmt.Fprint(w, value, " ", r.Context().Err())
			return nil
		})
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	}
}

func newAnnouncer(s *httpserver.Server) lifecycle.Service {
	return lifecycle.Hooks(func(context.Context) error {
		fmt.Println(s.Addr())
		return nil
	}, nil)
}

type replica struct {
	*exec.Cmd
	url    *url.URL
	stdout *bufio.Reader
	stderr strings.Builder
}

func newReplica(t *testing.T, args ...string) *replica {
	r := &replica{Cmd: exec.CommandContext(t.Context(), os.Args[0], append([]string{"--http.listen=127.0.0.1:0"}, args...)...)}
	r.Env, r.Stderr = append(os.Environ(), "RUN_AS_REPLICA=1", "GORACE=atexit_sleep_ms=0"), &r.stderr
	return r
}

func startReplica(t *testing.T, args ...string) *replica {
	r := newReplica(t, args...)
	stdout, err := r.StdoutPipe()
	check(t, err)
	check(t, r.Start())
	t.Cleanup(func() { _ = r.Wait() }) // the end of the test's context kills it
	r.stdout = bufio.NewReader(stdout)
	address, err := r.stdout.ReadString('\n')
	check(t, err)
	r.url = &url.URL{Scheme: "http", Host: strings.TrimSpace(address)}
	eventually(t, "the replica is ready", r.ready)
	return r
}

func (r *replica) ready() bool { return fetch(r.url.String()+"/ready").status == http.StatusOK }

func (r *replica) wantCleanExit(t *testing.T) {
	if err := r.Wait(); err != nil {
		t.Errorf("%v: %s", err, &r.stderr)
	}
}

func TestSIGTERMToOneOfTwoReplicasBehindALateProxyFailsNoRequest(t *testing.T) {
	t.Parallel()
	leaving, staying := startReplica(t, "--stop.drain-delay=3s"), startReplica(t)
	var removed, unready atomic.Bool
	var turn, served, keptAlive, askedToClose atomic.Int64
	backends := &http.Transport{MaxIdleConnsPerHost: 16}
	defer backends.CloseIdleConnections()
	proxy := httptest.NewServer(&httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(staying.url)
			if !removed.Load() && turn.Add(1)%2 == 0 {
				r.SetURL(leaving.url)
			}
		},
		Transport: roundTripper(func(req *http.Request) (*http.Response, error) {
			late := unready.Load()
			reply, err := backends.RoundTrip(req)
			switch {
			case err != nil || req.URL.Host != leaving.url.Host:
			case reply.Close:
				askedToClose.Add(1)
			case late:
				t.Error("a connection was kept alive during the drain delay")
			default:
				keptAlive.Add(1)
			}
			return reply, err
		}),
	})
	defer proxy.Close()

	var done atomic.Bool
	var clients sync.WaitGroup
	defer clients.Wait()
	defer done.Store(true)
	for range 4 {
		clients.Go(func() {
			for pace := time.Tick(5 * time.Millisecond); !done.Load() && !t.Failed(); <-pace {
				req, _ := http.NewRequest(http.MethodPost, proxy.URL, unsized("order"))
				send(proxy.Client().Transport, req).want(t, http.StatusOK, "order")
				served.Add(1)
			}
		})
	}
	eventually(t, "connections are kept alive", func() bool { return keptAlive.Load() > 20 })
	check(t, leaving.Process.Signal(syscall.SIGTERM))
	eventually(t, "the replica is unready", func() bool { return !leaving.ready() })
	unready.Store(true)
	time.AfterFunc(time.Second, func() { removed.Store(true) })
	leaving.wantCleanExit(t)
	from := served.Load()
	eventually(t, "the other replica has carried on", func() bool { return served.Load() > from+20 })
	if askedToClose.Load() == 0 {
		t.Error("no client was asked to close")
	}
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func TestSIGTERMLeavesAHandlerItsContextAndItsStore(t *testing.T) {
	t.Parallel()
	r := startReplica(t, "--stop.drain-delay=0s")
	slow := later(func() answer { return fetch(r.url.String() + "/slow") })
	wantLine(t, r.stdout, "began")
	check(t, r.Process.Signal(syscall.SIGTERM))
	receive(t, slow).want(t, http.StatusOK, "stored <nil>")
	r.wantCleanExit(t)
}

func TestABadAddressExitsAtOnceWithTheKeyToChange(t *testing.T) {
	t.Parallel()
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer taken.Close()
	for listen, want := range map[string]struct {
		code int
		text string
	}{
		taken.Addr().String(): {1, "listen " + taken.Addr().String() + ": address already in use (set --http.listen)"},
		"localhost":           {2, "http.listen must be host:port"},
	} {
		r := newReplica(t, "--http.listen="+listen)
		_ = r.Run()
		if r.ProcessState.ExitCode() != want.code || !strings.Contains(r.stderr.String(), want.text) {
			t.Errorf("got %v and %s; want %v", r.ProcessState, &r.stderr, want)
		}
	}
}
