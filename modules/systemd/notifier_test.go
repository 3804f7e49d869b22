//go:build unix

package systemd_test

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/systemd"
	"github.com/keelson/keelson/probes"
)

// manager is the other end of the notification socket.
type manager struct {
	t    *testing.T
	path string
	conn net.PacketConn
}

// underManager points the environment at a socket that is not open yet.
func underManager(t *testing.T, watchdog time.Duration) *manager {
	dir, err := os.MkdirTemp("", "sd") // t.TempDir can be too long for a socket's name
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	m := &manager{t: t, path: filepath.Join(dir, "notify")}
	t.Setenv("NOTIFY_SOCKET", m.path)
	t.Setenv("WATCHDOG_PID", strconv.Itoa(os.Getpid()))
	t.Setenv("WATCHDOG_USEC", strings.TrimPrefix(strconv.FormatInt(watchdog.Microseconds(), 10), "0"))
	return m
}

func (m *manager) listen() *manager {
	var err error
	m.conn, err = net.ListenPacket("unixgram", m.path)
	if err != nil {
		m.t.Fatal(err)
	}
	m.t.Cleanup(func() { m.conn.Close() })
	return m
}

// until returns the lines that arrive, to the end of the first message that holds text.
func (m *manager) until(text string) (lines []string) {
	m.t.Helper()
	_ = m.conn.SetReadDeadline(time.Now().Add(30 * time.Second))
	for buffer := make([]byte, 1<<16); ; {
		n, _, err := m.conn.ReadFrom(buffer)
		if err != nil {
			m.t.Fatalf("waiting for %q after %q: %v", text, lines, err)
		}
		message := string(buffer[:n])
		if n > 4096 || !utf8.ValidString(message) {
			m.t.Errorf("systemd would drop this message of %d bytes: %.80q", n, message)
		}
		lines = append(lines, strings.Split(message, "\n")...)
		if strings.Contains(message, text) {
			return lines
		}
	}
}

func gate(g **probes.Gate, name string, kind probes.Kind) fx.Option {
	return fx.Invoke(func(r *probes.Registry) (err error) { *g, err = r.Gate(name, kind); return err })
}

func TestReportsFollowReadiness(t *testing.T) {
	m := underManager(t, 0).listen()
	var cache *probes.Gate
	release := make(chan struct{})
	app := kerneltest.Start(t, systemd.Module, gate(&cache, "cache", probes.Readiness),
		kernel.Service("slow", func() lifecycle.Service {
			return lifecycle.Hooks(nil, func(context.Context) error { <-release; return nil })
		}))

	cache.Close("warming")
	if got := m.until("STATUS=not ready: cache (warming)"); slices.Contains(got, "READY=1") || !strings.Contains(got[0], "starting") {
		t.Errorf("before readiness passed: %q", got)
	}
	cache.Open()
	if got := m.until("READY=1"); !slices.Contains(got, "STATUS=ready") {
		t.Errorf("once ready: %q", got)
	}
	cache.Degrade("stale")
	if got := m.until("STATUS=degraded: cache (stale)"); len(got) != 1 {
		t.Errorf("once degraded: %q", got)
	}
	app.Controller.RequestStop(errors.New("asked"))
	m.until("STOPPING=1") // while a service is still stopping
	close(release)
}

func TestAQuickStopIsStillAnnounced(t *testing.T) {
	m := underManager(t, 0).listen()
	kerneltest.Start(t, systemd.Module).Stop()
	m.until("STOPPING=1")
}

func TestAReasonStaysOneLineOfText(t *testing.T) {
	m := underManager(t, 0).listen()
	var db *probes.Gate
	kerneltest.Start(t, systemd.Module, gate(&db, "db", probes.Readiness))
	db.Close("broken\nREADY=1\n\xff\x00" + strings.Repeat("𝄞", 5000))
	for _, line := range m.until("broken") {
		if !strings.HasPrefix(line, "STATUS=") || strings.Contains(line, "\x00") {
			t.Errorf("got the line %.80q", line)
		}
	}
}

