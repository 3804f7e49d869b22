package overload_test

import (
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/httpserver"
)

func TestAChangeToTheKeysAppliesWithoutARestart(t *testing.T) {
	app := kerneltest.Start(t, httpserver.Module, grpcserver.Module, httpserver.Route("/", func(w http.ResponseWriter, r *http.Request) {
		_, has := r.Context().Deadline()
		fmt.Fprint(w, has)
	}))
	app.Set("http.overload.default-deadline", "1h")
	app.Set("grpc.overload.max-calls", 5)

	defer http.DefaultClient.CloseIdleConnections()
	reply, err := http.Get("http://" + app.Address("http"))
	if err != nil {
		t.Fatal(err)
	}
	defer reply.Body.Close()
	if body, err := io.ReadAll(reply.Body); string(body) != "true" {
		t.Errorf("whether the request has a deadline: %s, %v", body, err)
	}
	for _, name := range []string{"http", "grpc"} {
		if generation := app.Service(name).Generation; generation != 1 {
			t.Errorf("%s is in generation %d", name, generation)
		}
	}
}
