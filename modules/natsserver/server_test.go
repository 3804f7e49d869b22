package natsserver_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsserver"
	"github.com/keelson/keelson/probes"
)

// running is a server on a controller of its own.
type running struct {
	*natsserver.Server
	*lifecycle.Controller
	logs *observer.ObservedLogs
}

func try(t *testing.T, cfg natsserver.Config) (running, error) {
	t.Helper()
	core, logs := observer.New(zap.DebugLevel)
	s, err := natsserver.New(cfg, zap.New(core))
	if err != nil {
		return running{}, err
	}
	c := lifecycle.NewController(lifecycle.WithLogger(nil))
	must(t, c.Register("natsserver", s))
	t.Cleanup(func() { must(t, c.Stop(context.Background())) })
	return running{s, c, logs}, c.Start(t.Context())
}

func start(t *testing.T, cfg natsserver.Config) running {
	t.Helper()
	r, err := try(t, cfg)
	must(t, err)
	return r
}

func (r running) current(t *testing.T) (ns *server.Server) {
	t.Helper()
	must(t, r.Use(t.Context(), func(s *server.Server) error { ns = s; return nil }))
	return ns
}

func (r running) passes(kind probes.Kind) bool { return r.Probes().Report(kind).Passes() }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got %v, want an error with %q", err, part)
		}
	}
}

func file(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "nats.conf")
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// storeOne leaves one message in the stream S.
func storeOne(t *testing.T, r running) jetstream.JetStream {
	t.Helper()
	_, js := natstest.Connect(t, "", nats.InProcessServer(r.Server))
	_, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "S"})
	must(t, err)
	_, err = js.Publish(t.Context(), "S", []byte("kept"))
	must(t, err)
	return js
}

func TestByDefaultThereIsNoPortAndNoJetStream(t *testing.T) {
	t.Parallel()
	r := start(t, natsserver.Config{})
	if ns := r.current(t); ns.Addr() != nil || r.Addr() != "" || ns.JetStreamEnabled() {
		t.Errorf("address %v, JetStream %v", ns.Addr(), ns.JetStreamEnabled())
	}
	if !r.passes(probes.Readiness) || !r.passes(probes.Liveness) {
		t.Errorf("checks: %v", r.Probes().Results())
	}
	if ready := r.logs.FilterMessage("Server is ready").All(); len(ready) != 1 || ready[0].Level != zap.DebugLevel {
		t.Errorf("the server's notice reached zap as %v", ready)
	}
}

func TestTheStoreSyncsBeforeAcknowledgingUnlessToldOtherwise(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		cfg    natsserver.Config
		always bool
	}{
		"default":             {natsserver.Config{}, true},
		"a silent file":       {natsserver.Config{ServerConfig: file(t, "jetstream {}")}, true},
		"lazy by key":         {natsserver.Config{SyncInterval: 1e9}, false},
		"lazy by file":        {natsserver.Config{ServerConfig: file(t, `jetstream {sync_interval: "1s"}`)}, false},
		"the key over a file": {natsserver.Config{SyncInterval: 1e9, ServerConfig: file(t, "jetstream {sync_interval: always}")}, false},
	} {
		c.cfg.StoreDir = t.TempDir()
		if got := start(t, c.cfg).current(t).JetStreamConfig().SyncAlways; got != c.always {
			t.Errorf("%s: SyncAlways is %v", name, got)
		}
	}
}

func TestARestartKeepsThePortAndTheMessages(t *testing.T) {
	t.Parallel()
	r := start(t, natsserver.Config{Listen: "127.0.0.1:0", StoreDir: t.TempDir()})
	storeOne(t, r)
	addr, old := r.Addr(), r.current(t)
	must(t, r.Restart(t.Context(), "natsserver"))
	if r.current(t) == old || old.Running() || r.Addr() != addr || r.Status().Services[0].Address != addr {
		t.Fatalf("after the restart it is at %s, and was at %s", r.Addr(), addr)
	}
	_, js := natstest.Connect(t, addr)
	stream, err := js.Stream(t.Context(), "S")
	must(t, err)
	if n := stream.CachedInfo().State.Msgs; n != 1 {
		t.Errorf("%d messages", n)
	}
}

func TestAServerThatDiesIsRestarted(t *testing.T) {
	t.Parallel()
	for name, kill := range map[string]func(*server.Server){
		"shut itself down": (*server.Server).Shutdown,
		"disk on fire":     func(ns *server.Server) { ns.Fatalf("disk on fire") },
	} {
		r := start(t, natsserver.Config{StoreDir: t.TempDir()})
		kill(r.current(t))
		natstest.Eventually(t, "it is back", func() bool {
			s := r.Status().Services[0]
			return s.Generation == 2 && s.State == lifecycle.Up
		})
		wantError(t, errors.New(r.Status().Services[0].LastError), name)
	}
}

