package grpcclient

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/keelson/keelson/modules/internal/outbound"
)

// Config is a client's section. Start from [DefaultConfig].
type Config struct {
	// Name is the section's, which errors and metrics call the client by.
	Name string `koanf:"-"`

	Address    string        `help:"host:port or unix:PATH of the server; empty calls this program's own"`
	TLS        TLS           `koanf:"tls"`
	Timeout    time.Duration `help:"deadline of a unary call that has none; 0 is none"`
	Retries    int           `help:"most retries of an idempotent call that finds the server unavailable"`
	Idempotent []string      `help:"methods to retry besides those with an idempotency_level, as package.Service/Method or package.Service/*"`
}

// TLS is how a client reaches its server. Its files are PEM, and are read for each connection.
type TLS struct {
	Enabled    bool   `help:"call the server over TLS; any other key here implies it"`
	CAFile     string `koanf:"ca-file" help:"authorities of the server's certificate, instead of the system's"`
	ServerName string `help:"name to expect in that certificate, instead of the host's"`
	CertFile   string `help:"client certificate to present"`
	KeyFile    string `help:"private key of cert-file"`
}

func (t TLS) files() outbound.TLS {
	return outbound.TLS{CAFile: t.CAFile, ServerName: t.ServerName, CertFile: t.CertFile, KeyFile: t.KeyFile}
}

// DefaultConfig returns the defaults of the named client.
func DefaultConfig(name string) Config {
	return Config{Name: name, Timeout: 10 * time.Second, Retries: 2}
}

// Validate reports all that is wrong.
func (c Config) Validate() error {
	if c.Name == "" {
		return errors.New("grpcclient: the configuration has no Name: start from DefaultConfig")
	}
	errs := []error{c.TLS.files().ValidateIn(c.Name)}
	if c.Timeout < 0 || c.Retries < 0 {
		errs = append(errs, fmt.Errorf("%[1]s.timeout and %[1]s.retries must not be negative, and are %[2]v and %[3]d", c.Name, c.Timeout, c.Retries))
	}
	if c.Address != "" && !strings.HasPrefix(c.Address, "unix:") {
		if _, port, err := net.SplitHostPort(c.hostPort()); err != nil || port == "" || strings.Contains(c.hostPort(), "/") {
			errs = append(errs, fmt.Errorf("%s.address must be host:port or unix:PATH, and is %q", c.Name, c.Address))
		}
	}
	if c.Address == "" && c.TLS != (TLS{}) {
		errs = append(errs, fmt.Errorf("%[1]s.tls is for calls to %[1]s.address, which is not set", c.Name))
	}
	for _, method := range c.Idempotent {
		if service, name, _ := strings.Cut(strings.TrimPrefix(method, "/"), "/"); service == "" || name == "" {
			errs = append(errs, fmt.Errorf("%s.idempotent: %q is not package.Service/Method or package.Service/*", c.Name, method))
		}
	}
	return errors.Join(errs...)
}

func (c Config) hostPort() string { return strings.TrimPrefix(c.Address, "dns:///") }
