package natsserver_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
)

// TestMain is also the programs that the tests of signals run.
func TestMain(m *testing.M) {
	if os.Getenv("NATSSERVER_TEST_PROGRAM") != "" {
		kernel.Main("program", natsserver.Module, natsclient.Module, publisher(func(seq uint64) { fmt.Println("stored", seq) }))
	}
	if os.Getenv("NATSSERVER_TEST_CHURN") != "" {
		kernel.Main("churn", natsserver.Module, natsclient.Module, kernel.Service("churn", newChurn))
	}
	os.Exit(m.Run())
}

// publisher is a plain hook that publishes durably as it starts and as it stops.
func publisher(stored func(sequence uint64)) fx.Option {
	return fx.Invoke(func(lc fx.Lifecycle, client *natsclient.Client) {
		publish := func(ctx context.Context) error {
			return client.Use(ctx, func(conn *natsclient.Conn) error {
				if _, err := conn.JetStream.CreateStream(ctx, jetstream.StreamConfig{Name: "S"}); err != nil {
					return err
				}
				ack, err := conn.JetStream.Publish(ctx, "S", nil)
				if err == nil {
					stored(ack.Sequence)
				}
				return err
			})
		}
		lc.Append(fx.Hook{OnStart: publish, OnStop: publish})
	})
}

func newApp(t *testing.T, options ...fx.Option) *fxtest.App {
	return fxtest.New(t, kernel.Module, fx.NopLogger, fx.Supply(zap.NewNop()), fx.Options(options...))
}

func names(c *lifecycle.Controller) (all []string) {
	for _, s := range c.Status().Services {
		all = append(all, s.Name)
	}
	return all
}

func TestAHookPublishesAsItStartsAndStopsWhateverTheOrderOfOptions(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 2))
	for range 10 {
		var stored []uint64
		var c *lifecycle.Controller
		options := []fx.Option{
			natsserver.Module, natsclient.Module, kernel.Set("nats.store-dir", t.TempDir()), fx.Populate(&c),
			kernel.Set("nats.listen-token", "t0ken"),
			fx.Module("user", publisher(func(seq uint64) { stored = append(stored, seq) })),
		}
		random.Shuffle(len(options), func(i, j int) { options[i], options[j] = options[j], options[i] })
		newApp(t, options...).RequireStart().RequireStop()
		if !slices.Equal(stored, []uint64{1, 2}) || !slices.Equal(names(c)[:2], []string{"natsserver", "nats"}) || !slices.Contains(c.Status().Services[1].After, "natsserver") {
			t.Fatalf("stored %v, with the services %v", stored, c.Status().Services)
		}
	}
}

func TestWithAURLNothingIsStartedAndTheStoreIsIgnored(t *testing.T) {
	t.Parallel()
	var c *lifecycle.Controller
	var s *natsserver.Server
	dir := filepath.Join(t.TempDir(), "store")
	defer newApp(t, natsserver.Module, natsclient.Module, fx.Populate(&c, &s),
		kernel.Set("nats.url", natstest.Start(t).URL()), kernel.Set("nats.store-dir", dir)).RequireStart().RequireStop()
	if _, err := os.Stat(dir); err == nil || !slices.Equal(names(c), []string{"nats"}) {
		t.Errorf("the store: %v; services: %v", err, names(c))
	}
	if err := s.Use(t.Context(), func(*server.Server) error { return nil }); !errors.Is(err, lifecycle.ErrStopped) {
		t.Errorf("Use: %v", err)
	}
}

func TestAChangeBetweenTheEmbeddedServerAndAnotherWaitsForARestartAndHoldsUpNoOtherSection(t *testing.T) {
	t.Parallel()
	url := natstest.Start(t).URL()
	for from, to := range map[string]string{"": url, url: ""} {
		var reloader *kernel.Reloader
		app := kerneltest.Start(t, natsserver.Module, natsclient.Module, kernel.Set("nats.url", from), fx.Populate(&reloader))
		app.Set("nats.url", to)
		app.Set("nats.name", "other")
		app.Set("log.level", "error")
		status := reloader.Status()
		if !slices.Equal(status.NeedRestart, []string{"nats.name", "nats.url"}) || len(status.Changes) != 1 || app.Service("nats").Generation != 1 {
			t.Errorf("from %q: %+v", from, status)
		}
	}
}