func TestAStreamTakesMessagesAgainAfterAFailedWrite(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	r := start(t, natsserver.Config{StoreDir: dir})
	_, js := natstest.Connect(t, "", nats.InProcessServer(r.Server))
	_, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "S", MaxBytes: 100000}) // has small files
	must(t, err)
	publish := func() error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := js.Publish(ctx, "S", make([]byte, 20000))
		return err
	}
	obstacle := filepath.Join(dir, "jetstream", "$G", "streams", "S", "msgs", "2.blk")
	must(t, os.Mkdir(obstacle, 0o700))
	natstest.Eventually(t, "the service has failed", func() bool {
		return publish() != nil && r.Status().Services[0].LastError != ""
	})
	must(t, os.RemoveAll(obstacle))
	natstest.Eventually(t, "a message is stored", func() bool { return publish() == nil })
	wantError(t, fmt.Errorf("%v", r.History()), "write error", "2.blk")
}

func TestASecondServerOnOneStoreIsRefused(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	first := start(t, natsserver.Config{StoreDir: dir})
	_, err := try(t, natsserver.Config{StoreDir: dir})
	wantError(t, err, dir, "in use")
	_, err = try(t, natsserver.Config{ServerConfig: file(t, fmt.Sprintf("jetstream {store_dir: %q}", dir))})
	wantError(t, err, dir, "in use")
	must(t, first.Stop(t.Context()))
	start(t, natsserver.Config{StoreDir: dir})
}

func TestAFailedBindFailsTheStartWithItsCause(t *testing.T) {
	t.Parallel()
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer taken.Close()
	addr := taken.Addr().String()
	_, err = try(t, natsserver.Config{Listen: addr})
	wantError(t, err, addr, "--nats.listen")
	if !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("%v does not wrap EADDRINUSE", err)
	}
	for _, listener := range []string{"cluster", "leafnodes"} {
		_, err = try(t, natsserver.Config{Listen: "127.0.0.1:0", ServerConfig: file(t, fmt.Sprintf("%s {listen: %q}", listener, addr))})
		wantError(t, err, "address already in use")
	}
}

func TestABadStoreFailsTheStartWithItsCause(t *testing.T) {
	t.Parallel()
	_, err := try(t, natsserver.Config{StoreDir: file(t, "")})
	wantError(t, err, "not a directory", "--nats.store-dir")

	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "jetstream"), nil, 0o600))
	_, err = try(t, natsserver.Config{StoreDir: dir})
	wantError(t, err, "not a directory")

	dir = t.TempDir()
	r := start(t, natsserver.Config{StoreDir: dir})
	storeOne(t, r)
	must(t, r.Stop(t.Context()))
	stream := filepath.Join(dir, "jetstream", "$G", "streams", "S")
	must(t, os.WriteFile(filepath.Join(stream, "meta.inf"), []byte("damaged"), 0o600))
	_, err = try(t, natsserver.Config{StoreDir: dir})
	wantError(t, err, "could not be recovered", stream)
}

func TestAStreamThatACrashLeftHalfMadeIsNoObstacle(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	must(t, os.MkdirAll(filepath.Join(dir, "jetstream", "$G", "streams", "S", "msgs"), 0o700))
	r := start(t, natsserver.Config{StoreDir: dir})
	if !r.passes(probes.Readiness) {
		t.Errorf("checks: %v", r.Probes().Results())
	}
	storeOne(t, r)
}

