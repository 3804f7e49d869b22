package gateway_test

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"go.uber.org/fx"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/gateway"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

type message = echopb.Message

// rest is a gateway, and the application that has its gRPC server.
type rest struct {
	front, back *echotest.App
	t           *testing.T
	client      *http.Client
	url         string
}

func frontOptions(opts ...fx.Option) fx.Option {
	return fx.Options(httpserver.Module, kernel.Set("http.listen", "127.0.0.1:0"), gateway.Module,
		gateway.Service(echopb.RegisterEchoHandlerClient, echopb.NewEchoClient), fx.Options(opts...))
}

func backOptions(echo *echotest.Echo, opts ...fx.Option) fx.Option {
	return fx.Options(grpcserver.Module, kernel.Set("grpc.listen", "127.0.0.1:0"),
		grpcserver.Service(echopb.RegisterEchoServer, echotest.Value(echo)), fx.Options(opts...))
}

type starter func(t *testing.T, back fx.Option, front ...fx.Option) rest

func newRest(t *testing.T, front, back *echotest.App) rest {
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	return rest{front, back, t, client, "http://" + front.Address("http")}
}

func local(t *testing.T, back fx.Option, front ...fx.Option) rest {
	a := echotest.Start(t, frontOptions(front...), back)
	return newRest(t, a, a)
}

func remote(t *testing.T, back fx.Option, front ...fx.Option) rest {
	b := echotest.Start(t, back)
	return newRest(t, echotest.Start(t, frontOptions(front...), kernel.Set("gateway.remote", b.Address("grpc"))), b)
}

func eachWay(t *testing.T, test func(*testing.T, starter)) {
	t.Run("direct", func(t *testing.T) { test(t, local) })
	t.Run("raw options", func(t *testing.T) {
		test(t, func(t *testing.T, back fx.Option, front ...fx.Option) rest {
			return local(t, fx.Options(back, grpcserver.RawOption(echotest.Value(grpc.WriteBufferSize(1<<10)))), front...)
		})
	})
	t.Run("remote", func(t *testing.T) { test(t, remote) })
}

// answer is a response whose body is closed with the test.
type answer struct{ *http.Response }

// open sends "METHOD /path", with headers in pairs.
func (r rest) open(request string, body io.Reader, headers ...string) answer {
	r.t.Helper()
	method, path, _ := strings.Cut(request, " ")
	req, err := http.NewRequestWithContext(echotest.Context(r.t), method, r.url+path, body)
	if err != nil {
		r.t.Fatal(err)
	}
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Add(pair[0], pair[1])
	}
	resp, err := r.client.Do(req)
	if err != nil {
		r.t.Fatal(err)
	}
	r.t.Cleanup(func() { resp.Body.Close() })
	return answer{resp}
}

// text reads the rest of the body, less the spaces that protojson adds at random.
func (a answer) text() string {
	all, err := io.ReadAll(a.Body)
	if err != nil {
		return fmt.Sprintf("%s (then %v)", all, err)
	}
	return strings.NewReplacer(`, "`, `,"`, `:  `, `: `).Replace(string(all))
}

func (a answer) expect(t *testing.T, code int, part string) answer {
	t.Helper()
	if text := a.text(); a.StatusCode != code || !strings.Contains(text, part) {
		t.Errorf("%s %s: got %d %.300s, want %d with %s", a.Request.Method, a.Request.URL.Path, a.StatusCode, text, code, part)
	}
	return a
}

// chunked hides a body's length.
func chunked(s string) io.Reader { return io.MultiReader(strings.NewReader(s)) }

