package natsclient

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/lifecycle"
)

// outOfReach tells a broker that is down, starting or full from one that refuses us.
func outOfReach(err error) bool {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Op != "remote error" // a TLS alert
	}
	for _, passing := range []error{nats.ErrNoServers, lifecycle.ErrUnavailable, io.EOF, io.ErrUnexpectedEOF, io.ErrClosedPipe} {
		if errors.Is(err, passing) {
			return true
		}
	}
	// nats.go gives these only as text. The second is any answer but an upgrade, such as
	// the 502 of a proxy whose broker is down.
	return strings.Contains(err.Error(), "connections exceeded") || strings.Contains(err.Error(), "invalid websocket connection")
}

// broker names the other end, without credentials.
func (c Config) broker() string {
	if c.URL == "" {
		return "the embedded server"
	}
	return c.URL.String()
}

// delay is the wait after a round of failed attempts.
func (c *Client) delay(attempt int) time.Duration {
	policy := lifecycle.Policy{Initial: 20 * time.Millisecond, Max: time.Second}
	if c.embedded != nil {
		policy.Max = 50 * time.Millisecond
	}
	return policy.Delay(attempt)
}

func (c *Client) options(ctx context.Context, cfg Config) ([]nats.Option, error) {
	buffer := int(cfg.ReconnectBuffer)
	if buffer == 0 {
		buffer = -1
	}
	options := []nats.Option{
		nats.Name(cfg.Name),
		nats.MaxReconnects(-1),
		nats.CustomReconnectDelay(c.delay),
		nats.ReconnectBufSize(buffer),
		nats.PingInterval(cfg.PingInterval),
		// A write to a broker that has stopped reading holds the connection's lock, and so
		// keeps the pings from noticing.
		nats.FlusherTimeout(2 * cfg.PingInterval),
		nats.ReconnectOnFlusherError(),
		nats.DrainTimeout(24 * time.Hour), // the stop's own deadline applies
	}
	if cfg.InboxPrefix != "" {
		options = append(options, nats.CustomInboxPrefix(cfg.InboxPrefix))
	}
	switch {
	case cfg.User != "":
		options = append(options, nats.UserInfo(cfg.User, string(cfg.Password)))
	case cfg.Token != "":
		options = append(options, nats.Token(string(cfg.Token)))
	case cfg.CredsFile != "":
		options = append(options, nats.UserCredentials(cfg.CredsFile))
	case cfg.NkeyFile != "":
		nkey, err := nats.NkeyOptionFromSeed(cfg.NkeyFile)
		if err != nil {
			return nil, fmt.Errorf("nats.nkey-file: %w", err)
		}
		options = append(options, nkey)
	default:
		if server, ok := c.embedded.(embeddedServer); ok {
			options = append(options, server.Credentials())
		}
	}
	if c.embedded != nil {
		return append(options, nats.InProcessServer(c.embedded), nats.IgnoreDiscoveredServers(), c.embeddedTLS(cfg.TLS)), nil
	}
	if cfg.TLS.CAFile != "" {
		options = append(options, nats.RootCAs(cfg.TLS.CAFile))
	}
	if cfg.TLS.CertFile != "" {
		options = append(options, nats.ClientCert(cfg.TLS.CertFile, cfg.TLS.KeyFile))
	}
	if cfg.TLS.HandshakeFirst {
		options = append(options, nats.TLSHandshakeFirst())
	}
	// Leaving the look-up to the dialer puts it under the dialer's context and timeout.
	return append(options, nats.SkipHostLookup(), nats.MaxPingsOutstanding(maxUnansweredPings),
		nats.SetCustomDialer(dialer{lifecycle.StopContext(ctx), cfg.PingInterval})), nil
}

// embeddedTLS gives the client's certificate to an embedded server that asks for one.
func (c *Client) embeddedTLS(files TLS) nats.Option {
	return func(o *nats.Options) error {
		server, ok := c.embedded.(embeddedServer)
		if !ok || !server.NeedsCertificate() {
			return nil
		}
		if files.CertFile == "" {
			return errors.New("it knows its users by their certificates (set --nats.tls.cert-file and --nats.tls.key-file)")
		}
		// The other end is this process, so there is nobody to verify and no host name to do it by.
		o.TLSConfig = &tls.Config{InsecureSkipVerify: true, MinVersion: tls.VersionTLS12}
		return nats.ClientCert(files.CertFile, files.KeyFile)(o)
	}
}
