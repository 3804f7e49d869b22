package serving_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/serving"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// web is the least that a server on a Listener is. It answers 404.
type web struct{ *serving.Listener }

func webConfig(listen string) *config.Live[serving.Config] {
	return fixed(func(c *serving.Config) { c.Name, c.Listen = "web", listen })
}

func newWeb(listen string) web {
	return web{newListener(webConfig(listen), serving.Options{})}
}

func (w web) Run(ctx context.Context, ready func()) error {
	return w.RunHTTP(ctx, ready, &http.Server{})
}

func (w web) dial() (net.Conn, error) { return net.Dial(w.Addr().Network(), w.Addr().String()) }

func (w web) closed() bool {
	conn, err := w.dial()
	if err == nil {
		conn.Close()
	}
	return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, os.ErrNotExist)
}

// ask sends a request, and returns a function that checks its answer.
func (w web) ask(t *testing.T) func() {
	t.Helper()
	conn, err := w.dial()
	check(t, err)
	_, err = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
	check(t, errors.Join(err, conn.SetDeadline(time.Now().Add(30*time.Second))))
	return func() {
		t.Helper()
		defer conn.Close()
		if got, err := io.ReadAll(conn); err != nil || !strings.HasPrefix(string(got), "HTTP/1.0 404") {
			t.Errorf("got %q, %v", got, err)
		}
	}
}

func register(t *testing.T, svc lifecycle.Service, opts ...lifecycle.Option) *lifecycle.Controller {
	c := lifecycle.NewController(lifecycle.WithLogger(nil), lifecycle.WithStayUp())
	check(t, c.Register("web", svc, opts...))
	t.Cleanup(func() { _ = c.Stop(context.Background()) })
	return c
}

func start(t *testing.T, svc lifecycle.Service, opts ...lifecycle.Option) *lifecycle.Controller {
	c := register(t, svc, opts...)
	check(t, c.Start(t.Context()))
	return c
}

func fail(t *testing.T, c *lifecycle.Controller, until lifecycle.State) {
	check(t, c.Fail("web", errors.New("a drill")))
	eventually(t, "it is "+until.String(), func() bool { return c.Status().Services[0].State == until })
}

// socketPath is shorter than t.TempDir would make it, since the limit is near 100 bytes.
func socketPath(t *testing.T) string {
	dir, err := os.MkdirTemp("", "sock")
	check(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	return filepath.Join(dir, "s")
}

var longBackoff = lifecycle.Restart(lifecycle.Policy{Initial: time.Hour, Max: time.Hour})

func TestTheSocketIsKeptBetweenGenerationsAndClosedAfterTheLast(t *testing.T) {
	for _, listen := range []string{"127.0.0.1:0", "unix:" + socketPath(t)} {
		w := newWeb(listen)
		c := register(t, w, longBackoff)
		for range 2 { // a stopped controller can start again
			check(t, c.Start(t.Context()))
			if got := c.Status().Services[0].Address; strings.TrimPrefix(got, "unix:") != w.Addr().String() {
				t.Errorf("announced %q for %v", got, w.Addr())
			}
			fail(t, c, lifecycle.Waiting)
			answered := w.ask(t)
			check(t, c.Restart(t.Context(), "web"))
			answered()
			check(t, c.Stop(t.Context()))
			if !w.closed() {
				t.Errorf("%v is still open", w.Addr())
			}
		}
	}
}

func TestTheSocketIsClosedWhenNoGenerationCanFollow(t *testing.T) {
	for name, end := range map[string]func(*testing.T, web){
		"a stop between generations": func(t *testing.T, w web) {
			c := start(t, w, longBackoff)
			fail(t, c, lifecycle.Waiting)
			check(t, c.Stop(t.Context()))
		},
		"giving up": func(t *testing.T, w web) { fail(t, start(t, w, lifecycle.NoRestart()), lifecycle.Failed) },
		"a detach, after its supervisor has restarted": func(t *testing.T, w web) {
			s := lifecycle.NewSupervisor()
			check(t, s.Attach("child", w))
			c := start(t, s)
			eventually(t, "it is bound", func() bool { return w.Addr() != nil })
			before := w.Addr().String()
			check(t, c.Restart(t.Context(), "web"))
			w.ask(t)()
			if w.Addr().String() != before {
				t.Errorf("moved from %s to %v", before, w.Addr())
			}
			check(t, s.Detach(t.Context(), "child"))
		},
		"a run outside any controller": func(t *testing.T, w web) {
			ctx, cancel := context.WithCancel(t.Context())
			check(t, w.Run(ctx, cancel))
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWeb("127.0.0.1:0")
			end(t, w)
			eventually(t, "the socket is closed", w.closed)
		})
	}
}

