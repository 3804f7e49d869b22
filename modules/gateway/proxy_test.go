package gateway_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

func reportClient() *echotest.Echo {
	return &echotest.Echo{OnSay: func(ctx context.Context, _ *message) (*message, error) {
		from, _ := peer.FromContext(ctx)
		md, _ := metadata.FromIncomingContext(ctx)
		forged := strings.Contains(fmt.Sprint(md["x-forwarded-host"], md["x-real-ip"], md["true-client-ip"]), "forged")
		return &message{Text: fmt.Sprint(from.Addr.(*net.TCPAddr).IP, md["x-forwarded-for"], forged)}, nil
	}}
}

func TestForwardingHeadersCountOnlyFromATrustedProxy(t *testing.T) {
	own := httpserver.Route("GET /own", func(w http.ResponseWriter, r *http.Request) {
		host, _, _ := net.SplitHostPort(r.RemoteAddr)
		fmt.Fprint(w, host, r.Header["X-Forwarded-For"], r.Header["X-Real-Ip"], r.Header["X-Forwarded-Proto"])
	})
	headers := []string{"X-Forwarded-For", "198.51.100.1, 203.0.113.7", "X-Real-Ip", "forged", "X-Forwarded-Proto", "https"}
	loopback := []string{"127.0.0.0/8"}
	eachWay(t, func(t *testing.T, start starter) {
		back := backOptions(reportClient(), kernel.Set("grpc.trusted-proxies", loopback))

		r := start(t, back, own)
		r.open("GET /own", nil, headers...).expect(t, 200, "127.0.0.1[] [] []")
		r.open("GET /v1/say/hi", nil, append(headers, "X-Forwarded-Host", "forged")...).expect(t, 200, "127.0.0.1 [127.0.0.1] false")

		r = start(t, back, own, kernel.Set("http.trusted-proxies", loopback), kernel.Set("http.access-log", true))
		r.open("GET /own", nil, headers...).expect(t, 200, "203.0.113.7[203.0.113.7] [203.0.113.7] [https]")
		r.open("GET /v1/say/hi", nil, headers...).expect(t, 200, "203.0.113.7 [203.0.113.7] false")
		if err := <-r.front.Stop(); err != nil {
			t.Fatal(err)
		}
		if got := r.front.Logs.FilterMessage("request").All()[0].ContextMap()["remote"]; got != "203.0.113.7:0" {
			t.Errorf("the access log has %v", got)
		}
	})
}

func TestAGRPCClientCannotForgeItsAddress(t *testing.T) {
	ctx := metadata.AppendToOutgoingContext(echotest.Context(t), "x-forwarded-for", "198.51.100.1", "x-real-ip", "forged", "true-client-ip", "forged")
	viaProxy := grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		if err == nil {
			_, err = fmt.Fprint(conn, "PROXY TCP4 203.0.113.7 127.0.0.1 4711 80\r\n")
		}
		return conn, err
	})
	proxied := echotest.Start(t, backOptions(reportClient(), kernel.Set("grpc.trusted-proxies", "127.0.0.1"), kernel.Set("grpc.proxy-protocol", true)))
	for want, conn := range map[string]*grpc.ClientConn{
		"127.0.0.1 [] false":                echotest.Start(t, backOptions(reportClient())).Dial("grpc"),
		"203.0.113.7 [] false":              proxied.Dial("grpc", viaProxy),
		"198.51.100.1 [198.51.100.1] false": proxied.Dial("grpc"),
	} {
		if got, err := echopb.NewEchoClient(conn).Say(ctx, &message{}); got.GetText() != want {
			t.Errorf("got %q, %v; want %q", got.GetText(), err, want)
		}
	}
}
