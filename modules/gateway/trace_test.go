package gateway_test

import (
	"context"
	"fmt"
	"testing"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
	"github.com/keelson/keelson/modules/spans"
)

// trail is a tracer whose trace is the list of the spans that led here.
type trail struct{ ended chan struct{} }

type trailKey struct{}

func trailOf(ctx context.Context) string {
	so, _ := ctx.Value(trailKey{}).(string)
	return so
}

func (trail) Extract(ctx context.Context, from spans.Carrier) context.Context {
	return context.WithValue(ctx, trailKey{}, from.Get("trail"))
}

func (t trail) Start(ctx context.Context, name string, kind spans.Kind) (context.Context, spans.Span) {
	side := map[spans.Kind]string{spans.Server: "serving", spans.Client: "calling"}[kind]
	return context.WithValue(ctx, trailKey{}, fmt.Sprintf("%s, %s %s", trailOf(ctx), side, name)), t
}

func (trail) Inject(ctx context.Context, into spans.Carrier) { into.Set("trail", trailOf(ctx)) }
func (trail) LogFields(context.Context) []zap.Field          { return nil }
func (trail) SetName(string)                                 {}
func (trail) SetString(string, string)                       {}
func (trail) SetInt(string, int)                             {}
func (t trail) End(error)                                    { t.ended <- struct{}{} }

func TestOneTraceRunsFromRESTThroughGRPC(t *testing.T) {
	tracer := trail{make(chan struct{}, 100)}
	traced := fx.Provide(func() spans.Tracer { return tracer })
	back := backOptions(&echotest.Echo{
		OnSay: func(ctx context.Context, _ *message) (*message, error) { return &message{Text: trailOf(ctx)}, nil },
		OnWatch: func(_ *message, stream echopb.Echo_WatchServer) error {
			return stream.Send(&message{Text: trailOf(stream.Context())})
		},
	}, traced)
	for _, r := range []rest{local(t, back), remote(t, back, traced)} {
		for path, method := range map[string]string{"say": "Say", "watch": "Watch"} {
			r.open("GET /v1/"+path+"/hi", nil, "Trail", "outside").
				expect(t, 200, fmt.Sprintf(`"outside, serving GET, calling keelson.echo.v1.Echo/%[1]s, serving keelson.echo.v1.Echo/%[1]s"`, method))
			for range 3 {
				echotest.Await(t, tracer.ended)
			}
		}
	}
}
