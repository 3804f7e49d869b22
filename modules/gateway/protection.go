package gateway

import (
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/httpserver"
)

// protection is the part of a server's configuration that decides who may call it. The
// gateway follows only this, so that a change to a server's limits does not restart it.
type protection struct {
	section      string
	clientCAFile string // empty if it demands no client certificate
	unreachable  bool   // it has no address
}

func protectionOfGRPC(c grpcserver.Config) protection {
	return protection{section: c.Name, clientCAFile: c.TLS.ClientCAFile}
}

func protectionOfHTTP(c httpserver.Config) protection {
	return protection{section: c.Name, clientCAFile: c.TLS.ClientCAFile, unreachable: c.Listen == ""}
}

// checkProtection refuses an HTTP server through which the gateway would let in a
// client that the gRPC server itself would turn away. It reports whether the gateway's
// clients need a certificate.
func (g *Gateway) checkProtection(ctx context.Context, cfg Config) (mutual bool, err error) {
	var backend protection
	if cfg.Remote == "" {
		backend = g.backend.Get(ctx)
		mutual = backend.clientCAFile != ""
	} else {
		mutual = cfg.TLS.CertFile != "" && !cfg.TLS.AllowAnonymous
	}
	if !mutual {
		return false, nil
	}
	for _, live := range g.hosts {
		switch host := live.Get(ctx); {
		case host.unreachable:
		case cfg.Remote == "":
			err = errors.Join(err, compareAuthorities(backend, host))
		case host.clientCAFile == "":
			err = errors.Join(err, fmt.Errorf("%[1]s does not demand client certificates, so anyone could call %[2]s with the gateway's: set %[1]s.tls.client-ca-file, or %[3]s.tls.allow-anonymous",
				host.section, cfg.Remote, cfg.Name))
		}
	}
	return true, err
}

func compareAuthorities(server, host protection) error {
	if host.clientCAFile == "" {
		return fmt.Errorf("%[1]s demands client certificates and %[2]s does not, so REST would get round them: set %[2]s.tls.client-ca-file", server.section, host.section)
	}
	trusted, err := server.authorities()
	if err != nil {
		return err
	}
	admitted, err := host.authorities()
	if err == nil && slices.ContainsFunc(admitted, func(ca string) bool { return !slices.Contains(trusted, ca) }) {
		return fmt.Errorf("%s.tls.client-ca-file has an authority that %s.tls.client-ca-file does not, so REST would let in client certificates that gRPC refuses", host.section, server.section)
	}
	return err
}

func (p protection) authorities() (all []string, err error) {
	text, err := os.ReadFile(p.clientCAFile)
	if err != nil {
		return nil, fmt.Errorf("%s.tls.client-ca-file: %w", p.section, err)
	}
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		all = append(all, string(block.Bytes))
	}
	return all, nil
}
