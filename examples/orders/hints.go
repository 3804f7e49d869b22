package main

import (
	"context"
	"fmt"
	"net"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpserver"
)

const hints = `Orders is up. From another terminal, try:

  curl -X PUT %[1]s/v1/tenants/acme
  curl %[1]s/v1/tenants/acme/orders -d '{"id":"1","item":"anvil"}'
  curl %[1]s/v1/tenants/acme/orders/1
  curl -N %[1]s/v1/tenants/acme/watch

`

// newHints prints some requests to try. Being built from the server, it runs after it.
func newHints(server *httpserver.Server) lifecycle.Service {
	return lifecycle.Hooks(func(context.Context) error {
		scheme := "http://"
		if server.Config().TLS.Enabled() {
			scheme = "https://"
		}
		if addr, ok := server.Addr().(*net.TCPAddr); ok {
			fmt.Printf(hints, scheme+addr.String())
		}
		return nil
	}, nil)
}
