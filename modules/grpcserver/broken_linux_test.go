package grpcserver_test

import (
	"context"
	"net"
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/internal/echotest"
	"github.com/keelson/keelson/probes"
)

// breakListener makes Accept fail on the server's socket, which is this process's own.
func breakListener(t *testing.T, a app) {
	t.Helper()
	open, _ := os.ReadDir("/dev/fd")
	for _, entry := range open {
		fd, _ := strconv.Atoi(entry.Name())
		name, _ := syscall.Getsockname(fd)
		listens, _ := syscall.GetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_ACCEPTCONN)
		if at, is := name.(*syscall.SockaddrInet4); is && listens == 1 && at.Port == a.server.Addr().(*net.TCPAddr).Port {
			if err := syscall.Shutdown(fd, syscall.SHUT_RDWR); err != nil {
				t.Fatal(err)
			}
			return
		}
	}
	t.Fatal("the socket was not found")
}

func awaitReadiness(t *testing.T, a app, want bool) {
	t.Helper()
	registry, giveUp := a.Controller.Probes(), time.After(echotest.Patience/6)
	for changed := registry.Changed(); registry.Report(probes.Readiness).Passes() != want; changed = registry.Changed() {
		select {
		case <-changed:
		case <-giveUp:
			t.Fatalf("readiness never became %v", want)
		}
	}
}

func TestABrokenListenerIsUnreadyAtOnceFinishesItsCallsAndIsBoundAgain(t *testing.T) {
	began, finish := make(chan struct{}, 2), make(chan struct{})
	a := start(t, &echotest.Echo{OnSay: func(ctx context.Context, m *message) (*message, error) {
		began <- struct{}{}
		select {
		case <-finish:
		case <-ctx.Done():
		}
		return m, ctx.Err()
	}}, kernel.Set("grpc.restart-drain", "1h"))
	address, inFlight := a.Address("grpc"), say(t, a.Dial("grpc"))
	echotest.Await(t, began)
	awaitReadiness(t, a, true)

	breakListener(t, a)
	awaitReadiness(t, a, false)
	close(finish)
	if err := echotest.Await(t, inFlight); err != nil {
		t.Errorf("the call in flight: %v", err)
	}
	awaitReadiness(t, a, true)
	if err := echotest.Await(t, say(t, a.Dial("grpc"))); err != nil || a.Address(string(grpcserver.Default)) != address {
		t.Errorf("at %s, which was %s: %v", a.Address("grpc"), address, err)
	}
}
