package serving_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"runtime/debug"
	"testing"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/overload"
	"github.com/keelson/keelson/modules/serving"
)

func TestQuietStreamsCountAgainstTheMemoryLimitOnlyForWhatTheyTake(t *testing.T) {
	const limit, streams = 192 << 20, 2100 // it allows 2,048 other connections
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(limit))
	limiter, err := overload.New(config.Fixed(overload.DefaultConfig()), "streams", overload.Options{})
	check(t, err)
	greet := func(ctx context.Context, conn net.Conn) error {
		_, err := io.WriteString(conn, "x")
		<-serving.Draining(ctx)
		return err
	}
	handlers := map[string]http.HandlerFunc{
		"RunTCP": nil,
		"hijacked": func(w http.ResponseWriter, r *http.Request) {
			if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
				go func() {
					defer conn.Close()
					_ = greet(r.Context(), conn) // the client sees a failure
				}()
			}
		},
		"exempt": func(w http.ResponseWriter, r *http.Request) {
			var call overload.Call
			_ = call.Admit(r.Context(), limiter.Route("r")) // a refused call is not exempt, which fails the test
			defer call.End()
			call.Exempt()
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		},
	}
	for name, handler := range handlers {
		t.Run(name, func(t *testing.T) {
			runtime.GC()
			listener := newListener(fixed(nil), serving.Options{Overload: limiter})
			start(t, lifecycle.Func(func(ctx context.Context, ready func()) error {
				if handler == nil {
					return listener.RunTCP(ctx, ready, greet)
				}
				return listener.RunHTTP(ctx, ready, &http.Server{Handler: handler})
			}))
			for i := range streams {
				c := connect(t, listener.Addr())
				fmt.Fprint(c, "GET / HTTP/1.1\r\nHost: a\r\n\r\n")
				if _, err := c.input.ReadByte(); err != nil {
					t.Fatalf("stream %d: %v", i, err)
				}
			}
		})
	}
}
