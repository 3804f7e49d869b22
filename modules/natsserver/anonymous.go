package natsserver

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"net"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/server"
)

// refuseAnonymousClients fails if any listener would let in a client from another host that
// gives no credentials.
func (c Config) refuseAnonymousClients(o *server.Options) error {
	if err := checkListeners(o, namesClients(o) && o.NoAuthUser == "" && !sentinelAdmits(o)); err != nil {
		return err
	}
	// NATS is asked only when its answer matters, since that takes building a server.
	err := checkListeners(o, false)
	if err == nil || !c.natsAddsAnonymousUser(o) {
		return nil
	}
	return fmt.Errorf("%w (with users only in the system account, NATS admits everyone else)", err)
}

// natsAddsAnonymousUser reports whether NATS would choose a no_auth_user itself. Its rule
// depends on private state of the options, so this builds a server that is never started.
func (c Config) natsAddsAnonymousUser(o *server.Options) bool {
	if len(o.Accounts) == 0 || len(o.TrustedOperators) > 0 {
		return false
	}
	scratch, err := c.readOptions()
	if err != nil {
		return false
	}
	ns, err := server.NewServer(scratch)
	if err != nil {
		return false // the start fails with the same error
	}
	ns.Shutdown()
	return scratch.NoAuthUser != ""
}

// namesClients reports whether the options hold credentials for clients.
func namesClients(o *server.Options) bool {
	return o.Username != "" || o.Authorization != "" || len(o.Users)+len(o.Nkeys)+len(o.TrustedOperators)+len(o.TrustedKeys) > 0
}

// sentinelAdmits reports whether default_sentinel, the user that an operator gives to
// clients with no JWT, may do anything. One that only leads to an auth callout may not.
func sentinelAdmits(o *server.Options) bool {
	user, err := jwt.DecodeUserClaims(o.DefaultSentinel)
	if err != nil {
		return false
	}
	return !user.Pub.Deny.Contains(">") || !user.Sub.Deny.Contains(">")
}

// checkListeners names the first listener that is open to anonymous clients. clients says whether
// the server's own authorization keeps them out.
func checkListeners(o *server.Options, clients bool) error {
	ws, mqtt, leaf := &o.Websocket, &o.MQTT, &o.LeafNode
	leaves := clients || leaf.Username != "" || leaf.Nkey != "" || len(leaf.Users) > 0
	// A leaf node may come in by WebSocket, and is then not asked for that listener's credentials.
	webSockets := (clients || ws.Username != "" || ws.Token != "") && ws.NoAuthUser == "" && (leaf.Port == 0 || leaves)
	for _, l := range []struct {
		name    string
		host    string
		port    int
		guarded bool
	}{
		{"nats.listen", o.Host, o.Port, clients || verifies(o.TLSConfig) && !o.AllowNonTLS},
		// Routes and gateways always ask for a certificate when they have TLS.
		{"the cluster listener", o.Cluster.Host, o.Cluster.Port, o.Cluster.Username != "" || verifies(o.Cluster.TLSConfig)},
		{"the gateway listener", o.Gateway.Host, o.Gateway.Port, o.Gateway.Username != "" || verifies(o.Gateway.TLSConfig)},
		{"the leaf node listener", leaf.Host, leaf.Port, leaves || verifies(leaf.TLSConfig)},
		{"the WebSocket listener", ws.Host, ws.Port, webSockets || verifies(ws.TLSConfig)},
		{"the MQTT listener", mqtt.Host, mqtt.Port, (clients || mqtt.Username != "" || mqtt.Token != "") && mqtt.NoAuthUser == "" || verifies(mqtt.TLSConfig)},
		{"the monitoring listener", cmp.Or(o.HTTPHost, o.Host), cmp.Or(o.HTTPPort, o.HTTPSPort), false},
		{"the profiling listener", o.Host, o.ProfPort, false},
	} {
		if l.port != 0 && !l.guarded && l.host != "localhost" && !net.ParseIP(l.host).IsLoopback() {
			return fmt.Errorf("%s would let in anyone who can reach %s: bind it to loopback, require credentials (--nats.listen-token, or in nats.server-config), or set --nats.allow-anonymous",
				l.name, cmp.Or(l.host, "this host"))
		}
	}
	return nil
}

func verifies(c *tls.Config) bool { return c != nil && c.ClientAuth == tls.RequireAndVerifyClientCert }
