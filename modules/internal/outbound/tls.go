package outbound

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
)

// TLS is the "tls" part of a client's section. Its files are PEM.
type TLS struct {
	CAFile     string `koanf:"ca-file" help:"authorities of the server's certificate, instead of the system's"`
	ServerName string `help:"name to expect in that certificate, instead of the host's"`
	CertFile   string `help:"client certificate to present"`
	KeyFile    string `help:"private key of cert-file"`
}

// ValidateIn reports what is wrong, naming the keys of the given section.
func (t TLS) ValidateIn(section string) error {
	if (t.CertFile == "") != (t.KeyFile == "") {
		return fmt.Errorf("%[1]s.tls.cert-file and %[1]s.tls.key-file must be set together", section)
	}
	return nil
}

// Load reads the files as they are now.
func (t TLS) Load(section string) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: t.ServerName}
	if t.CAFile != "" {
		text, err := os.ReadFile(t.CAFile)
		if err != nil {
			return nil, fmt.Errorf("%s.tls.ca-file: %w", section, err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(text) {
			return nil, fmt.Errorf("%s.tls.ca-file: %s holds no PEM certificate", section, t.CAFile)
		}
	}
	if t.CertFile != "" {
		pair, err := tls.LoadX509KeyPair(t.CertFile, t.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("%[1]s.tls.cert-file and %[1]s.tls.key-file: %w", section, err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}