func TestTheWatchdogFollowsLiveness(t *testing.T) {
	m := underManager(t, 20*time.Millisecond).listen()
	var loop, db *probes.Gate
	kerneltest.Start(t, systemd.Module, gate(&loop, "loop", probes.Liveness), gate(&db, "db", probes.Readiness))
	loop.Open()
	db.Close("lost")
	m.until("STATUS=not ready: db (lost)")
	for range 3 {
		m.until("WATCHDOG=1") // a lost dependency is no reason to be killed
	}

	loop.Close("stuck")
	m.until("STATUS=not live: loop (stuck)")
	time.Sleep(100 * time.Millisecond) // twenty ticks that must send nothing
	loop.Close("still stuck")
	if got := m.until("still stuck"); slices.Contains(got, "WATCHDOG=1") {
		t.Errorf("while liveness was down: %q", got)
	}
	loop.Open()
	m.until("WATCHDOG=1")
}

func TestTheWatchdogOfAnotherProcessIsLeftAlone(t *testing.T) {
	underManager(t, time.Second)
	t.Setenv("WATCHDOG_PID", strconv.Itoa(os.Getpid()+1))
	if cfg, err := systemd.ConfigFromEnvironment(); err != nil || cfg.Watchdog != 0 {
		t.Errorf("got %+v, %v", cfg, err)
	}
}

func TestReadyIsSentOnceTheSocketCanBeReached(t *testing.T) {
	m := underManager(t, 0)
	kerneltest.Start(t, systemd.Module)
	m.listen().until("READY=1")
}

func TestAFullSocketHoldsNothingUp(t *testing.T) {
	m := underManager(t, time.Second).listen()
	for full, i := false, 0; !full && i < 100_000; i++ {
		conn, err := net.Dial("unixgram", m.path)
		if err != nil {
			t.Fatal(err)
		}
		_ = conn.SetWriteDeadline(time.Now().Add(100 * time.Millisecond))
		_, err = conn.Write([]byte("X=1"))
		full = err != nil
		conn.Close()
	}
	if err := kerneltest.Start(t, systemd.Module).Stop().Err(); err != nil {
		t.Error(err)
	}
}

func TestOutsideSystemdThereIsNoService(t *testing.T) {
	t.Setenv("NOTIFY_SOCKET", "")
	t.Setenv("WATCHDOG_USEC", "nonsense")
	if got := kerneltest.Start(t, systemd.Module).Controller.Status().Services; len(got) != 0 {
		t.Errorf("got %+v", got)
	}
}

func TestABadVariableIsNamed(t *testing.T) {
	for _, name := range []string{"NOTIFY_SOCKET", "WATCHDOG_USEC"} {
		underManager(t, 0)
		t.Setenv(name, "nonsense")
		if _, err := systemd.ConfigFromEnvironment(); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestNotifierIsRestartable(t *testing.T) {
	m := underManager(t, 0).listen()
	kerneltest.Restartable(t, systemd.New(systemd.Config{Socket: m.path}, probes.NewRegistry(), nil),
		kerneltest.Exercise(func(context.Context) error { m.until("READY=1"); return nil }))
	kerneltest.Restartable(t, systemd.New(systemd.Config{}, probes.NewRegistry(), nil))
}

func TestTheStatusNamesWhatHoldsUpTheStartAndTheStop(t *testing.T) {
	m := underManager(t, 0).listen()
	release := make(chan struct{}, 2)
	held := func(context.Context) error { <-release; return nil }
	opts := []fx.Option{systemd.Module, kernel.Service("warehouse", func() lifecycle.Service { return lifecycle.Hooks(held, held) })}
	for _, name := range []string{"a", "b", "c"} {
		opts = append(opts, kernel.Service(name, func() lifecycle.Service { return lifecycle.Hooks(nil, nil) },
			lifecycle.After("warehouse"), lifecycle.Checks(probes.Check{Run: func(context.Context) error { return nil }})))
	}
	app := kerneltest.New(t, opts...)
	t.Cleanup(func() { close(release) })
	started := lifecycle.Go(app.Start)
	m.until("service:warehouse (starting)")
	release <- struct{}{}
	if err := <-started; err != nil {
		t.Fatal(err)
	}
	app.Controller.RequestStop(errors.New("asked"))
	m.until("service:warehouse (stopping)")
}

func TestAReloadIsAnnouncedAndThenItsEnd(t *testing.T) {
	m := underManager(t, 0).listen()
	var reloader *kernel.Reloader
	kerneltest.Start(t, systemd.Module, fx.Populate(&reloader))
	m.until("READY=1")
	for range 2 {
		reloader.Request()
		if lines := m.until("MONOTONIC_USEC="); !slices.Contains(lines, "RELOADING=1") || slices.Contains(lines, "READY=1") {
			t.Errorf("the reload began with %q", lines)
		}
		m.until("READY=1")
	}
}
