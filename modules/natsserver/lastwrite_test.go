package natsserver_test

import (
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
)

func TestTheLastWriteIsKnownOnlyWhereANameMeansOneStream(t *testing.T) {
	t.Parallel()
	const accountA = "A {jetstream: enabled, users: [{user: a, password: a}]}"
	for config, want := range map[string]bool{
		"": true,
		"no_auth_user: a, accounts {" + accountA + "}":                         true,
		"no_auth_user: a, accounts {" + accountA + ", B {jetstream: enabled}}": false,
		`leafnodes {listen: "127.0.0.1:-1"}`:                                   false,
	} {
		var client *natsclient.Client
		kerneltest.Start(t, natsserver.Module, natsclient.Module, fx.Populate(&client),
			kernel.Set("nats.server-config", file(t, config)), kernel.Set("nats.store-dir", t.TempDir()))
		if _, _, known := client.LastWrite("EVENTS"); known {
			t.Errorf("%q: it is known before the stream exists", config)
		}
		must(t, client.Use(t.Context(), func(c *natsclient.Conn) error {
			_, err := c.JetStream.CreateStream(t.Context(), jetstream.StreamConfig{Name: "EVENTS"})
			must(t, err)
			for range 2 {
				ack, err := c.JetStream.Publish(t.Context(), "EVENTS", nil)
				must(t, err)
				if sequence, at, known := client.LastWrite("EVENTS"); known != want || known && (sequence != ack.Sequence || at.IsZero()) {
					t.Errorf("%q: got %d, %v, %v after write %d", config, sequence, at, known, ack.Sequence)
				}
			}
			return nil
		}))
	}
}
