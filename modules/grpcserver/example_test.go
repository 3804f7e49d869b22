package grpcserver_test

import (
	"context"
	"fmt"
	"log"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/internal/echopb"
)

type greeter struct{ echopb.UnimplementedEchoServer }

func newGreeter() greeter { return greeter{} }

func (greeter) Say(_ context.Context, m *echopb.Message) (*echopb.Message, error) {
	return &echopb.Message{Text: "hello, " + m.GetText()}, nil
}

func Example() {
	var server *grpcserver.Server
	app := fx.New(fx.NopLogger, kernel.Module, kernel.Set("log.level", "error"), kernel.Set("grpc.listen", "127.0.0.1:0"),
		grpcserver.Module, grpcserver.Service(echopb.RegisterEchoServer, newGreeter), fx.Populate(&server))
	ctx := context.Background()
	if err := app.Start(ctx); err != nil {
		log.Fatal(err)
	}
	reply, err := echopb.NewEchoClient(server.Conn()).Say(ctx, &echopb.Message{Text: "fx"})
	fmt.Println(reply.GetText(), err, app.Stop(ctx))
	// Output: hello, fx <nil> <nil>
}

func ExampleNew() {
	c, config := lifecycle.NewController(), grpcserver.DefaultConfig()
	config.Listen = "127.0.0.1:0"
	server, err := grpcserver.New(config, grpcserver.Options{Probes: c.Probes()})
	if err != nil {
		log.Fatal(err)
	}
	echopb.RegisterEchoServer(server, greeter{})
	ctx := context.Background()
	fmt.Println(c.Register("grpc", server), c.Start(ctx), c.Restart(ctx, "grpc"))

	reply, err := echopb.NewEchoClient(server.Conn()).Say(ctx, &echopb.Message{Text: "controller"})
	fmt.Println(reply.GetText(), err, c.Stop(ctx))
	// Output:
	// <nil> <nil> <nil>
	// hello, controller <nil> <nil>
}
