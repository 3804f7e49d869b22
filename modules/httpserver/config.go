package httpserver

import (
	"errors"
	"fmt"
	"time"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/serving"
)

// Config is a server's section. Start from [DefaultConfig].
type Config struct {
	// Name is the section's, which errors, logs and metrics call the server by.
	Name string `koanf:"-"`

	Listen         string        `help:"host:port or unix:PATH; empty serves nothing"`
	TLS            TLS           `koanf:"tls"`
	H2C            bool          `koanf:"h2c" help:"also accept HTTP/2 without TLS, by prior knowledge"`
	AccessLog      bool          `help:"log a line for each request"`
	MaxRequestSize config.Size   `help:"limit on a request's body"`
	MaxHeaderSize  config.Size   `help:"limit on a request's line and headers"`
	HeaderTimeout  time.Duration `help:"limit on the TLS handshake, and on reading a request's headers"`
	ReadTimeout    time.Duration `help:"longest wait for more of a request's body"`
	WriteTimeout   time.Duration `help:"longest wait for a client to take more of a reply"`
	IdleTimeout    time.Duration `help:"how long a connection is kept between requests"`
	RestartDrain   time.Duration `help:"how long requests in flight get in a restart, while new ones wait"`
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
		RestartDrain:   serving.DefaultRestartDrain,
	}
}

// Validate reports all that is wrong.
func (c Config) Validate() error {
	if c.Name == "" {
		return errors.New("httpserver: the configuration has no Name: start from DefaultConfig")
	}
	return errors.Join(
		serving.ValidateAddress(c.Name+".listen", c.Listen),
		c.TLS.ValidateIn(c.Name),
		positiveSize(c.Name+".max-request-size", c.MaxRequestSize),
		positiveSize(c.Name+".max-header-size", c.MaxHeaderSize),
		serving.Positive(c.Name+".header-timeout", c.HeaderTimeout),
		serving.Positive(c.Name+".read-timeout", c.ReadTimeout),
		serving.Positive(c.Name+".write-timeout", c.WriteTimeout),
		serving.Positive(c.Name+".idle-timeout", c.IdleTimeout),
		serving.Positive(c.Name+".restart-drain", c.RestartDrain),
	)
}

func positiveSize(key string, size config.Size) error {
	if size <= 0 {
		return fmt.Errorf("%s must be positive, and is %v", key, size)
	}
	return nil
}
