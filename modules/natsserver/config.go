package natsserver

import (
	"errors"
	"fmt"
	"net"
	"strconv"
	"time"

	"github.com/keelson/keelson/kernel/config"
)

// Config is the server's part of the section "nats". The zero value is a server with
// no port and no JetStream.
type Config struct {
	Listen         string        `help:"host:port or systemd:NAME at which the embedded server takes other clients; empty opens no port"`
	ListenUser     string        `help:"user that those clients must give, with nats.listen-password"`
	ListenPassword config.Secret `help:"password of nats.listen-user"`
	ListenToken    config.Secret `help:"token that those clients must give"`
	AllowAnonymous bool          `help:"let the embedded server listen beyond loopback without credentials"`

	StoreDir     string        `help:"directory for the embedded server's JetStream data; empty turns JetStream off"`
	SyncInterval time.Duration `help:"sync the store only this often, so that a power cut can lose acknowledged messages; 0 syncs before each acknowledgement"`
	AcceptLoss   []string      `help:"losses of stored data to accept, by the ids that the check natsserver/data gives"`

	ServerName   string `help:"the embedded server's name, which a cluster needs"`
	ServerConfig string `help:"NATS configuration file for the rest: accounts, TLS, limits, cluster, leaf nodes"`
}

// Validate reports a setting that cannot work, here or in the configuration file.
func (c Config) Validate() error {
	switch {
	case (c.ListenUser == "") != (c.ListenPassword == ""):
		return errors.New("nats.listen-user and nats.listen-password need each other")
	case c.ListenUser != "" && c.ListenToken != "":
		return errors.New("set only one of nats.listen-user and nats.listen-token")
	case c.SyncInterval < 0:
		return fmt.Errorf("nats.sync-interval must not be negative, and is %v", c.SyncInterval)
	}
	o, err := c.options()
	if err == nil && o.AccountResolver != nil {
		o.AccountResolver.Close() // reading the file has started it
	}
	return err
}

// address splits Listen, if it is set.
func (c Config) address() (host string, port int, err error) {
	if c.Listen == "" {
		return "", 0, nil
	}
	host, text, err := net.SplitHostPort(c.Listen)
	number, notNumber := strconv.ParseUint(text, 10, 16)
	if err != nil || notNumber != nil {
		return "", 0, fmt.Errorf("nats.listen must be a host and a port, such as 127.0.0.1:4222, or systemd:NAME, and is %q", c.Listen)
	}
	return host, int(number), nil
}
