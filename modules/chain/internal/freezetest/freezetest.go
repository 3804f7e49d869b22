// Package freezetest tests a source against a broker that hangs with its connections open.
package freezetest

import (
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/probes"
)

// Proxy stands between a client and its broker.
type Proxy struct {
	URL string

	t      *testing.T
	frozen sync.RWMutex
}

// New forwards to the broker at url until the test ends.
func New(t *testing.T, url string) *Proxy {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	p := &Proxy{URL: "nats://" + listener.Addr().String(), t: t}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			if broker, err := new(net.Dialer).DialContext(t.Context(), "tcp", strings.TrimPrefix(url, "nats://")); err == nil {
				go p.forward(broker, client)
				go p.forward(client, broker)
			}
		}
	}()
	return p
}

func (p *Proxy) forward(to, from net.Conn) {
	defer to.Close()
	buffer := make([]byte, 32<<10)
	for n, err := from.Read(buffer); err == nil; n, err = from.Read(buffer) {
		p.frozen.RLock()
		_, _ = to.Write(buffer[:n]) // the other direction notices a loss
		p.frozen.RUnlock()
	}
}

// CheckLiveness is for a connected chain with a silence limit of a second. It wants that
// to fail while the broker is quiet, and after an event, to pass while the broker hangs.
func (p *Proxy) CheckLiveness(registry *probes.Registry, emitAnEvent func()) {
	p.t.Helper()
	live := func() bool { return registry.Report(probes.Liveness).Passes() }
	natstest.Eventually(p.t, "silence fails liveness", func() bool { return !live() })
	emitAnEvent()
	p.frozen.Lock()
	defer p.frozen.Unlock()
	natstest.Eventually(p.t, "the event restores liveness", live)
	for range 25 {
		time.Sleep(100 * time.Millisecond)
		if !live() {
			p.t.Fatal("a frozen broker failed liveness")
		}
	}
}
