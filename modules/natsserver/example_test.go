package natsserver_test

import (
	"context"
	"fmt"

	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/natsserver"
)

// Without fx, the server is one registration, and any client can reach it in process.
func Example() {
	check := func(err error) {
		if err != nil {
			panic(err)
		}
	}
	ctx := context.Background()
	server, err := natsserver.New(natsserver.Config{ServerName: "embedded"}, nil)
	check(err)
	c := lifecycle.NewController(lifecycle.WithLogger(nil))
	check(c.Register("natsserver", server))
	check(c.Start(ctx))

	nc, err := nats.Connect("", nats.InProcessServer(server))
	check(err)
	fmt.Println(nc.ConnectedServerName())
	nc.Close()
	check(c.Stop(ctx))
	// Output: embedded
}
