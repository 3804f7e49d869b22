package natstest

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
)

// Config gives a server the settings of a NATS configuration file with this text. The
// server keeps its own address and store.
func Config(t testing.TB, text string) Option {
	t.Helper()
	path := filepath.Join(t.TempDir(), "nats.conf")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return func(o *server.Options) {
		store := o.StoreDir
		o.StoreDir = ""
		if err := o.ProcessConfigFile(path); err != nil {
			t.Fatal(err)
		}
		o.StoreDir = store
	}
}

// StartHubAndLeaf returns a server whose JetStream domain is "hub", and a leaf node of it
// that has no JetStream of its own.
func StartHubAndLeaf(t testing.TB) (hub, leaf *Server) {
	t.Helper()
	address := Address(Port(t))
	hub = Start(t, Config(t, fmt.Sprintf("jetstream {domain: hub}, leafnodes {listen: %q}", address)))
	leaf = Start(t, Config(t, fmt.Sprintf(`jetstream: disabled, leafnodes {remotes: [{url: "nats://%s"}]}`, address)))
	Eventually(t, "the leaf node is connected", func() bool { return hub.NATS.NumLeafNodes() == 1 && leaf.NATS.NumLeafNodes() == 1 })
	return hub, leaf
}
