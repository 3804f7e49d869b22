package natsserver

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/keelson/keelson/modules/serving"
)

// urlCredentials finds them in an error of NATS, which quotes a URL that it cannot parse.
var urlCredentials = regexp.MustCompile(`(\["|://).*@`)

// options returns the options of a server that is safe to start. A server keeps and
// changes its options, so each generation builds its own.
func (c Config) options() (*server.Options, error) {
	o, err := c.readOptions()
	if err != nil || c.AllowAnonymous {
		return o, err
	}
	return o, c.refuseAnonymousClients(o)
}

// readOptions lays the keys over the configuration file.
func (c Config) readOptions() (*server.Options, error) {
	o := &server.Options{}
	if c.ServerConfig != "" {
		var err error
		o, err = server.ProcessConfigFile(c.ServerConfig)
		if err != nil {
			return nil, fmt.Errorf("nats.server-config: %s", urlCredentials.ReplaceAllString(strings.TrimSpace(err.Error()), "$1****@"))
		}
	}
	o.NoSigs, o.NoLog = true, true
	o.ServerName = cmp.Or(c.ServerName, o.ServerName)
	if err := errors.Join(c.setListener(o), c.setStore(o)); err != nil {
		return nil, err
	}
	return o, nil
}

func (c Config) setListener(o *server.Options) error {
	if c.ListenUser != "" || c.ListenToken != "" {
		if namesClients(o) {
			return errors.New("nats.server-config has credentials of its own, so nats.listen-user and nats.listen-token cannot apply")
		}
		o.Username, o.Password, o.Authorization = c.ListenUser, string(c.ListenPassword), string(c.ListenToken)
	}
	if _, fromSystemd := c.socketName(); fromSystemd {
		o.Port, o.DontListen = 0, true
		return cmp.Or(serving.ValidateAddress("nats.listen", c.Listen), checkRelayable(o))
	}
	host, port, err := c.address()
	if c.Listen != "" {
		o.Host, o.Port = host, cmp.Or(port, server.RANDOM_PORT)
	}
	// Routing would wait for the client listener for ever, and Shutdown for routing.
	o.DontListen = o.Port == 0
	if err == nil && o.DontListen && o.Cluster.Port != 0 {
		return errors.New("a server in a cluster needs a client port: set --nats.listen")
	}
	return err
}

func (c Config) setStore(o *server.Options) error {
	if c.StoreDir != "" && o.StoreDir != "" && filepath.Clean(c.StoreDir) != filepath.Clean(o.StoreDir) {
		return fmt.Errorf("nats.store-dir is %s and the store_dir of nats.server-config is %s: set one, or make them agree", c.StoreDir, o.StoreDir)
	}
	o.JetStream = o.JetStream || c.StoreDir != ""
	if !o.JetStream {
		return nil
	}
	if o.Cluster.Port != 0 && o.ServerName == "" {
		return errors.New("a server with JetStream in a cluster needs a name of its own: set --nats.server-name")
	}
	// NATS would fall back on one temporary directory that all servers share.
	o.StoreDir = cmp.Or(c.StoreDir, o.StoreDir)
	if o.StoreDir == "" {
		return errors.New("JetStream needs a directory: set --nats.store-dir")
	}
	if c.SyncInterval > 0 {
		o.SyncInterval, o.SyncAlways = c.SyncInterval, false
	} else if o.SyncInterval == 0 {
		o.SyncAlways = true
	}
	return nil
}

// Forwards reports whether a message may be passed on to a leaf node or to another account,
// where a second stream can take its subject. It is true between generations.
func (s *Server) Forwards() bool {
	g := s.running.Load()
	return g == nil || g.forwards
}

// forwards must be given options that no server has used, since a server adds its own accounts.
func forwards(o *server.Options) bool {
	accounts := 0
	for _, account := range o.Accounts {
		if account.Name != cmp.Or(o.SystemAccount, server.DEFAULT_SYSTEM_ACCOUNT) {
			accounts++
		}
	}
	return accounts > 1 || len(o.TrustedOperators) > 0 || o.LeafNode.Port != 0 || len(o.LeafNode.Remotes) > 0
}
