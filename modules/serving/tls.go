package serving

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

// TLS is the "tls" part of a server's configuration. Its files are PEM.
type TLS struct {
	CertFile     string `help:"certificate chain; with key-file, turns TLS on"`
	KeyFile      string `help:"private key of cert-file"`
	ClientCAFile string `koanf:"client-ca-file" help:"authorities of client certificates; turns mutual TLS on"`
}

// Enabled reports whether the server speaks TLS.
func (t TLS) Enabled() bool { return t.CertFile != "" }

// Mutual reports whether the server demands client certificates.
func (t TLS) Mutual() bool { return t.ClientCAFile != "" }

// ValidateIn reports what is wrong, naming the keys of the given section.
func (t TLS) ValidateIn(section string) error {
	switch {
	case (t.CertFile == "") != (t.KeyFile == ""):
		return fmt.Errorf("%[1]s.tls.cert-file and %[1]s.tls.key-file must be set together", section)
	case t.Mutual() && !t.Enabled():
		return fmt.Errorf("%[1]s.tls.client-ca-file needs %[1]s.tls.cert-file and %[1]s.tls.key-file", section)
	}
	return nil
}

// renewalInterval is the least time between two looks at the files.
const renewalInterval = time.Second

// certificates follows the files of a [TLS] as they are renewed. Handshakes do the
// looking, so an idle server does nothing. Files that cannot be used, as when only one
// of a pair has been replaced, leave the last good ones in force.
type certificates struct {
	files   TLS
	section string
	log     *zap.Logger
	current atomic.Pointer[tls.Config] // nil until the files have been usable

	looking sync.Mutex // held while the files are read; guards the rest
	looked  time.Time
	content [3][]byte
	problem string // the last that was logged
}

// refresh reads the files. It fails only if they have never been usable.
func (c *certificates) refresh() error {
	c.looking.Lock()
	defer c.looking.Unlock()
	return c.renew()
}

// config must follow a refresh that has succeeded.
func (c *certificates) config(protocols []string) *tls.Config {
	forClient := func(*tls.ClientHelloInfo) (*tls.Config, error) {
		if c.looking.TryLock() { // a slow disk holds up only one handshake
			if time.Since(c.looked) >= renewalInterval {
				_ = c.renew() // the last good files stay in force
			}
			c.looking.Unlock()
		}
		inForce := c.current.Load().Clone()
		inForce.NextProtos = protocols
		return inForce, nil
	}
	return &tls.Config{MinVersion: tls.VersionTLS12, NextProtos: slices.Clone(protocols), GetConfigForClient: forClient}
}

func (c *certificates) renew() error {
	c.looked = time.Now()
	err := c.load()
	switch {
	case err == nil:
		c.problem = ""
	case c.current.Load() == nil:
		return err
	case err.Error() != c.problem:
		c.problem = err.Error()
		c.log.Warn("keeping the TLS certificates in use, since the new files are not usable", zap.Error(err))
	}
	return nil
}

func (c *certificates) load() error {
	var content [3][]byte
	for i, file := range []struct{ key, path string }{
		{"cert-file", c.files.CertFile}, {"key-file", c.files.KeyFile}, {"client-ca-file", c.files.ClientCAFile},
	} {
		if file.path == "" {
			continue
		}
		var err error
		content[i], err = os.ReadFile(file.path)
		if err != nil {
			return fmt.Errorf("%s.tls.%s: %w", c.section, file.key, err)
		}
	}
	renewal := c.current.Load() != nil
	if renewal && slices.EqualFunc(content[:], c.content[:], bytes.Equal) {
		return nil
	}
	pair, err := tls.X509KeyPair(content[0], content[1])
	if err != nil {
		return fmt.Errorf("%[1]s.tls.cert-file and %[1]s.tls.key-file: %w", c.section, err)
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, Certificates: []tls.Certificate{pair}}
	if c.files.Mutual() {
		config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, x509.NewCertPool()
		if !config.ClientCAs.AppendCertsFromPEM(content[2]) {
			return fmt.Errorf("%s.tls.client-ca-file: %s holds no PEM certificate", c.section, c.files.ClientCAFile)
		}
	}
	c.current.Store(config)
	c.content = content
	if renewal {
		c.log.Info("renewed the TLS certificates", zap.String("file", c.files.CertFile))
	}
	return nil
}
