package natsclient_test

import (
	"context"
	"fmt"

	"github.com/nats-io/nats.go"
	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
)

// A service is given the client before it connects, and leases the connection to use it.
func Example() {
	ping := func(client *natsclient.Client) lifecycle.Service {
		return lifecycle.Hooks(func(ctx context.Context) error {
			return client.Use(ctx, func(conn *natsclient.Conn) error {
				_, err := conn.NATS.Subscribe("ping", func(m *nats.Msg) { _ = m.Respond([]byte("pong")) })
				if err != nil {
					return err
				}
				answer, err := conn.NATS.RequestWithContext(ctx, "ping", nil)
				if err == nil {
					fmt.Println(string(answer.Data))
				}
				return err
			})
		}, nil)
	}
	app := fx.New(kernel.Module, fx.NopLogger, fx.Supply(zap.NewNop()),
		natsserver.Module, natsclient.Module, kernel.Service("ping", ping))
	fmt.Println(app.Start(context.Background()), app.Stop(context.Background()))
	// Output:
	// pong
	// <nil> <nil>
}