func TestRequestsGetTheStatusThatTheyDeserve(t *testing.T) {
	eachWay(t, func(t *testing.T, start starter) {
		r := start(t, backOptions(&echotest.Echo{}, kernel.Set("grpc.max-request-size", "1KiB")), kernel.Set("http.max-request-size", "4KiB"))
		text := func(n int) string { return `{"text":"` + strings.Repeat("x", n) + `"}` }
		for _, c := range []struct {
			request string
			body    io.Reader
			code    int
			part    string
		}{
			{"POST /v1/say", chunked(`{"text":"hi"}`), 200, `"text":"hi"`},
			{"GET /v1/say/a%2Fb%20c?count=2", nil, 200, `"text":"a/b c","count":2`},
			{"POST /v1/collect", chunked(`{"text":"a"} {"text":"b"}`), 200, `"text":"ab"`},
			{"POST /v1/chat", chunked(`{"text":"a"} {"text":"b"}`), 200, `"text":"b"`},
			{"POST /v1/say", chunked(`{"text":`), 400, `"code":3`},
			{"POST /v1/say", chunked(`{"text":1}`), 400, `"code":3`},
			{"POST /v1/say", chunked(`{} trailing`), 400, `"code":3`},
			{"GET /v1/say/%FF", nil, 400, `"code":3`},
			{"GET /v1/say/hi?count=many", nil, 400, `"code":3`},
			{"POST /v1/collect", chunked(`{} nonsense`), 400, `"code":3`},
			{"POST /v1/chat", chunked(`nonsense`), 400, `"code":3`},
			{"POST /v1/say", strings.NewReader(text(5000)), 413, ""},
			{"POST /v1/say", chunked(text(5000)), 413, "4096"},
			{"POST /v1/say", chunked(text(1) + strings.Repeat(" ", 5000)), 413, "4096"},
			{"GET /v1/say/hi", chunked(text(5000)), 413, "4096"},
			{"POST /v1/collect", chunked(strings.Repeat(text(100), 50)), 413, "4096"},
			{"POST /v1/say", chunked(text(2000)), 413, "1024"},
			{"POST /v1/collect", chunked(text(2000)), 413, "1024"},
			{"GET /v1/nothing", nil, 404, `"code":5`},
		} {
			r.open(c.request, c.body).expect(t, c.code, c.part)
		}
		form := []string{"Content-Type", "application/x-www-form-urlencoded", "X-HTTP-Method-Override", "GET"}
		if allow := r.open("POST /v1/say/hi", nil, form...).expect(t, 405, "").Header.Get("Allow"); allow != "GET, HEAD" {
			t.Errorf("Allow is %q", allow)
		}
	})
}

func TestALargeReplyIsNotRefused(t *testing.T) {
	eachWay(t, func(t *testing.T, start starter) {
		start(t, backOptions(&echotest.Echo{OnSay: func(context.Context, *message) (*message, error) {
			return &message{Data: make([]byte, 4<<20+1)}, nil
		}})).open("GET /v1/say/hi", nil).expect(t, 200, "AAAA")
	})
}

func checkToken(ctx context.Context) error {
	_ = grpc.SetHeader(ctx, metadata.Pairs("checked", "yes", "raw-bin", "\x00\n"))
	_ = grpc.SetTrailer(ctx, metadata.Pairs("cost", "1"))
	if slices.Equal(metadata.ValueFromIncomingContext(ctx, "authorization"), []string{"Bearer good"}) {
		return nil
	}
	refusal, _ := status.New(codes.Unauthenticated, "who?").WithDetails(&errdetails.ErrorInfo{Reason: "BAD_TOKEN"})
	return refusal.Err()
}

func TestRESTAndGRPCGetTheSameFromAnInterceptor(t *testing.T) {
	eachWay(t, func(t *testing.T, start starter) {
		r := start(t, backOptions(&echotest.Echo{},
			grpcserver.UnaryInterceptor(echotest.Value(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				if err := checkToken(ctx); err != nil {
					return nil, err
				}
				return next(ctx, req)
			})),
			grpcserver.StreamInterceptor(echotest.Value(func(impl any, ss grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
				if err := checkToken(ss.Context()); err != nil {
					return err
				}
				return next(impl, ss)
			}))))
		client := echopb.NewEchoClient(r.back.Dial("grpc"))
		for token, part := range map[string]string{"Bearer good": `"text":"hi"`, "Bearer bad": "BAD_TOKEN"} {
			var header, trailer metadata.MD
			_, err := client.Say(metadata.AppendToOutgoingContext(echotest.Context(t), "authorization", token), &message{}, grpc.Header(&header), grpc.Trailer(&trailer))
			for _, request := range []string{"GET /v1/say/hi", "GET /v1/watch/hi?count=1"} {
				got := r.open(request, nil, "Authorization", token, "TE", "trailers").expect(t, runtime.HTTPStatusFromCode(status.Code(err)), part)
				forwarded := slices.DeleteFunc(strings.Fields(fmt.Sprint(got.Header, got.Trailer)), func(s string) bool { return !strings.Contains(s, "Grpc-") })
				if got.Header.Get("Grpc-Metadata-Checked") != header["checked"][0] || got.Trailer.Get("Grpc-Trailer-Cost") != trailer["cost"][0] ||
					got.Header.Get("Grpc-Metadata-Raw-Bin") != "AAo=" || len(forwarded) != 3 {
					t.Errorf("%s with %s: header %v, trailer %v", request, token, got.Header, got.Trailer)
				}
			}
		}
	})
}

