package grpcserver

import (
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/overload"
	"github.com/keelson/keelson/modules/serving"
)

// TLS names a server's PEM files, which are read again when they are renewed.
type TLS = serving.TLS

// Config is a server's section of the configuration. Start from [DefaultConfig].
type Config struct {
	// Name is the section's, which errors, logs and metrics call the server by.
	Name string `koanf:"-"`

	Listen           string `help:"host:port, unix:PATH or systemd:NAME; empty serves only in process"`
	TLS              TLS
	TrustedProxies   []string      `help:"addresses and networks of the proxies whose forwarding metadata counts; unix for a Unix socket's peers"`
	ProxyProtocol    bool          `help:"read a PROXY protocol header on connections from trusted-proxies"`
	Reflection       bool          `help:"serve reflection, for tools such as grpcurl"`
	AccessLog        bool          `help:"log every call"`
	MaxRequestSize   config.Size   `help:"limit on a message from a client"`
	MaxHeaderSize    config.Size   `help:"limit on a call's metadata"`
	MaxStreams       uint32        `help:"limit on the calls in flight on one connection; more wait"`
	HandshakeTimeout time.Duration `help:"limit on a new connection's TLS and HTTP/2 handshakes"`
	ReadTimeout      time.Duration `help:"limit on the arrival of a request, unless the client streams"`
	WriteTimeout     time.Duration `help:"longest wait for a client to take more of a reply"`
	IdleTimeout      time.Duration `help:"how long a connection with no calls is kept"`
	MaxConnectionAge time.Duration `help:"ask a client to connect again after about this long, so that new replicas get traffic; 0 never does"`
	Keepalive        Keepalive
	RestartDrain     time.Duration `help:"limit on the calls in flight after a restart; 0 is the stop limit"`
	Overload         overload.Config
}

// Keepalive is how the server finds dead peers, and what it lets them do to find it.
type Keepalive struct {
	Interval          time.Duration `help:"ping a client that has been silent for this long"`
	Timeout           time.Duration `help:"close a connection whose ping goes unanswered for this long"`
	MinClientInterval time.Duration `help:"disconnect a client that keeps pinging more often"`
}

// DefaultConfig returns the defaults of the server named "grpc".
func DefaultConfig() Config {
	return Config{
		Name:             string(Default),
		Listen:           "127.0.0.1:50051",
		MaxRequestSize:   4 << 20,
		MaxHeaderSize:    64 << 10,
		MaxStreams:       1000,
		HandshakeTimeout: 10 * time.Second,
		ReadTimeout:      30 * time.Second,
		IdleTimeout:      5 * time.Minute,
		WriteTimeout:     time.Minute,
		Overload:         overload.DefaultConfig(),
		// grpc-go's clients cannot ping more often than every 10 s.
		Keepalive: Keepalive{Interval: time.Minute, Timeout: 20 * time.Second, MinClientInterval: 5 * time.Second},
	}
}

// Validate reports every key whose value cannot work.
func (c Config) Validate() error {
	if c.Name == "" {
		return errors.New("grpcserver: the configuration has no Name: start from DefaultConfig")
	}
	key := func(name string) string { return c.Name + "." + name }
	within := func(name string, n int64) error {
		if n < 1 || n > math.MaxInt32 {
			return fmt.Errorf("%s must be from 1 to %d, and is %d", key(name), math.MaxInt32, n)
		}
		return nil
	}
	return errors.Join(
		c.listener().Validate(),
		within("max-request-size", int64(c.MaxRequestSize)),
		within("max-header-size", int64(c.MaxHeaderSize)),
		within("max-streams", int64(c.MaxStreams)),
		serving.Positive(key("read-timeout"), c.ReadTimeout),
		serving.Positive(key("write-timeout"), c.WriteTimeout),
		c.Overload.ValidateIn(c.Name),
		serving.Positive(key("idle-timeout"), c.IdleTimeout),
		serving.Positive(key("keepalive.interval"), c.Keepalive.Interval),
		serving.Positive(key("keepalive.timeout"), c.Keepalive.Timeout),
		serving.Positive(key("keepalive.min-client-interval"), c.Keepalive.MinClientInterval),
		serving.NotNegative(key("max-connection-age"), c.MaxConnectionAge),
	)
}

func (c Config) listener() serving.Config {
	return serving.Config{
		Name: c.Name, Listen: c.Listen, TLS: c.TLS, TrustedProxies: c.TrustedProxies, ProxyProtocol: c.ProxyProtocol,
		HandshakeTimeout: c.HandshakeTimeout, RestartDrain: c.RestartDrain,
	}
}
