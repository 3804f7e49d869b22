package main

import (
	"io"
	"net/http"
	"testing"

	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpserver"
)

func TestHelloAnswersWhileItsWorkerRuns(t *testing.T) {
	var server *httpserver.Server
	var controller *lifecycle.Controller
	running := fxtest.New(t, kernel.Module, kernel.Set("http.listen", "127.0.0.1:0"), app, fx.Populate(&server, &controller))
	defer running.RequireStart().RequireStop()

	reply, err := http.Get("http://" + server.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer reply.Body.Close()
	if text, err := io.ReadAll(reply.Body); err != nil || string(text) != "Hello, world\n" {
		t.Errorf("got %s, %q, %v", reply.Status, text, err)
	}
	if worker := controller.Status().Services[0]; worker.Name != "worker" || worker.State != lifecycle.Up {
		t.Errorf("the first service is %+v, want the worker, up", worker)
	}
}
