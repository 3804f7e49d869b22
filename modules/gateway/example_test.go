package gateway_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/gateway"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

func Example() {
	var server *httpserver.Server
	app := fx.New(fx.NopLogger, kernel.Module, kernel.Set("log.level", "error"), fx.Populate(&server),
		kernel.Set("http.listen", "127.0.0.1:0"), kernel.Set("grpc.listen", ""),

		httpserver.Module, grpcserver.Module, gateway.Module,
		grpcserver.Service(echopb.RegisterEchoServer, func() *echotest.Echo { return &echotest.Echo{} }),
		gateway.Service(echopb.RegisterEchoHandlerClient, echopb.NewEchoClient))
	ctx := context.Background()
	if err := app.Start(ctx); err != nil {
		log.Fatal(err)
	}
	resp, err := http.Get("http://" + server.Addr().String() + "/v1/say/hello")
	if err != nil {
		log.Fatal(err)
	}
	var reply struct{ Text string }
	err = json.NewDecoder(resp.Body).Decode(&reply)
	resp.Body.Close()
	http.DefaultClient.CloseIdleConnections()
	fmt.Println(resp.Status, reply.Text, err, app.Stop(ctx))
	// Output: 200 OK hello <nil> <nil>
}
