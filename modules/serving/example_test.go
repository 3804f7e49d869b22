package serving_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/serving"
)

func ExampleListener_RunTCP() {
	listener, err := serving.NewListener(config.Fixed(serving.DefaultConfig("greeter")), serving.Options{})
	if err != nil {
		panic(err)
	}
	greeter := lifecycle.Func(func(ctx context.Context, ready func()) error {
		return listener.RunTCP(ctx, ready, func(_ context.Context, conn net.Conn) error {
			_, err := io.WriteString(conn, "hello")
			return err
		})
	})

	ctx, controller := context.Background(), lifecycle.NewController(lifecycle.WithLogger(nil))
	if err := controller.Register("greeter", greeter); err != nil {
		log.Fatal(err)
	}
	if err := controller.Start(ctx); err != nil {
		log.Fatal(err)
	}
	conn, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	greeting, _ := io.ReadAll(conn)
	fmt.Println(string(greeting), conn.Close(), controller.Stop(ctx))
	// Output: hello <nil> <nil>
}