func TestSettingsThatCannotWorkOrAreUnsafeAreRefused(t *testing.T) {
	t.Parallel()
	const anyone = "would let in anyone"
	conf := func(text string) natsserver.Config { return natsserver.Config{ServerConfig: file(t, text)} }
	for i, c := range []struct {
		cfg  natsserver.Config
		want string
	}{
		{natsserver.Config{Listen: "4222"}, "nats.listen must be"},
		{natsserver.Config{Listen: "127.0.0.1:70000"}, "nats.listen must be"},
		{natsserver.Config{Listen: "systemd:"}, "FileDescriptorName"},
		{natsserver.Config{Listen: "systemd:nats", ServerConfig: file(t, `authorization {users: [{user: u, password: p, allowed_connection_types: ["IN_PROCESS"]}]}`)}, "needs a host and a port"},
		{natsserver.Config{Listen: ":0"}, anyone},
		{natsserver.Config{Listen: "0.0.0.0:0"}, anyone},
		{natsserver.Config{ListenUser: "u"}, "need each other"},
		{natsserver.Config{ListenUser: "u", ListenPassword: "p", ListenToken: "t"}, "only one"},
		{natsserver.Config{SyncInterval: -1}, "nats.sync-interval"},
		{natsserver.Config{ServerConfig: filepath.Join(t.TempDir(), "absent")}, "nats.server-config"},
		{natsserver.Config{StoreDir: t.TempDir(), ServerConfig: file(t, "jetstream {store_dir: elsewhere}")}, "make them agree"},
		{natsserver.Config{ListenToken: "t", ServerConfig: file(t, "authorization {token: other}")}, "of its own"},
		{conf("no_such_key: 1"), "no_such_key"},
		{conf("jetstream {}"), "--nats.store-dir"},
		{conf(`cluster {listen: "127.0.0.1:-1"}`), "needs a client port"},
		{natsserver.Config{StoreDir: t.TempDir(), ServerConfig: file(t, `listen: "127.0.0.1:-1", cluster {listen: "127.0.0.1:-1"}`)}, "--nats.server-name"},
		{conf(`cluster {routes: ["nats://u:s3cret%zz@host"]}`), `route url ["****@host"]`},
		{conf(`leafnodes {remotes: [{url: "nats://u:s3 cret@host:x"}]}`), `leafnode url ["****@host:x"]`},
		{conf("port: -1"), anyone},
		{conf("port: -1, no_auth_user: u, authorization {users: [{user: u, password: p}]}"), anyone},
		{conf(`listen: "127.0.0.1:-1", cluster {port: -1}`), "the cluster listener"},
		{conf("leafnodes {port: -1}"), "the leaf node listener"},
		{conf("websocket {port: -1, no_tls: true}"), "the WebSocket listener"},
		{conf("http_port: -1"), "the monitoring listener"},
	} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			wantError(t, c.cfg.Validate(), c.want)
		})
	}
	for _, cfg := range []natsserver.Config{{Listen: ":0", AllowAnonymous: true}, {Listen: ":0", ListenToken: "t"}, {Listen: "[::1]:0"}} {
		must(t, cfg.Validate())
	}
}

func TestTheListenerAsksForItsCredentials(t *testing.T) {
	t.Parallel()
	for _, cfg := range []natsserver.Config{{ListenToken: "t0ken"}, {ListenUser: "u", ListenPassword: "p"}} {
		cfg.Listen = "127.0.0.1:0"
		r := start(t, cfg)
		if _, err := nats.Connect(r.Addr()); !errors.Is(err, nats.ErrAuthorization) {
			t.Errorf("without credentials: %v", err)
		}
		natstest.Connect(t, r.Addr(), r.Credentials())
	}
}

func TestWithoutAQuorumAMemberIsLiveAndUnready(t *testing.T) {
	t.Parallel()
	routes := []string{natstest.Address(natstest.Port(t)), natstest.Address(natstest.Port(t))}
	member := func(i int) running {
		return start(t, natsserver.Config{
			Listen: "127.0.0.1:0", StoreDir: t.TempDir(), ServerName: fmt.Sprint("n", i),
			ServerConfig: file(t, fmt.Sprintf(`cluster {name: c, listen: %q, routes: ["nats://%s", "nats://%s"]}`, routes[i], routes[0], routes[1])),
		})
	}
	first := member(0)
	if !first.passes(probes.Liveness) || first.passes(probes.Readiness) {
		t.Fatalf("alone: %v", first.Probes().Results())
	}
	second := member(1)
	natstest.Eventually(t, "both are ready", func() bool { return first.passes(probes.Readiness) && second.passes(probes.Readiness) })
}

func TestAStoreThatIsNearlyFullIsDegradedAndStillReady(t *testing.T) {
	t.Parallel()
	r := start(t, natsserver.Config{StoreDir: t.TempDir(), ServerConfig: file(t, "jetstream {max_file_store: 100000}")})
	js := storeOne(t, r)
	for _, want := range []probes.Status{probes.OK, probes.Degraded} {
		_, err := js.Publish(t.Context(), "S", make([]byte, 46000))
		must(t, err)
		must(t, r.Restart(t.Context(), "natsserver")) // runs the checks at once
		if got := r.Probes().Report(probes.Readiness); got.Status != want {
			t.Fatalf("got %v, want %v", got, want)
		}
	}
	wantError(t, fmt.Errorf("%v", r.Probes().Results()), "natsserver/store", "of its 100000 bytes")
}
