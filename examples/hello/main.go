// Hello is the smallest Keelson program: one route and one worker.
package main

import (
	"context"
	"fmt"
	"net/http"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpserver"
)

var app = fx.Options(httpserver.Module, httpserver.Route("GET /", hello), kernel.Service("worker", newWorker))

func main() { kernel.Main("hello", app) }

func hello(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "Hello, world") }

func newWorker(log kernel.Logger) lifecycle.Service {
	return lifecycle.Worker(func(ctx context.Context) error {
		log.Info("working until told to stop")
		<-ctx.Done()
		return nil
	})
}