func TestTheClientRidesOutARestartOfTheServer(t *testing.T) {
	t.Parallel()
	var c *lifecycle.Controller
	var client *natsclient.Client
	defer newApp(t, natsserver.Module, natsclient.Module, fx.Populate(&c, &client)).RequireStart().RequireStop()
	lease, err := client.Acquire(t.Context())
	must(t, err)
	defer lease.Release()
	nc := lease.Value().NATS
	sub, err := nc.SubscribeSync("s")
	must(t, err)
	defer func() { must(t, sub.Unsubscribe()) }()
	for range 3 {
		before := client.State()
		must(t, c.Restart(t.Context(), "natsserver"))
		<-before.Changed()
		must(t, client.WaitConnected(t.Context()))
		must(t, nc.Publish("s", nil))
		_, err = sub.NextMsgWithContext(t.Context())
		must(t, err)
	}
}

func TestItIsRestartable(t *testing.T) {
	t.Parallel()
	var s *natsserver.Server
	app := kerneltest.Start(t, natsserver.Module, kernel.Set("nats.listen", "127.0.0.1:0"), kernel.Set("nats.store-dir", t.TempDir()), fx.Populate(&s))
	app.Restartable("natsserver", kerneltest.Exercise(func(ctx context.Context) error {
		nc, js := natstest.Connect(t, s.Addr())
		defer nc.Close()
		if _, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "S"}); err != nil {
			return err
		}
		_, err := js.Publish(ctx, "S", nil)
		return err
	}))
}

func TestOnASignalAServicePublishesAsItStopsAndASecondProcessIsRefused(t *testing.T) {
	t.Parallel()
	for _, signal := range []os.Signal{syscall.SIGINT, syscall.SIGTERM} {
		dir := t.TempDir()
		program := func() *exec.Cmd {
			cmd := exec.CommandContext(t.Context(), os.Args[0], "--nats.store-dir", dir, "--log.level", "debug")
			cmd.Env = append(os.Environ(), "NATSSERVER_TEST_PROGRAM=1", "GORACE=atexit_sleep_ms=0")
			return cmd
		}
		cmd := program()
		var log strings.Builder
		cmd.Stderr = &log
		stdout, err := cmd.StdoutPipe()
		must(t, err)
		must(t, cmd.Start())
		lines := bufio.NewScanner(stdout)
		lines.Scan()

		second := program()
		if said, _ := second.CombinedOutput(); second.ProcessState.ExitCode() != 1 || !strings.Contains(string(said), dir+" is in use") {
			t.Errorf("the second process: %v\n%s", second.ProcessState, said)
		}

		must(t, cmd.Process.Signal(signal))
		lines.Scan()
		if err := cmd.Wait(); err != nil || lines.Text() != "stored 2" || strings.Count(log.String(), "Server Exiting") != 1 {
			t.Errorf("%v: exit %v, last line %q, log:\n%s", signal, err, lines.Text(), &log)
		}
	}
}

func TestABadConfigurationFileExits2WithOrWithoutCheck(t *testing.T) {
	t.Parallel()
	for _, check := range []string{"--check", "--check=false"} {
		cmd := exec.CommandContext(t.Context(), os.Args[0], check, "--nats.server-config", file(t, "no_such_key: 1"))
		cmd.Env = append(os.Environ(), "NATSSERVER_TEST_PROGRAM=1")
		if said, _ := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != 2 || !strings.Contains(string(said), "no_such_key") {
			t.Errorf("%s: %v\n%s", check, cmd.ProcessState, said)
		}
	}
}
