package natsserver_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/nats-io/nats.go"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
)

func logIn(t *testing.T, serverConfig string, keys ...fx.Option) error {
	return kerneltest.New(t, natsserver.Module, natsclient.Module, kernel.Set("nats.server-config", file(t, serverConfig)), fx.Options(keys...)).Start()
}

func TestRefusedCredentialsFailTheStartWithTheReason(t *testing.T) {
	t.Parallel()
	const users = "authorization {users: [{user: app, password: right}]}"
	wantError(t, logIn(t, users), "Authorization Violation")
	wantError(t, logIn(t, users, kernel.Set("nats.user", "app"), kernel.Set("nats.password", "wrong")), "Authorization Violation")
	must(t, logIn(t, users, kernel.Set("nats.user", "app"), kernel.Set("nats.password", "right")))
}

func TestTheProgramLogsInByItsCertificate(t *testing.T) {
	t.Parallel()
	cert, key := natstest.Certificate(t, "app@example.com")
	keys := fx.Options(kernel.Set("nats.tls.cert-file", cert), kernel.Set("nats.tls.key-file", key))
	server := func(user, more string) string {
		return fmt.Sprintf("tls {cert_file: %[1]q, key_file: %[2]q, ca_file: %[1]q, verify_and_map: true, timeout: 30, %[4]s}\nauthorization {users: [{user: %[3]q}]}", cert, key, user, more)
	}
	must(t, logIn(t, server("app@example.com", ""), keys))
	must(t, logIn(t, server("app@example.com", "handshake_first: true"), keys))
	must(t, logIn(t, "", keys)) // a server without TLS is given no certificate
	wantError(t, logIn(t, server("other@example.com", ""), keys), "Authorization Violation")
	wantError(t, logIn(t, server("app@example.com", "")), "--nats.tls.cert-file")
}

func TestAListenerIsRefusedExactlyWhenAnAnonymousClientWouldGetIn(t *testing.T) {
	t.Parallel()
	const system = "{users: [{user: admin, password: p}]}"
	for _, text := range []string{
		"accounts {$SYS " + system + "}",
		"accounts {OPS " + system + "}, system_account: OPS",
		"accounts {$SYS " + system + "}, authorization {timeout: 30}",
		"accounts {$SYS " + system + ", APP {users: [{user: app, password: p}]}}",
		"accounts {APP {users: [{user: app, password: p}]}}",
		"accounts {APP {users: [{user: app, password: p}]}}, no_auth_user: app",
		"accounts {APP {}}",
		"authorization {token: t}",
	} {
		r := start(t, natsserver.Config{Listen: "127.0.0.1:0", ServerConfig: file(t, text)})
		nc, err := nats.Connect(r.Addr())
		if err == nil {
			nc.Close()
		} else if !errors.Is(err, nats.ErrAuthorization) {
			t.Fatal(err)
		}
		// Validate opens no port.
		verdict := natsserver.Config{Listen: ":4222", ServerConfig: file(t, text)}.Validate()
		if (err == nil) != (verdict != nil) {
			t.Errorf("%s: an anonymous client gets %v, and the verdict is %v", text, err, verdict)
		}
	}
}
