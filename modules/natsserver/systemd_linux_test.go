package natsserver_test

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
)

// behindSocket returns a program that is passed a socket named "broker", as systemd passes one.
func behindSocket(t *testing.T, socket *net.TCPListener, args ...string) *exec.Cmd {
	file, err := socket.File()
	must(t, err)
	t.Cleanup(func() { file.Close() })
	shell := []string{"-c", `LISTEN_PID=$$ exec "$0" "$@"`, os.Args[0], "--nats.listen=systemd:broker", "--nats.store-dir", t.TempDir()}
	cmd := exec.CommandContext(t.Context(), "sh", append(shell, args...)...)
	cmd.Env = append(os.Environ(), "NATSSERVER_TEST_PROGRAM=1", "GORACE=atexit_sleep_ms=0", "LISTEN_FDS=1", "LISTEN_FDNAMES=broker")
	cmd.ExtraFiles = []*os.File{file}
	return cmd
}

func TestClientsOfASocketFromSystemdWaitForEachProcessAndNeedTheirCredentials(t *testing.T) {
	t.Parallel()
	socket, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer socket.Close()
	for range 2 {
		cmd := behindSocket(t, socket, "--nats.listen-token=t0ken")
		must(t, cmd.Start())
		client, err := nats.Connect(socket.Addr().String(), nats.Token("t0ken"), nats.Timeout(time.Minute), nats.NoReconnect())
		must(t, err)
		_, err = client.Subscribe("echo", func(m *nats.Msg) { _ = m.Respond(m.Data) })
		must(t, err)
		question := strings.Repeat("x", 200_000)
		answer, err := client.Request("echo", []byte(question), time.Minute)
		must(t, err)
		if string(answer.Data) != question {
			t.Errorf("the answer has %d bytes", len(answer.Data))
		}
		if _, err := nats.Connect(socket.Addr().String(), nats.Timeout(time.Minute)); !errors.Is(err, nats.ErrAuthorization) {
			t.Errorf("without credentials: %v", err)
		}
		must(t, cmd.Process.Signal(syscall.SIGTERM))
		must(t, cmd.Wait())
		client.Close()
	}
}

func TestASocketFromSystemdThatOtherHostsCanReachNeedsCredentials(t *testing.T) {
	t.Parallel()
	socket, err := net.ListenTCP("tcp", nil)
	must(t, err)
	defer socket.Close()
	if said, err := behindSocket(t, socket).CombinedOutput(); err == nil || !strings.Contains(string(said), "would let in anyone") {
		t.Errorf("%v: %s", err, said)
	}
}
