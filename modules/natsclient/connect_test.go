package natsclient_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nkeys"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
)

// ok returns v, for a call that has no reason to fail.
func ok[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func file(t *testing.T, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(path, data, 0o600))
	return path
}

// certificate returns the files of a self-signed certificate, and a server that both
// presents it and asks for it.
func certificate(t *testing.T, handshakeFirst bool) (natsclient.TLS, natstest.Option) {
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	cert := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ok(x509.CreateCertificate(rand.Reader, template, template, public, private))})
	key := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: ok(x509.MarshalPKCS8PrivateKey(private))})
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM(cert)
	files := natsclient.TLS{CAFile: file(t, cert), CertFile: file(t, cert), KeyFile: file(t, key), HandshakeFirst: handshakeFirst}
	return files, func(o *server.Options) {
		o.TLSConfig = &tls.Config{Certificates: []tls.Certificate{ok(tls.X509KeyPair(cert, key))}, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert}
		o.TLSVerify, o.TLSTimeout, o.TLSHandshakeFirst = true, 30, handshakeFirst
	}
}

// operator returns a user's credentials file, and a server that trusts its operator.
func operator(t *testing.T) (string, natstest.Option) {
	op, account, user := ok(nkeys.CreateOperator()), ok(nkeys.CreateAccount()), ok(nkeys.CreateUser())
	resolver := &server.MemAccResolver{}
	must(t, resolver.Store(ok(account.PublicKey()), ok(jwt.NewAccountClaims(ok(account.PublicKey())).Encode(op))))
	creds := ok(jwt.FormatUserConfig(ok(jwt.NewUserClaims(ok(user.PublicKey())).Encode(account)), ok(user.Seed())))
	return file(t, creds), func(o *server.Options) {
		o.TrustedKeys, o.AccountResolver, o.JetStream = []string{ok(op.PublicKey())}, resolver, false
	}
}

func TestEachKindOfCredentialIsAcceptedAndItsAbsenceFailsTheStartAtOnce(t *testing.T) {
	t.Parallel()
	nkey := ok(nkeys.CreateUser())
	creds, trusting := operator(t)
	files, secure := certificate(t, false)
	for name, c := range map[string]struct {
		server natstest.Option
		client func(*natsclient.Config)
		want   string
	}{
		"password": {func(o *server.Options) { o.Username, o.Password = "u", "p" }, func(c *natsclient.Config) { c.User, c.Password = "u", "p" }, "Authorization"},
		"token":    {func(o *server.Options) { o.Authorization = "t" }, func(c *natsclient.Config) { c.Token = "t" }, "Authorization"},
		"nkey": {
			func(o *server.Options) { o.Nkeys = []*server.NkeyUser{{Nkey: ok(nkey.PublicKey())}} },
			func(c *natsclient.Config) { c.NkeyFile = file(t, ok(nkey.Seed())) }, "Authorization",
		},
		"creds": {trusting, func(c *natsclient.Config) { c.CredsFile = creds }, "Authorization"},
		"tls":   {secure, func(c *natsclient.Config) { c.TLS = files }, "certificate"},
	} {
		t.Run(name, func(t *testing.T) {
			cfg := to(natstest.Start(t, c.server).URL())
			wantError(t, newFixture(t, cfg, nil).Start(t.Context()), c.want)
			c.client(&cfg)
			must(t, start(t, cfg).conn().NATS.Flush())
		})
	}
}

func TestTheTLSHandshakeCanComeFirst(t *testing.T) {
	t.Parallel()
	files, secure := certificate(t, true)
	cfg := to(natstest.Start(t, secure).URL())
	cfg.TLS = files
	_, err := start(t, cfg).conn().NATS.TLSConnectionState()
	must(t, err)
}

