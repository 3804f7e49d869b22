package gateway_test

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

func TestCallsInFlightOutliveARestartOfEachServer(t *testing.T) {
	eachWay(t, func(t *testing.T, start starter) {
		entered, release := make(chan struct{}), make(chan struct{})
		r := start(t, backOptions(&echotest.Echo{
			OnSay: func(ctx context.Context, m *message) (*message, error) {
				if m.GetText() == "slow" {
					close(entered)
					<-release
				}
				return m, ctx.Err()
			},
			OnWatch: func(m *message, stream echopb.Echo_WatchServer) error {
				_ = stream.Send(&message{})
				<-release
				return stream.Send(m)
			},
		}))
		stream := r.open("GET /v1/watch/last", nil)
		slow := make(chan int, 1)
		go func() {
			defer close(slow)
			if resp, err := r.client.Get(r.url + "/v1/say/slow"); err == nil {
				resp.Body.Close()
				slow <- resp.StatusCode
			}
		}()
		echotest.Await(t, entered)
		for service, a := range map[string]*echotest.App{"grpc": r.back, "gateway": r.front, "http": r.front} {
			if err := a.Controller.Restart(echotest.Context(t), service); err != nil {
				t.Fatal(err)
			}
			r.open("GET /v1/say/hi", nil).expect(t, 200, "hi")
		}
		time.Sleep(time.Second) // longer than a stop gives a remote stream
		close(release)
		if text, code := stream.text(), <-slow; code != http.StatusOK || !strings.Contains(text, "last") || strings.Contains(text, "error") {
			t.Errorf("the call got %d, and the stream %s", code, text)
		}
	})
}
