package gateway_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"go.uber.org/fx"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/gateway"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
	"github.com/keelson/keelson/modules/internal/tlstest"
)

func certificate(section string, pair tlstest.Pair) fx.Option {
	return fx.Options(kernel.Set(section+".tls.cert-file", pair.CertFile), kernel.Set(section+".tls.key-file", pair.KeyFile))
}

func mutual(section string, ca *tlstest.Authority) fx.Option {
	return fx.Options(certificate(section, ca.Issue(section)), kernel.Set(section+".tls.client-ca-file", ca.File))
}

// whoCalls answers with the name in its peer's certificate.
func whoCalls() *echotest.Echo {
	return &echotest.Echo{
		OnSay: func(ctx context.Context, _ *message) (*message, error) {
			return &message{Text: echotest.PeerName(ctx)}, nil
		},
		OnWatch: func(_ *message, stream echopb.Echo_WatchServer) error {
			return stream.Send(&message{Text: echotest.PeerName(stream.Context())})
		},
	}
}

func TestTheStartFailsIfRESTWouldWeakenProtection(t *testing.T) {
	ca := tlstest.New(t)
	back := backOptions(whoCalls(), mutual("grpc", ca))
	for says, opts := range map[string]fx.Option{
		"grpc demands client certificates and http does not": fx.Options(back, certificate("http", ca.Issue("http"))),
		"http.tls.client-ca-file has an authority that":      fx.Options(back, mutual("http", tlstest.New(t))),
		"or gateway.tls.allow-anonymous": fx.Options(certificate("gateway", ca.Issue("gateway")),
			kernel.Set("gateway.remote", echotest.Start(t, back).Address("grpc"))),
		"use grpc.tls instead": backOptions(whoCalls(), grpcserver.RawOption(grpc.Creds(credentials.NewTLS(ca.Client(ca.Issue("raw")))))),
	} {
		if refusal := echotest.New(t, frontOptions(opts)).Refusal(); !strings.Contains(refusal, says) {
			t.Errorf("%q is not in: %s", says, refusal)
		}
	}
}

func TestAHandlerSeesTheRESTClientsCertificate(t *testing.T) {
	ca := tlstest.New(t)
	var gw *gateway.Gateway
	r := local(t, backOptions(whoCalls(), mutual("grpc", ca)), mutual("http", ca), fx.Populate(fx.Annotate(&gw, fx.ParamTags(`name:"gateway"`))))
	transport := &http.Transport{TLSClientConfig: ca.Client(ca.Issue("client")), ForceAttemptHTTP2: true}
	defer transport.CloseIdleConnections()
	r.url, r.client.Transport = "https://"+r.front.Address("http"), transport
	for _, request := range []string{"GET /v1/say/hi", "GET /v1/watch/hi"} {
		if resp := r.open(request, nil).expect(t, 200, `"client"`); resp.ProtoMajor != 2 {
			t.Errorf("spoke %s", resp.Proto)
		}
	}

	elsewhere := httptest.NewRecorder()
	gw.ServeHTTP(elsewhere, httptest.NewRequest(http.MethodGet, "/v1/say/hi", nil))
	if elsewhere.Code != http.StatusForbidden {
		t.Errorf("on a server with no TLS: %d", elsewhere.Code)
	}
}

func TestARemoteServerIsCalledOverMutualTLS(t *testing.T) {
	ca := tlstest.New(t)
	back, own := backOptions(whoCalls(), mutual("grpc", ca)), fx.Options(certificate("gateway", ca.Issue("edge")), kernel.Set("gateway.tls.allow-anonymous", true))
	remote(t, back, own, kernel.Set("gateway.tls.ca-file", ca.File)).open("GET /v1/say/hi", nil).expect(t, 200, `"edge"`)
	remote(t, back, own, kernel.Set("gateway.tls.ca-file", tlstest.New(t).File)).open("GET /v1/say/hi", nil).expect(t, 503, "unavailable")
}