func TestItConnectsAndReconnectsOverWebSocket(t *testing.T) {
	t.Parallel()
	port := natstest.Port(t)
	broker := natstest.New(t, func(o *server.Options) {
		o.Authorization = "t0ken"
		o.Websocket = server.WebsocketOpts{Host: "127.0.0.1", Port: port, NoTLS: true}
	})
	// The proxy ends TLS, and answers 502 while the broker is down.
	forward := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: natstest.Address(port)})
	forward.ErrorHandler = func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) }
	proxy := httptest.NewTLSServer(forward)
	t.Cleanup(proxy.Close)
	proxied := to("wss://t0ken@" + proxy.Listener.Addr().String() + "/nats")
	proxied.TLS.CAFile = file(t, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: proxy.Certificate().Raw}))

	for _, cfg := range []natsclient.Config{to("ws://t0ken@" + natstest.Address(port)), proxied} {
		f := newFixture(t, cfg, nil)
		started := lifecycle.Go(func() error { return f.Start(t.Context()) })
		f.awaitLog("waiting for the broker")
		broker.Start()
		must(t, <-started)
		broker.Restart()
		f.awaitLog("reconnected")
		ok(f.conn().JetStream.AccountInfo(t.Context()))
		must(t, f.Stop(t.Context()))
		broker.Stop()
	}
}

func TestAMissingFileFailsTheStartAtOnce(t *testing.T) {
	t.Parallel()
	absent := filepath.Join(t.TempDir(), "absent")
	for _, edit := range []func(*natsclient.Config){
		func(c *natsclient.Config) { c.CredsFile = absent },
		func(c *natsclient.Config) { c.NkeyFile = absent },
		func(c *natsclient.Config) { c.TLS.CAFile = absent },
	} {
		cfg := to(natstest.New(t).URL())
		edit(&cfg)
		wantError(t, newFixture(t, cfg, nil).Start(t.Context()), absent)
	}
}

func TestCredentialsInAURLAreNeverShown(t *testing.T) {
	t.Parallel()
	password := "s3cret"
	broker := natstest.New(t, func(o *server.Options) { o.Username, o.Password = "u", password })
	f := newFixture(t, to(strings.Replace(broker.URL(), "//", "//u:s3cret@", 1)), nil)
	started := lifecycle.Go(func() error { return f.Start(t.Context()) })
	f.awaitLog("waiting for the broker")
	broker.Start()
	must(t, <-started)
	broker.Restart()
	f.awaitLog("reconnected")
	conn := f.conn()
	password = "changed"
	broker.Restart()
	<-conn.Done()
	natstest.Eventually(t, "a new connection is refused", func() bool { return f.Status().Services[0].Restarts > 1 })

	shown := fmt.Sprint(f.Status(), f.History(), f.Probes().Results(), f.State().Err)
	for _, entry := range f.logs.All() {
		shown += fmt.Sprint(entry.Message, entry.ContextMap())
	}
	for _, url := range []string{"nats://u:s3cret%zz@host", "nats://u:s3cret,x@host", "nats://s3cret,x@host", "nats://s3cret/x@host", "http://u:s3cret@host", "nats://u:s3cret@host:0"} {
		err := to(url).Validate()
		wantError(t, err, "nats.url")
		shown += err.Error()
	}
	if strings.Contains(shown, "s3cret") || !strings.Contains(shown, "****@127.0.0.1") {
		t.Error(shown)
	}
}

func TestSettingsThatCannotWorkAreRefused(t *testing.T) {
	for want, edit := range map[string]func(*natsclient.Config){
		"natsserver.Module":  func(c *natsclient.Config) { c.URL = "" },
		"cannot mix":         func(c *natsclient.Config) { c.URL += ",ws://localhost" },
		"only one of":        func(c *natsclient.Config) { c.Token, c.CredsFile = "t", "f" },
		"needs nats.user":    func(c *natsclient.Config) { c.Password = "p" },
		"need each other":    func(c *natsclient.Config) { c.TLS.KeyFile = "k" },
		"nats.replicas":      func(c *natsclient.Config) { c.Replicas = 6 },
		"nats.ping-interval": func(c *natsclient.Config) { c.PingInterval = 0 },
	} {
		cfg := to("127.0.0.1:4222, tls://localhost")
		must(t, cfg.Validate())
		edit(&cfg)
		_, err := natsclient.New(cfg, nil, nil)
		wantError(t, err, want)
	}
}
