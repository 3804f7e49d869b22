package natsclient_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/nats-io/nkeys"

	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/probes"
)

func TestANewKeyInTheSameFileIsUsedOnceTheBrokerAcceptsIt(t *testing.T) {
	t.Parallel()
	first, second, unknown := ok(nkeys.CreateUser()), ok(nkeys.CreateUser()), ok(nkeys.CreateUser())
	users := fmt.Sprintf("authorization {users: [{nkey: %s}, {nkey: %s}]}", ok(first.PublicKey()), ok(second.PublicKey()))
	broker := natstest.Start(t, natstest.Config(t, users))
	cfg := to(broker.URL())
	cfg.NkeyFile = file(t, ok(first.Seed()))
	f := start(t, cfg)
	old := f.conn()
	health := func() probes.Report { return f.Probes().Report(probes.Readiness) }

	must(t, os.WriteFile(cfg.NkeyFile, ok(unknown.Seed()), 0o600))
	natstest.Eventually(t, "it is degraded", func() bool { return strings.Contains(fmt.Sprint(health()), "Authorization Violation") })
	if f.conn() != old || !health().Passes() {
		t.Fatalf("the old connection was given up: %v", health())
	}

	must(t, os.WriteFile(cfg.NkeyFile, ok(second.Seed()), 0o600))
	<-old.Done()
	natstest.Eventually(t, "it is well, and the old connection is closed", func() bool { return health().Status == probes.OK && old.NATS.IsClosed() })
	if got := f.conn().NATS.Opts.Nkey; got != ok(second.PublicKey()) || f.Status().Services[0].Generation != 1 {
		t.Errorf("it is %s, and the service is %+v", got, f.Status().Services[0])
	}
}
