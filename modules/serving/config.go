package serving

import (
	"errors"
	"fmt"
	"time"
)

// Config describes a [Listener]. It can be a server's section of the configuration as
// it is, or be derived from one. Start from [DefaultConfig].
type Config struct {
	// Name is the section's, for the keys that errors name.
	Name string `koanf:"-"`

	Listen           string        `help:"host:port, unix:PATH or systemd:NAME; empty accepts nothing"`
	TLS              TLS           `koanf:"tls"`
	TrustedProxies   []string      `help:"addresses and networks of the proxies that may name the client; unix for a Unix socket's peers"`
	ProxyProtocol    bool          `help:"read a PROXY protocol header on connections from trusted-proxies"`
	HandshakeTimeout time.Duration `help:"limit on the PROXY protocol's header, and on the TLS handshake"`
	RestartDrain     time.Duration `help:"limit on the calls in flight after a restart; 0 is the stop limit"`

	// StopDrain limits the last drain. Zero leaves that to the service's stop deadline.
	StopDrain time.Duration `koanf:"-"`
}

// DefaultConfig returns the defaults of the named section, with a free loopback port.
func DefaultConfig(name string) Config {
	return Config{Name: name, Listen: "127.0.0.1:0", HandshakeTimeout: 10 * time.Second}
}

// Validate reports all that is wrong.
func (c Config) Validate() error {
	if c.Name == "" {
		return errors.New("serving: the configuration has no Name: start from DefaultConfig")
	}
	errs := []error{
		ValidateAddress(c.Name+".listen", c.Listen),
		c.TLS.ValidateIn(c.Name),
		Positive(c.Name+".handshake-timeout", c.HandshakeTimeout),
		NotNegative(c.Name+".restart-drain", c.RestartDrain),
	}
	if _, err := parseProxies(c.TrustedProxies); err != nil {
		errs = append(errs, fmt.Errorf("%s.trusted-proxies: %w", c.Name, err))
	}
	if c.ProxyProtocol && len(c.TrustedProxies) == 0 {
		errs = append(errs, fmt.Errorf("%[1]s.proxy-protocol needs %[1]s.trusted-proxies, or any client could claim any address", c.Name))
	}
	return errors.Join(errs...)
}

// Positive returns an error that names the key, unless its value is above zero.
func Positive[T ~int64](key string, value T) error {
	if value <= 0 {
		return fmt.Errorf("%s must be positive, and is %v", key, value)
	}
	return nil
}

// NotNegative is [Positive] for a key whose zero has a meaning.
func NotNegative[T ~int64](key string, value T) error {
	if value < 0 {
		return fmt.Errorf("%s must not be negative, and is %v", key, value)
	}
	return nil
}
