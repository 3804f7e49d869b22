package serving

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
)

// Proxies is the peers that may say who the client is. The zero value trusts nobody.
type Proxies struct {
	networks []netip.Prefix
	unix     bool // every peer of a Unix socket
}

func parseProxies(entries []string) (Proxies, error) {
	var p Proxies
	for _, entry := range entries {
		entry = strings.TrimSpace(entry)
		if entry == "unix" {
			p.unix = true
			continue
		}
		network, err := netip.ParsePrefix(entry)
		if ip, isIP := parseIP(entry); isIP {
			network, err = ip.Prefix(ip.BitLen())
		}
		if err != nil || network.Addr().Is4In6() {
			return Proxies{}, fmt.Errorf("%q is not an IP address, a network such as 10.0.0.0/8, or the word unix", entry)
		}
		p.networks = append(p.networks, network)
	}
	return p, nil
}

// parseIP returns an address in the one form that networks are matched against.
func parseIP(text string) (ip netip.Addr, valid bool) {
	ip, err := netip.ParseAddr(text)
	return ip.Unmap().WithZone(""), err == nil
}

// Trusts reports whether peer is a trusted proxy.
func (p Proxies) Trusts(peer net.Addr) bool {
	switch addr := peer.(type) {
	case *net.TCPAddr:
		return p.contain(addr.AddrPort().Addr().Unmap().WithZone(""))
	case *net.UnixAddr:
		return p.unix
	}
	return false
}

func (p Proxies) contain(ip netip.Addr) bool {
	return slices.ContainsFunc(p.networks, func(network netip.Prefix) bool { return network.Contains(ip) })
}

// Client finds the client in the values of an X-Forwarded-For header that a trusted proxy
// has sent. Each proxy appends the address of its own peer, so the client is the last
// entry that is not a trusted proxy; those before it are only the client's claims. The
// port is zero unless the proxy has given one.
func (p Proxies) Client(forwardedFor []string) (client netip.AddrPort, found bool) {
	for _, line := range slices.Backward(forwardedFor) {
		for line != "" {
			comma := strings.LastIndexByte(line, ',')
			entry := strings.TrimSpace(line[comma+1:])
			line = line[:max(comma, 0)]
			if entry == "" {
				continue
			}
			hop, valid := parseHop(entry)
			if !valid { // such as "unknown": the proxy that wrote it is the last that is known
				return client, found
			}
			client, found = hop, true
			if !p.contain(hop.Addr()) {
				return client, true
			}
		}
	}
	return client, found
}

func parseHop(entry string) (hop netip.AddrPort, valid bool) {
	if withPort, err := netip.ParseAddrPort(entry); err == nil {
		return netip.AddrPortFrom(withPort.Addr().Unmap().WithZone(""), withPort.Port()), true
	}
	ip, valid := parseIP(strings.Trim(entry, "[]"))
	return netip.AddrPortFrom(ip, 0), valid
}

// resolveClient leaves in r only what the client cannot have forged. It reports whether
// that meant removing the headers of a peer that is not trusted.
func (p Proxies) resolveClient(r *http.Request, peer net.Addr) (removed bool) {
	if !p.Trusts(peer) {
		for name := range r.Header {
			if isForwardingHeader(name) {
				delete(r.Header, name)
				removed = true
			}
		}
		return removed
	}
	client, found := p.Client(r.Header["X-Forwarded-For"])
	if !found {
		delete(r.Header, "X-Forwarded-For")
		return false
	}
	ip := client.Addr().String()
	r.RemoteAddr, r.Header["X-Forwarded-For"] = client.String(), []string{ip}
	// A proxy that does not set these passes on the client's own.
	for _, name := range []string{"X-Real-Ip", "True-Client-Ip"} {
		if r.Header[name] != nil {
			r.Header[name] = []string{ip}
		}
	}
	return false
}

// isForwardingHeader reports whether only a proxy may send a header. Others of the form
// X-Forwarded-*, such as an identity from an authenticating proxy, count too.
func isForwardingHeader(name string) bool {
	return name == "Forwarded" || name == "X-Real-Ip" || name == "True-Client-Ip" || strings.HasPrefix(name, "X-Forwarded-")
}
