package ops_test

import (
	"context"
	"fmt"
	"log"
	"net/http"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/ops"
)

func Example() {
	kernel.Main("orders", ops.Module)
}

func ExampleNew() {
	c := lifecycle.NewController()
	cfg := ops.DefaultConfig()
	cfg.Listen = "127.0.0.1:0"
	server, err := ops.New(cfg, c, ops.Options{})
	if err != nil {
		log.Fatal(err)
	}
	if err := c.Register("ops", server); err != nil {
		log.Fatal(err)
	}
	if err := c.Start(context.Background()); err != nil {
		log.Fatal(err)
	}

	resp, err := http.Get("http://" + server.Addr().String() + "/ready")
	if err != nil {
		log.Fatal(err)
	}
	resp.Body.Close()
	fmt.Println(resp.Status, c.Stop(context.Background()))
	// Output: 200 OK <nil>
}
