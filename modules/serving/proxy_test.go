package serving_test

import (
	"context"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/pires/go-proxyproto"

	"github.com/keelson/keelson/modules/serving"
)

func TestTheClientIsTheLastHopThatIsNotATrustedProxy(t *testing.T) {
	proxies, err := serving.ParseProxies([]string{"10.0.0.0/8", " 192.0.2.1", "fd00::/8"})
	check(t, err)
	for header, want := range map[string]string{
		"203.0.113.7":                          "203.0.113.7:0",
		"198.51.100.1, 203.0.113.7":            "203.0.113.7:0",
		"198.51.100.1,203.0.113.7 , 10.1.1.1,": "203.0.113.7:0",
		"198.51.100.1\n203.0.113.7\n192.0.2.1": "203.0.113.7:0",
		"nonsense, 203.0.113.7:4711, fd00::1":  "203.0.113.7:4711",
		"[2001:db8::1]:4711, ::ffff:10.0.0.1":  "[2001:db8::1]:4711",
		"[2001:db8::1]":                        "[2001:db8::1]:0",
		"10.0.0.2, 10.0.0.1":                   "10.0.0.2:0",
		"198.51.100.1, unknown, 10.0.0.1":      "10.0.0.1:0",
		"198.51.100.1, unknown":                "",
		"":                                     "",
	} {
		client, found := proxies.Client(strings.Split(header, "\n"))
		if found != (want != "") || found && client.String() != want {
			t.Errorf("%q: got %v, want %q", header, client, want)
		}
	}
}

func TestMistakesInTheProxyKeysAreNamed(t *testing.T) {
	for says, adjust := range map[string]func(*serving.Config){
		`lines.trusted-proxies: "proxy.internal" is not`:   func(c *serving.Config) { c.TrustedProxies = []string{"proxy.internal"} },
		`lines.trusted-proxies: "10.0.0.0/33" is not`:      func(c *serving.Config) { c.TrustedProxies = []string{"10.0.0.0/33"} },
		"lines.proxy-protocol needs lines.trusted-proxies": func(c *serving.Config) { c.ProxyProtocol = true },
	} {
		if err := fixed(adjust).Current().Validate(); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want %s", err, says)
		}
	}
}

func TestOnlyATrustedProxysHeaderNamesTheClient(t *testing.T) {
	remote := func(_ context.Context, conn net.Conn, _ string) string { return conn.RemoteAddr().String() }
	source, destination := &net.TCPAddr{IP: net.IPv4(203, 0, 113, 7), Port: 4711}, &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 80}
	serve := func(listen, trusted string) net.Addr {
		server := newLines(fixed(func(c *serving.Config) { c.Listen, c.ProxyProtocol, c.TrustedProxies = listen, true, []string{trusted} }), remote)
		start(t, server)
		return server.Addr()
	}
	for listen, trusted := range map[string]string{"127.0.0.1:0": "127.0.0.1", "unix:" + socketPath(t): "unix"} {
		addr := serve(listen, trusted)
		connect(t, addr) // a proxy that is slow with its header holds up no other
		for _, version := range []byte{1, 2} {
			proxy := connect(t, addr)
			_, err := proxyproto.HeaderProxyFromAddrs(version, source, destination).WriteTo(proxy)
			check(t, err)
			proxy.want("", source.String())
		}
	}

	healthCheck := connect(t, serve("127.0.0.1:0", "127.0.0.1"))
	healthCheck.want("", healthCheck.LocalAddr().String())

	stranger := connect(t, serve("127.0.0.1:0", "10.0.0.0/8"))
	stranger.want("PROXY TCP4 203.0.113.7 127.0.0.1 4711 80\r", stranger.LocalAddr().String())

	malformed := connect(t, serve("127.0.0.1:0", "127.0.0.1"))
	_, err := io.WriteString(malformed, "PROXY TCP4 nonsense\r\nhello\n")
	check(t, err)
	if got, _ := io.ReadAll(malformed); len(got) > 0 {
		t.Errorf("a malformed header was answered with %q", got)
	}
}
