package natsclient_test

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/modules/internal/natstest"
)

const shortPingInterval = 500 * time.Millisecond

func TestALongDrainIsNotTakenForASilentBroker(t *testing.T) {
	t.Parallel()
	cfg := to(natstest.Start(t).URL())
	cfg.PingInterval = shortPingInterval
	f := start(t, cfg)
	nc, answered := f.conn().NATS, make(chan error, 1)
	draining := nc.StatusChanged(nats.DRAINING_SUBS)
	_, err := nc.Subscribe("in", func(*nats.Msg) {
		<-draining
		time.Sleep(12 * shortPingInterval) // beyond the one early ping of the server's own
		answered <- nc.Publish("out", nil)
	})
	must(t, err)
	must(t, nc.Publish("in", nil))
	must(t, nc.Flush())
	must(t, f.Stop(t.Context()))
	must(t, <-answered)
}

func TestASilentConnectionIsReplaced(t *testing.T) {
	t.Parallel()
	link := natstest.NewFilter(t, natstest.Start(t).URL())
	cfg := to(link.URL)
	cfg.PingInterval = shortPingInterval
	f := start(t, cfg)
	nc := f.conn().NATS
	link.Drop(func(natstest.Frame) bool { <-t.Context().Done(); return true }) // nothing behind a message passes
	must(t, nc.Publish("s", nil))
	natstest.Eventually(t, "a reconnection", func() bool { return nc.Stats().Reconnects > 0 })
}
