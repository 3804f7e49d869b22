package httpclient

import (
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/internal/outbound"
)

// Config is a client's section. Start from [DefaultConfig].
type Config struct {
	// Name is the section's, which errors and metrics call the client by.
	Name string `koanf:"-"`

	URL     config.URL    `help:"base of the requests whose URL has no host; empty allows only whole URLs"`
	TLS     TLS           `koanf:"tls"`
	Timeout time.Duration `help:"deadline of a request that has none, until its body has been read; 0 is none"`
	Retries int           `help:"most retries of an idempotent request that finds the server unavailable"`
}

// TLS is how a client reaches its servers. Its files are PEM, and may be renewed while it runs.
type TLS = outbound.TLS

// DefaultConfig returns the defaults of the named client.
func DefaultConfig(name string) Config {
	return Config{Name: name, Timeout: 30 * time.Second, Retries: 2}
}

// Validate reports all that is wrong.
func (c Config) Validate() error {
	if c.Name == "" {
		return errors.New("httpclient: the configuration has no Name: start from DefaultConfig")
	}
	_, err := c.base()
	errs := []error{err, c.TLS.ValidateIn(c.Name)}
	if c.Timeout < 0 || c.Retries < 0 {
		errs = append(errs, fmt.Errorf("%[1]s.timeout and %[1]s.retries must not be negative, and are %[2]v and %[3]d", c.Name, c.Timeout, c.Retries))
	}
	return errors.Join(errs...)
}

// base returns nil if there is no URL.
func (c Config) base() (*url.URL, error) {
	if c.URL == "" {
		return nil, nil
	}
	base, err := url.Parse(string(c.URL))
	if err != nil || base.Hostname() == "" || base.Scheme != "http" && base.Scheme != "https" {
		return nil, fmt.Errorf("%s.url must be an http or https URL with a host", c.Name) // the value may hold a password
	}
	return base, nil
}
