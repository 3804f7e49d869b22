package fleet_test

import (
	"testing"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/fleet"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
)

func TestHasOnTheEmbeddedServerCountsEachChangeAndSeldomAsks(t *testing.T) {
	t.Parallel()
	address := natstest.Address(natstest.Port(t))
	var own *fleet.Keys
	var client *natsclient.Client
	kerneltest.Start(t, natsserver.Module, natsclient.Module, fleet.Module, fleet.KeySet("tenants"),
		kernel.Set("fleet.name", "shop"), kernel.Set("fleet.lease", longLease), kernel.Set("nats.listen", address),
		fx.Populate(&client, fx.Annotate(&own, fx.ParamTags(`name:"tenants"`))))
	_, other := startWithKeys(t, "nats://"+address, longLease)
	expect := func(want bool) {
		t.Helper()
		if has, err := own.Has(t.Context(), "a"); has != want || err != nil {
			t.Fatalf("got %v, %v; want %v", has, err, want)
		}
	}
	for range 100 {
		must(t, other.Add(t.Context(), "a"))
		expect(true)
		expect(true)
		must(t, other.Remove(t.Context(), "a"))
		expect(false)
	}

	const calls = 1000
	nc := client.State().Conn.NATS
	before := nc.Stats().OutMsgs
	for range calls {
		expect(false)
	}
	if sent := nc.Stats().OutMsgs - before; sent >= calls {
		t.Errorf("%d calls sent %d messages", calls, sent)
	}
}
