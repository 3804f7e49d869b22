package gateway_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"go.uber.org/fx"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
	"github.com/keelson/keelson/modules/internal/tlstest"
	"github.com/keelson/keelson/probes"
)

// reloadable is an application whose keys a test changes while it runs.
type reloadable struct {
	*kerneltest.App
	t *testing.T
}

func startReloadable(t *testing.T, opts ...fx.Option) reloadable {
	return reloadable{kerneltest.Start(t, frontOptions(opts...), kernel.Set("log.level", "error")), t}
}

func (a reloadable) refuses(key string, value any, says string) {
	a.t.Helper()
	if err := a.TrySet(key, value); err == nil || !strings.Contains(err.Error(), says) {
		a.t.Fatalf("setting %s gave %v, want %q", key, err, says)
	}
}

// rest makes a new connection for each request.
func (a reloadable) rest() rest {
	return rest{t: a.t, client: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}, url: a.URL("http")}
}

func freeAddress(t *testing.T) (address string, release func() error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	return l.Addr().String(), l.Close
}

func TestReloadsOfTheLimitsFailNoRequestAndRestartNothingElse(t *testing.T) {
	a := startReloadable(t, backOptions(&echotest.Echo{}))
	conn, err := grpc.NewClient("passthrough:///"+a.Address("grpc"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	ctx, url, keepAlive := echotest.Context(t), a.URL("http")+"/v1/say", &http.Client{Transport: &http.Transport{}}
	defer keepAlive.CloseIdleConnections()
	post := func(client *http.Client) func() error {
		return func() error {
			resp, err := client.Post(url, "application/json", chunked(`{"text":"hi"}`))
			if err != nil {
				return err
			}
			defer resp.Body.Close()
			if text, err := io.ReadAll(resp.Body); err != nil || resp.StatusCode != http.StatusOK {
				return fmt.Errorf("%s: %s: %w", resp.Status, text, err)
			}
			return nil
		}
	}
	var served atomic.Int64
	var done atomic.Bool
	var clients sync.WaitGroup
	defer clients.Wait()
	defer done.Store(true)
	for _, call := range []func() error{post(keepAlive), post(a.rest().client), func() error {
		_, err := echopb.NewEchoClient(conn).Say(ctx, &message{})
		return err
	}} {
		clients.Go(func() {
			for ; !done.Load() && !t.Failed(); served.Add(1) {
				if err := call(); err != nil {
					t.Error(err)
				}
			}
		})
	}
	for i := range 20 {
		from := served.Load()
		a.WaitFor("some calls", func() bool { return served.Load() > from+3 || t.Failed() })
		a.Set([]string{"http", "grpc"}[i%2]+".max-request-size", 1000+i)
	}
	for service, want := range map[string]int{"http": 11, "grpc": 11, "gateway": 1} {
		if got := a.Service(service).Generation; got != want {
			t.Errorf("%s is in generation %d, want %d", service, got, want)
		}
	}
}

func TestNewValuesAreInForceWhenAReloadReturns(t *testing.T) {
	other := echotest.Start(t, backOptions(&echotest.Echo{OnSay: func(context.Context, *message) (*message, error) { return &message{Text: "other"}, nil }}))
	a := startReloadable(t, backOptions(&echotest.Echo{}), kernel.Set("gateway.remote", other.Address("grpc")))
	r := a.rest()
	r.client.Transport = &http.Transport{} // so that each request comes on a connection from before
	defer r.client.CloseIdleConnections()
	say := func() answer { return r.open("POST /v1/say", chunked(`{"text":"`+strings.Repeat("x", 100)+`"}`)) }
	say().expect(t, 200, "other")
	nowhere, release := freeAddress(t)
	if err := release(); err != nil {
		t.Fatal(err)
	}
	a.refuses("gateway.remote", nowhere, nowhere)
	say().expect(t, 200, "other")
	a.Set("gateway.remote", "")
	say().expect(t, 200, "xxx")
	a.Set("grpc.max-request-size", 60)
	say().expect(t, 413, "60")
	a.Set("http.max-request-size", 50)
	say().expect(t, 413, "50")
}

func TestAGatewayThatStartedLocalCanBeGivenARemoteServer(t *testing.T) {
	other := echotest.Start(t, backOptions(&echotest.Echo{OnSay: func(context.Context, *message) (*message, error) { return &message{Text: "other"}, nil }}))
	a := startReloadable(t, backOptions(&echotest.Echo{}))
	a.Set("gateway.remote", other.Address("grpc"))
	a.rest().open("GET /v1/say/hi", nil).expect(t, 200, "other")
	if err := echotest.Await(t, other.Stop()); err != nil {
		t.Fatal(err)
	}
	a.WaitFor("the loss of the remote server to show", func() bool { return !a.Controller.Probes().Report(probes.Readiness).Passes() })
}

func TestAServerMovesOnlyToAnAddressThatItCanBind(t *testing.T) {
	a := startReloadable(t, backOptions(&echotest.Echo{}))
	old, oldAddress := a.rest(), a.Address("http")
	next, release := freeAddress(t)
	a.refuses("http.listen", next, "address already in use")
	old.open("GET /v1/say/hi", nil).expect(t, 200, "hi") // on the same port, which 0 would not give again

	if err := release(); err != nil {
		t.Fatal(err)
	}
	a.Set("http.listen", next)
	a.rest().open("GET /v1/say/hi", nil).expect(t, 200, "hi")
	a.WaitFor("the old socket to close", func() bool {
		conn, err := net.Dial("tcp", oldAddress)
		if err == nil {
			conn.Close()
		}
		return errors.Is(err, syscall.ECONNREFUSED)
	})

	// Each of these overlaps the socket that is open, or is another name for it.
	r := a.rest()
	_, port, _ := net.SplitHostPort(next)
	for _, host := range []string{"localhost", "", "0.0.0.0", "127.0.0.1"} {
		a.Set("http.listen", host+":"+port)
		r.open("GET /v1/say/hi", nil).expect(t, 200, "hi")
	}
}

func TestTheOldSocketServesUntilAReloadHasSucceeded(t *testing.T) {
	next, release := freeAddress(t)
	if err := release(); err != nil {
		t.Fatal(err)
	}
	trying, verdict := make(chan struct{}), make(chan error)
	a := startReloadable(t, backOptions(&echotest.Echo{}), kernel.Service("picky", func(server *httpserver.Server) lifecycle.Func {
		return func(ctx context.Context, ready func()) error {
			if server.LiveConfig().Get(ctx).Listen == next {
				trying <- struct{}{}
				return <-verdict
			}
			ready()
			<-ctx.Done()
			return nil
		}
	}, lifecycle.InPhase(lifecycle.Ingress)))
	old := a.rest()
	reloaded := lifecycle.Go(func() error { return a.TrySet("http.listen", next) })
	echotest.Await(t, trying)
	old.open("GET /v1/say/hi", nil).expect(t, 200, "hi")
	verdict <- errors.New("not there")
	if err := echotest.Await(t, reloaded); err == nil {
		t.Fatal("the reload succeeded")
	}
	old.open("GET /v1/say/hi", nil).expect(t, 200, "hi")
}

func TestAReloadCannotOpenAWayRoundClientCertificates(t *testing.T) {
	ca := tlstest.New(t)
	a := startReloadable(t, backOptions(&echotest.Echo{}), certificate("grpc", ca.Issue("server")))
	a.refuses("grpc.tls.client-ca-file", ca.File, "REST would get round them")
	a.rest().open("GET /v1/say/hi", nil).expect(t, 200, "hi")
}

func TestAnIdleConnectionDoesNotOutlastAReloadThatDemandsClientCertificates(t *testing.T) {
	ca := tlstest.New(t)
	a := startReloadable(t, backOptions(&echotest.Echo{}), certificate("http", ca.Issue("server")))
	conn, err := tls.Dial("tcp", a.Address("http"), ca.Client())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	fmt.Fprint(conn, "GET /v1/say/hi HTTP/1.1\r\nHost: x\r\n\r\n")
	if _, err := conn.Read(make([]byte, 1)); err != nil {
		t.Fatal(err)
	}
	a.Set("http.tls.client-ca-file", ca.File)
	_ = echotest.Await(t, lifecycle.Go(func() error { // it may end with an error or without
		_, err := io.Copy(io.Discard, conn)
		return err
	}))
}

func TestAReloadReplacesTheCertificateUnlessItIsUnusable(t *testing.T) {
	ca := tlstest.New(t)
	first, second := ca.Issue("first"), ca.Issue("second")
	a := startReloadable(t, backOptions(&echotest.Echo{}), certificate("http", first))
	r := rest{t: t, client: &http.Client{Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: ca.Client()}}, url: "https://" + a.Address("http")}
	wantServed := func(name string) {
		t.Helper()
		if got := r.open("GET /v1/say/hi", nil).TLS.PeerCertificates[0].Subject.CommonName; got != name {
			t.Errorf("served %s, want %s", got, name)
		}
	}
	a.refuses("http.tls.cert-file", second.CertFile, "http.tls.key-file")
	wantServed("first")
	a.Set("http.tls.key-file", second.KeyFile)
	wantServed("second")
}
