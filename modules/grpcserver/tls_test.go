package grpcserver_test

import (
	"context"
	"crypto/tls"
	"errors"
	"os"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
	"github.com/keelson/keelson/modules/internal/tlstest"
)

func secured(config *tls.Config) grpc.DialOption {
	return grpc.WithTransportCredentials(credentials.NewTLS(config))
}

func TestMutualTLSAdmitsOnlyKnownClientsAndFollowsARenewal(t *testing.T) {
	ca := tlstest.New(t)
	own := ca.Issue("first")
	a := start(t, &echotest.Echo{OnSay: reporting(func(ctx context.Context) any { return echotest.PeerName(ctx) })},
		kernel.Set("grpc.tls.cert-file", own.CertFile), kernel.Set("grpc.tls.key-file", own.KeyFile), kernel.Set("grpc.tls.client-ca-file", ca.File))
	for name, conn := range map[string]*grpc.ClientConn{
		"plain text":     a.Dial("grpc"),
		"no certificate": a.Dial("grpc", secured(ca.Client())),
		"a stranger's":   a.Dial("grpc", secured(ca.Client(tlstest.New(t).Issue("stranger")))),
	} {
		if err := <-say(t, conn); status.Code(err) != codes.Unavailable {
			t.Errorf("%s: %v", name, err)
		}
	}

	ctx, client := echotest.Context(t), secured(ca.Client(ca.Issue("client")))
	serverName := func() string {
		conn := a.Dial("grpc", client)
		defer conn.Close()
		var server peer.Peer
		if reply, err := echopb.NewEchoClient(conn).Say(ctx, &message{}, grpc.Peer(&server)); reply.GetText() != "client" {
			t.Fatal(reply, err)
		}
		return echotest.PeerName(peer.NewContext(ctx, &server))
	}
	if got := serverName(); got != "first" {
		t.Fatalf("the server is %q", got)
	}
	renewed := ca.Issue("second")
	if err := errors.Join(os.Rename(renewed.CertFile, own.CertFile), os.Rename(renewed.KeyFile, own.KeyFile)); err != nil {
		t.Fatal(err)
	}
	for serverName() != "second" { // until ctx runs out
		time.Sleep(50 * time.Millisecond)
	}
}
