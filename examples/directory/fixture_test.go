package main

import (
	"archive/zip"
	"bufio"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const patience = time.Minute

// TestMain lets the tests run the program as a process of its own.
func TestMain(m *testing.M) {
	if os.Getenv("RUN_DIRECTORY") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// program is a running directory, which must exit cleanly when the test ends.
type program struct {
	t    *testing.T
	dir  string
	Ops  string `json:"ops"`
	HTTP string `json:"http"`
}

func launch(t *testing.T, args ...string) *program {
	self, err := os.Executable()
	must(t, err)
	p := &program{t: t, dir: t.TempDir()}
	cmd := exec.Command(self, append(args, "--ops.listen=127.0.0.1:0", "--http.listen=127.0.0.1:0", "--stop.drain-delay=0s")...)
	cmd.Dir, cmd.Env = p.dir, append(os.Environ(), "RUN_DIRECTORY=1")
	stderr, err := cmd.StderrPipe()
	must(t, err)
	must(t, cmd.Start())
	started, logged := make(chan string, 1), make(chan struct{})
	go func() {
		defer close(logged)
		defer close(started)
		for lines := bufio.NewScanner(stderr); lines.Scan(); {
			t.Log(lines.Text())
			if strings.Contains(lines.Text(), `"msg":"started"`) {
				started <- lines.Text()
			}
		}
	}()
	t.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM) // Wait tells if it had exited
		<-logged
		must(t, cmd.Wait())
	})
	must(t, json.Unmarshal([]byte(<-started), p))
	return p
}

func (p *program) get(url string) (int, string) {
	p.t.Helper()
	response, err := http.Get("http://" + url)
	must(p.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	must(p.t, err)
	return response.StatusCode, string(body)
}

// expect wants the code, and the text somewhere in the body.
func (p *program) expect(url string, code int, text string) {
	p.t.Helper()
	if got, body := p.get(url); got != code || !strings.Contains(body, text) {
		p.t.Fatalf("%s gave %d %.500s, want %d and %q", url, got, body, code, text)
	}
}

// await is expect with patience. It calls meanwhile before each try.
func (p *program) await(url string, code int, text string, meanwhile ...func()) {
	p.t.Helper()
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		for _, f := range meanwhile {
			f()
		}
		if got, body := p.get(url); got == code && strings.Contains(body, text) {
			return
		}
	}
	p.expect(url, code, text)
}

// broker is a NATS server that stops and starts on one store. The test keeps its port
// and forwards from it, so that no other process can take that during an outage.
type broker struct {
	t     *testing.T
	url   string
	store string

	mu      sync.Mutex // guards exposed
	exposed *server.Server
	running *server.Server
}

func newBroker(t *testing.T) *broker {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	b := &broker{t: t, url: "nats://" + listener.Addr().String(), store: t.TempDir()}
	t.Cleanup(func() {
		listener.Close()
		b.stop()
	})
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go b.forward(client)
		}
	}()
	return b
}

func (b *broker) forward(client net.Conn) {
	defer client.Close()
	b.mu.Lock()
	s := b.exposed
	b.mu.Unlock()
	if s == nil {
		return
	}
	conn, err := s.InProcessConn()
	if err != nil {
		return
	}
	go func() {
		defer conn.Close()
		_, _ = io.Copy(conn, client) // either side may leave
	}()
	_, _ = io.Copy(client, conn)
}

// start runs the server where only the test can reach it, and returns the bucket.
func (b *broker) start() jetstream.KeyValue {
	s, err := server.NewServer(&server.Options{DontListen: true, JetStream: true, StoreDir: b.store, NoSigs: true, NoLog: true})
	must(b.t, err)
	b.running = s
	s.Start()
	if !s.ReadyForConnections(patience) {
		b.t.Fatal("the broker did not start")
	}
	conn, err := nats.Connect("", nats.InProcessServer(s), nats.NoReconnect(), nats.Timeout(patience))
	must(b.t, err)
	b.t.Cleanup(conn.Close)
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(patience))
	must(b.t, err)
	kv, err := js.CreateKeyValue(b.t.Context(), jetstream.KeyValueConfig{Bucket: "directory"})
	must(b.t, err)
	return kv
}

// expose lets the program in.
func (b *broker) expose() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.exposed = b.running
}

func (b *broker) stop() {
	s := b.running
	b.running = nil
	b.expose()
	if s != nil {
		s.Shutdown()
		s.WaitForShutdown()
	}
}

// keptStore unpacks a store that the first release wrote.
func keptStore(t *testing.T) string {
	archive, err := zip.OpenReader("testdata/format-1.zip")
	must(t, err)
	defer archive.Close()
	dir := t.TempDir()
	must(t, os.CopyFS(dir, archive))
	return dir
}

func put(t *testing.T, kv jetstream.KeyValue, key, value string) {
	t.Helper()
	_, err := kv.PutString(t.Context(), key, value)
	must(t, err)
}
