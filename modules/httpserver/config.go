package httpserver

import (
	"errors"
	"time"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/overload"
	"github.com/keelson/keelson/modules/serving"
)

// Config is a server's section. Start from [DefaultConfig].
type Config struct {
	// Name is the section's, which errors, logs and metrics call the server by.
	Name string `koanf:"-"`

	Listen         string        `help:"host:port, unix:PATH or systemd:NAME; empty serves nothing"`
	TLS            TLS           `koanf:"tls"`
	TrustedProxies []string      `help:"addresses and networks of the proxies whose forwarding headers count; unix for a Unix socket's peers"`
	ProxyProtocol  bool          `help:"read a PROXY protocol header on connections from trusted-proxies"`
	H2C            bool          `koanf:"h2c" help:"also accept HTTP/2 without TLS, by prior knowledge"`
	AccessLog      bool          `help:"log a line for each request"`
	MaxRequestSize config.Size   `help:"limit on a request's body"`
	MaxHeaderSize  config.Size   `help:"limit on a request's line and headers"`
	HeaderTimeout  time.Duration `help:"limit on the TLS handshake, and on reading a request's headers"`
	ReadTimeout    time.Duration `help:"longest wait for more of a request's body"`
	WriteTimeout   time.Duration `help:"longest wait for a client to take more of a reply"`
	IdleTimeout    time.Duration `help:"how long a connection is kept between requests"`
	RestartDrain   time.Duration `help:"limit on the requests in flight after a restart; 0 is the stop limit"`
	Overload       overload.Config
}

// TLS names PEM files. CertFile and KeyFile turn TLS on, and ClientCAFile mutual TLS.
// Files that are renewed are picked up without a restart.
type TLS = serving.TLS

// DefaultConfig returns the defaults of the server "http".
func DefaultConfig() Config {
	return Config{
		Name:           string(Default),
		Listen:         "127.0.0.1:8080",
		MaxRequestSize: 4 << 20,
		MaxHeaderSize:  64 << 10,
		HeaderTimeout:  10 * time.Second,
		ReadTimeout:    30 * time.Second,
		WriteTimeout:   time.Minute,
		IdleTimeout:    2 * time.Minute,
		Overload:       overload.DefaultConfig(),
	}
}

// Validate reports all that is wrong.
func (c Config) Validate() error {
	if c.Name == "" {
		return errors.New("httpserver: the configuration has no Name: start from DefaultConfig")
	}
	listener := c.listener()
	listener.HandshakeTimeout = time.Second // its key is header-timeout, which is checked below
	return errors.Join(
		listener.Validate(),
		serving.Positive(c.Name+".max-request-size", c.MaxRequestSize),
		serving.Positive(c.Name+".max-header-size", c.MaxHeaderSize),
		serving.Positive(c.Name+".header-timeout", c.HeaderTimeout),
		serving.Positive(c.Name+".read-timeout", c.ReadTimeout),
		serving.Positive(c.Name+".write-timeout", c.WriteTimeout),
		serving.Positive(c.Name+".idle-timeout", c.IdleTimeout),
		c.Overload.ValidateIn(c.Name),
	)
}

func (c Config) listener() serving.Config {
	return serving.Config{
		Name: c.Name, Listen: c.Listen, TLS: c.TLS, TrustedProxies: c.TrustedProxies, ProxyProtocol: c.ProxyProtocol,
		HandshakeTimeout: c.HeaderTimeout, RestartDrain: c.RestartDrain,
	}
}
