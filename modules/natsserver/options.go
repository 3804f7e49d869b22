package natsserver

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/nats-io/nats-server/v2/server"
)

// urlCredentials finds them in an error of NATS, which quotes a URL that it cannot parse.
var urlCredentials = regexp.MustCompile(`(\["|://).*@`)

// options lays the keys over the configuration file. A server keeps and changes its
// options, so each generation builds its own.
func (c Config) options() (*server.Options, error) {
	o := &server.Options{}
	if c.ServerConfig != "" {
		var err error
		if o, err = server.ProcessConfigFile(c.ServerConfig); err != nil {
			return nil, fmt.Errorf("nats.server-config: %s", urlCredentials.ReplaceAllString(strings.TrimSpace(err.Error()), "$1****@"))
		}
	}
	o.NoSigs, o.NoLog = true, true
	o.ServerName = cmp.Or(c.ServerName, o.ServerName)
	if err := errors.Join(c.setListener(o), c.setStore(o)); err != nil {
		return nil, err
	}
	if c.AllowAnonymous {
		return o, nil
	}
	return o, refuseAnonymous(o)
}

func (c Config) setListener(o *server.Options) error {
	if c.ListenUser != "" || c.ListenToken != "" {
		if namesClients(o) {
			return errors.New("nats.server-config has credentials of its own, so nats.listen-user and nats.listen-token cannot apply")
		}
		o.Username, o.Password, o.Authorization = c.ListenUser, string(c.ListenPassword), string(c.ListenToken)
	}
	host, port, err := c.address()
	if c.Listen != "" {
		o.Host, o.Port = host, cmp.Or(port, server.RANDOM_PORT)
	}
	// Routing would wait for the client listener for ever, and Shutdown for routing.
	if o.DontListen = o.Port == 0; err == nil && o.DontListen && o.Cluster.Port != 0 {
		return errors.New("a server in a cluster needs a client port: set --nats.listen")
	}
	return err
}

func (c Config) setStore(o *server.Options) error {
	if c.StoreDir != "" && o.StoreDir != "" && filepath.Clean(c.StoreDir) != filepath.Clean(o.StoreDir) {
		return fmt.Errorf("nats.store-dir is %s and the store_dir of nats.server-config is %s: set one, or make them agree", c.StoreDir, o.StoreDir)
	}
	if o.JetStream = o.JetStream || c.StoreDir != ""; !o.JetStream {
		return nil
	}
	if o.Cluster.Port != 0 && o.ServerName == "" {
		return errors.New("a server with JetStream in a cluster needs a name of its own: set --nats.server-name")
	}
	// NATS would fall back on one temporary directory that all servers share.
	if o.StoreDir = cmp.Or(c.StoreDir, o.StoreDir); o.StoreDir == "" {
		return errors.New("JetStream needs a directory: set --nats.store-dir")
	}
	if c.SyncInterval > 0 {
		o.SyncInterval, o.SyncAlways = c.SyncInterval, false
	} else if o.SyncInterval == 0 {
		o.SyncAlways = true
	}
	return nil
}

// namesClients reports whether the options hold credentials for clients.
func namesClients(o *server.Options) bool {
	return o.Username != "" || o.Authorization != "" || len(o.Users)+len(o.Nkeys)+len(o.TrustedOperators)+len(o.TrustedKeys) > 0
}

// refuseAnonymous fails if any listener would let in a stranger from another host.
func refuseAnonymous(o *server.Options) error {
	clients := namesClients(o) && o.NoAuthUser == ""
	ws, mqtt, leaf := &o.Websocket, &o.MQTT, &o.LeafNode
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
		{"the leaf node listener", leaf.Host, leaf.Port, clients || leaf.Username != "" || leaf.Nkey != "" || len(leaf.Users) > 0 || verifies(leaf.TLSConfig)},
		{"the WebSocket listener", ws.Host, ws.Port, (clients || ws.Username != "" || ws.Token != "") && ws.NoAuthUser == "" || verifies(ws.TLSConfig)},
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
