package gateway

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/keelson/keelson/modules/serving"
)

// Config is a gateway's section. Start from [DefaultConfig].
type Config struct {
	// Name is the section's, which errors call the gateway by.
	Name string `koanf:"-"`

	Remote           string        `help:"host:port, unix:PATH or dns:///host:port of a gRPC server to call instead of this program's"`
	TLS              TLS           `koanf:"tls"`
	ForwardHeaders   []string      `help:"request headers to pass on as metadata of the same name, besides Authorization"`
	ReplyHeaders     []string      `help:"reply metadata to send as headers of the same name, besides Location, Set-Cookie and the like"`
	StreamHeaderWait time.Duration `help:"how long a stream's handler may stay silent before the client gets its 200"`
}

// TLS is how a gateway reaches a remote server. Its files are PEM.
type TLS struct {
	Enabled    bool   `help:"call the remote server over TLS; any other key here implies it"`
	CAFile     string `koanf:"ca-file" help:"authorities of the remote server's certificate, instead of the system's"`
	ServerName string `help:"name to expect in that certificate, instead of the host's"`
	CertFile   string `help:"client certificate to present"`
	KeyFile    string `help:"private key of cert-file"`
	// A client certificate lends the gateway's identity to whoever can reach it.
	AllowAnonymous bool `help:"present cert-file even for HTTP clients that have no certificate themselves"`
}

func (t TLS) on() bool { return t != TLS{} }

// DefaultConfig returns the defaults of the gateway "gateway".
func DefaultConfig() Config {
	return Config{Name: string(Default), StreamHeaderWait: 250 * time.Millisecond}
}

// Validate reports all that is wrong.
func (c Config) Validate() error {
	if c.Name == "" {
		return errors.New("gateway: the configuration has no Name: start from DefaultConfig")
	}
	errs := []error{
		serving.ValidateAddress(c.Name+".remote", strings.TrimPrefix(c.Remote, "dns:///")),
		serving.Positive(c.Name+".stream-header-wait", c.StreamHeaderWait),
		serving.TLS{CertFile: c.TLS.CertFile, KeyFile: c.TLS.KeyFile}.ValidateIn(c.Name),
	}
	if network, _ := serving.SplitAddress(c.Remote); network == serving.SystemdNetwork {
		errs = append(errs, fmt.Errorf("%s.remote must be host:port, unix:PATH or dns:///host:port, and is %q", c.Name, c.Remote))
	}
	if c.TLS.on() && c.Remote == "" {
		errs = append(errs, fmt.Errorf("%[1]s.tls is for calls to %[1]s.remote, which is not set", c.Name))
	}
	for _, name := range c.ForwardHeaders {
		if !httpguts.ValidHeaderFieldName(name) {
			errs = append(errs, fmt.Errorf("%s.forward-headers: %q is not the name of a header", c.Name, name))
		}
	}
	for _, name := range c.ReplyHeaders {
		if !httpguts.ValidHeaderFieldName(name) || isFramingHeader(name) {
			errs = append(errs, fmt.Errorf("%s.reply-headers: %q is not the name of a header that a method can set", c.Name, name))
		}
	}
	return errors.Join(errs...)
}
