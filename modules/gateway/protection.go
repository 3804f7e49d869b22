package gateway

import (
	"encoding/pem"
	"fmt"
	"os"
	"slices"

	"github.com/keelson/keelson/modules/httpserver"
)

// checkProtection refuses an HTTP server through which the gateway would let in a
// client that the gRPC server itself would turn away.
func (g *Gateway) checkProtection(host httpserver.Config) error {
	if !g.mutual || host.Listen == "" {
		return nil
	}
	if g.local == nil {
		if host.TLS.Mutual() {
			return nil
		}
		return fmt.Errorf("%[1]s does not demand client certificates, so anyone could call %[2]s with the gateway's: set %[1]s.tls.client-ca-file, or %[3]s.tls.allow-anonymous",
			host.Name, g.config.Remote, g.config.Name)
	}
	server := g.local.Config()
	if !host.TLS.Mutual() {
		return fmt.Errorf("%[1]s demands client certificates and %[2]s does not, so REST would get round them: set %[2]s.tls.client-ca-file", server.Name, host.Name)
	}
	trusted, err := authorities(server.Name, server.TLS.ClientCAFile)
	if err != nil {
		return err
	}
	admitted, err := authorities(host.Name, host.TLS.ClientCAFile)
	if err == nil && slices.ContainsFunc(admitted, func(ca string) bool { return !slices.Contains(trusted, ca) }) {
		return fmt.Errorf("%s.tls.client-ca-file has an authority that %s.tls.client-ca-file does not, so REST would let in client certificates that gRPC refuses", host.Name, server.Name)
	}
	return err
}

func authorities(section, file string) (all []string, err error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, fmt.Errorf("%s.tls.client-ca-file: %w", section, err)
	}
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		all = append(all, string(block.Bytes))
	}
	return all, nil
}
