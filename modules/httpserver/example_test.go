package httpserver_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpserver"
)

type greeting string

func newGreeter(g greeting) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) { fmt.Fprintf(w, "%s, %s\n", g, r.PathValue("name")) }
}

func Example() {
	var server *httpserver.Server
	app := fx.New(fx.NopLogger, kernel.Module, kernel.Set("log.level", "error"),
		httpserver.Module, kernel.Set("http.listen", "127.0.0.1:0"),
		fx.Supply(greeting("Hello")),
		httpserver.Route("GET /greet/{name}", newGreeter),
		fx.Populate(&server),
	)
	must(app.Start(context.Background()))
	show("http://" + server.Addr().String() + "/greet/world")
	must(app.Stop(context.Background()))
	// Output: Hello, world
}

func ExampleNew() {
	config := httpserver.DefaultConfig()
	config.Listen = "127.0.0.1:0"
	server, err := httpserver.New(config, httpserver.Options{})
	must(err)
	must(server.Handle("GET /greet/{name}", newGreeter("Hello")))

	c := lifecycle.NewController(lifecycle.WithLogger(nil))
	must(c.Register("http", server))
	must(c.Start(context.Background()))
	url := "http://" + server.Addr().String()
	must(c.Restart(context.Background(), "http"))
	show(url + "/greet/again")
	must(c.Stop(context.Background()))
	// Output: Hello, again
}

func show(url string) {
	reply, err := http.Get(url)
	must(err)
	defer reply.Body.Close()
	_, err = io.Copy(os.Stdout, reply.Body)
	must(err)
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