func TestAHandlerSeesTheRequestsIDDeadlineAndChosenHeaders(t *testing.T) {
	eachWay(t, func(t *testing.T, start starter) {
		stuck := make(chan struct{})
		defer close(stuck)
		r := start(t, backOptions(&echotest.Echo{OnSay: func(ctx context.Context, m *message) (*message, error) {
			if m.GetText() == "stuck" {
				<-stuck
			}
			md, _ := metadata.FromIncomingContext(ctx)
			return &message{Text: fmt.Sprintf("%s %v %v", grpcserver.RequestID(ctx), md["x-tenant"], md["role"])}, nil
		}}), kernel.Set("gateway.forward-headers", []string{"x-tenant"}))
		got := r.open("GET /v1/say/hi", nil, "X-Tenant", "acme", "Role", "admin", "Grpc-Metadata-Role", "admin")
		got.expect(t, 200, got.Header.Get("X-Request-Id")+" [acme] []")
		r.open("GET /v1/say/hi", nil, "X-Request-Id", "mine").expect(t, 200, `"mine [] []`)
		r.open("GET /v1/say/stuck", nil, "Grpc-Timeout", "20m").expect(t, 504, `"code":4`)
	})
}

func TestThePeerOfALocalCallIsTheHTTPClient(t *testing.T) {
	address := func(ctx context.Context) *message {
		from, _ := peer.FromContext(ctx)
		return &message{Text: fmt.Sprintf("%T to %v", from.Addr, from.LocalAddr)}
	}
	r := local(t, backOptions(&echotest.Echo{
		OnSay:   func(ctx context.Context, _ *message) (*message, error) { return address(ctx), nil },
		OnWatch: func(_ *message, stream echopb.Echo_WatchServer) error { return stream.Send(address(stream.Context())) },
	}))
	for _, request := range []string{"GET /v1/say/hi", "GET /v1/watch/hi"} {
		r.open(request, nil).expect(t, 200, "*net.TCPAddr to "+r.front.Address("http"))
	}
}

func TestRequestsAreCountedByPatternAndOtherRoutesStillServe(t *testing.T) {
	own := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "own") })
	r := local(t, backOptions(&echotest.Echo{}), httpserver.Route("GET /own", echotest.Value(own)))
	r.open("GET /own", nil).expect(t, 200, "own")
	for _, text := range []string{"a", "b"} {
		r.open("GET /v1/say/"+text, nil).expect(t, 200, text)
	}
	if err := <-r.front.Stop(); err != nil {
		t.Fatal(err)
	}
	if got := r.front.Counted("keelson_http_requests_total", map[string]string{"route": "/v1/say/{text}"}); got != 2 {
		t.Errorf("counted %v", got)
	}
}

func TestALocalCallAllocatesLittle(t *testing.T) {
	var gw *gateway.Gateway
	local(t, backOptions(&echotest.Echo{}), fx.Populate(fx.Annotate(&gw, fx.ParamTags(`name:"gateway"`))))
	w, req := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/v1/say/hi", nil)
	const most = 82 // a call through an in-memory connection makes about 200
	if got := testing.AllocsPerRun(200, func() { gw.ServeHTTP(w, req) }); got > most || w.Code != http.StatusOK {
		t.Errorf("%d after %v allocations a call, want at most %d", w.Code, got, most)
	}
}