func TestAStaleSocketFileIsReplacedAndNothingElseIs(t *testing.T) {
	stale, live, plain := socketPath(t), socketPath(t), socketPath(t)
	dead, err := net.ListenUnix("unix", &net.UnixAddr{Name: stale})
	check(t, err)
	dead.SetUnlinkOnClose(false)
	dead.Close()
	revived, other := newWeb("unix://"+stale), newWeb("unix:"+live)
	start(t, revived)
	revived.ask(t)()

	start(t, other)
	check(t, os.WriteFile(plain, []byte("precious"), 0o600))
	for _, path := range []string{live, plain} {
		err := register(t, newWeb("unix:"+path)).Start(t.Context())
		if !errors.Is(err, syscall.EADDRINUSE) || !strings.Contains(err.Error(), path+": address already in use (set --web.listen)") {
			t.Errorf("got %v", err)
		}
	}
	other.ask(t)()
	if text, err := os.ReadFile(plain); string(text) != "precious" {
		t.Errorf("the file holds %q, %v", text, err)
	}
}

func TestAnEmptyAddressServesNothingAndStaysUp(t *testing.T) {
	w := newWeb("")
	c := start(t, w)
	check(t, c.Restart(t.Context(), "web"))
	if s := c.Status().Services[0]; w.Addr() != nil || s.State != lifecycle.Up || s.Address != "" {
		t.Errorf("got %v and %+v", w.Addr(), s)
	}
	check(t, c.Stop(t.Context()))
}

func TestAServerCannotRunTwiceAtOnce(t *testing.T) {
	w := newWeb("127.0.0.1:0")
	start(t, w)
	if err := w.Run(t.Context(), func() {}); err == nil {
		t.Error("it ran")
	}
	w.ask(t)()
}

func TestLoopbackIsWarnedOfOnceAndOnlyInsideKubernetes(t *testing.T) {
	for host, want := range map[string]int{"": 0, "set": 1} {
		t.Setenv("KUBERNETES_SERVICE_HOST", host)
		core, logs := observer.New(zap.WarnLevel)
		c := start(t, web{newListener(webConfig("127.0.0.1:0"), serving.Options{Logger: zap.New(core)})})
		check(t, c.Restart(t.Context(), "web"))
		if logs.FilterMessageSnippet("probes").Len() != want {
			t.Errorf("with the variable %q, logged %v", host, logs.All())
		}
	}
}

func TestAddressesAreValidated(t *testing.T) {
	for listen, good := range map[string]bool{
		"": true, ":0": true, "localhost:80": true, "[::1]:65535": true, "unix:a.sock": true, "unix:///run/a.sock": true, "systemd:web": true,
		"80": false, "localhost": false, "localhost:": false, ":65536": false, ":-1": false, ":http": false, "::1:80": false,
		"http://localhost:80": false, "http://localhost": false, "a b:80": false, "unix:": false, "systemd:": false, "unix:" + strings.Repeat("a", 200): false,
	} {
		if err := serving.ValidateAddress("web.listen", listen); good != (err == nil) || !good && !strings.HasPrefix(err.Error(), "web.listen ") {
			t.Errorf("%q: %v", listen, err)
		}
	}
}

func TestABrokenSocketIsBoundAgainOnTheSamePort(t *testing.T) {
	for _, listen := range []string{"127.0.0.1:0", "unix:" + socketPath(t)} {
		w := newWeb(listen)
		c := start(t, w)
		before := w.Addr().String()
		check(t, w.Break())
		var s lifecycle.ServiceStatus
		eventually(t, "it is back", func() bool {
			s = c.Status().Services[0]
			return s.Generation == 2 && s.State == lifecycle.Up
		})
		w.ask(t)()
		if w.Addr().String() != before || !strings.Contains(s.LastError, before) {
			t.Errorf("it was at %s, and is at %v after %q", before, w.Addr(), s.LastError)
		}
	}
}

func newListener(cfg *config.Live[serving.Config], opts serving.Options) *serving.Listener {
	listener, err := serving.NewListener(cfg, opts)
	if err != nil {
		panic(err)
	}
	return listener
}