func TestMuxOptionsApply(t *testing.T) {
	local(t, backOptions(&echotest.Echo{}), gateway.MuxOption(echotest.Value(runtime.WithMarshalerOption(runtime.MIMEWildcard, &runtime.JSONPb{})))).
		open("GET /v1/say/hi", nil).expect(t, 200, `{"text":"hi"}`)
}

func TestTheGatewayIsRestartable(t *testing.T) {
	back := backOptions(&echotest.Echo{})
	for _, backend := range []fx.Option{back, kernel.Set("gateway.remote", echotest.Start(t, back).Address("grpc"))} {
		a := kerneltest.Start(t, frontOptions(backend))
		r := rest{t: t, client: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}, url: a.URL("http")}
		a.Restartable("gateway", kerneltest.Exercise(func(context.Context) error {
			r.open("GET /v1/watch/hi?count=1", nil).expect(t, 200, "hi")
			return nil
		}))
	}
}

func TestTheServersStartInOrderHoweverTheyAreListed(t *testing.T) {
	const public httpserver.Named = "public"
	const inner grpcserver.Named = "inner"
	const edge gateway.Named = "edge"
	opts := []fx.Option{
		public.Module(), inner.Module(), edge.Module(public, inner),
		grpcserver.ServiceOn(inner, echopb.RegisterEchoServer, echotest.Value(&echotest.Echo{})),
		gateway.ServiceOn(edge, echopb.RegisterEchoHandlerClient, echopb.NewEchoClient),
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 12 {
		random.Shuffle(len(opts), func(i, j int) { opts[i], opts[j] = opts[j], opts[i] })
		a := echotest.Start(t, opts...)
		r := rest{t: t, client: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}, url: "http://" + a.Address("public")}
		r.open("GET /v1/say/hi", nil).expect(t, 200, "hi")
		if err := <-a.Stop(); err != nil {
			t.Fatal(err)
		}
		var stopped []string
		for _, e := range a.Controller.History() {
			if e.Kind == lifecycle.EventStopped && e.Service != "" {
				stopped = append(stopped, e.Service)
			}
		}
		if !slices.Equal(stopped, []string{"public", "edge", "inner"}) {
			t.Fatalf("stopped %v", stopped)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	back := backOptions(&echotest.Echo{})
	for says, option := range map[string]fx.Option{
		"gateway needs grpcserver.Module": frontOptions(),
		"gateway needs httpserver.Module": fx.Options(gateway.Module, back),
		"GET /v1/say/* is a route of both echopb.RegisterEchoHandlerClient and echopb.RegisterRivalHandlerClient": frontOptions(back,
			gateway.Service(echopb.RegisterRivalHandlerClient, echopb.NewRivalClient)),
		"gateway.remote": frontOptions(kernel.Set("gateway.remote", "http://127.0.0.1:1")),
	} {
		if refusal := echotest.New(t, option).Refusal(); !strings.Contains(refusal, says) {
			t.Errorf("%q is not in: %s", says, refusal)
		}
	}
}

func TestAHundredRestartsOfEachServerFailNoRequestAndLeakNothing(t *testing.T) {
	check := echotest.NoLeaks(t)
	r := local(t, backOptions(&echotest.Echo{}))
	var calls []func() error
	for i := range 16 {
		path := []string{"/v1/say/hi", "/v1/say/hi", "/v1/say/hi", "/v1/watch/hi?count=1"}[i%4]
		calls = append(calls, func() error {
			resp, err := r.client.Get(r.url + path)
			if err != nil {
				return err
			}
			defer resp.Body.Close()
			if text := (answer{resp}).text(); resp.StatusCode != http.StatusOK || !strings.Contains(text, `"hi"`) || strings.Contains(text, "error") {
				return fmt.Errorf("%s: %s %s", path, resp.Status, text)
			}
			return nil
		})
	}
	r.front.RestartUnderLoad(100, calls, "grpc", "http", "gateway")
	if err := <-r.front.Stop(); err != nil {
		t.Fatal(err)
	}
	check()
}
