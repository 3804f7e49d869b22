package httpserver_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpserver"
)

func fetch(url string) answer {
	req, err := http.NewRequest(http.MethodGet, url, nil)
	if err != nil {
		return answer{err: err}
	}
	return send(&http.Transport{DisableKeepAlives: true}, req)
}

func mark(text string) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, text)
			next.ServeHTTP(w, r)
		})
	}
}

func TestTheServerIsRestartable(t *testing.T) {
	t.Parallel()
	app := kerneltest.Start(t, httpserver.Module, httpserver.Route("/", say("ok")))
	url := app.URL("http")
	app.Restartable("http", kerneltest.Exercise(func(context.Context) error { return fetch(url).err }))
}

func TestMiddlewareRunsInTheOrderWrittenAndProbesStayOutsideIt(t *testing.T) {
	t.Parallel()
	app := kerneltest.Start(t,
		httpserver.Middleware(mark("1")),
		fx.Module("nested", httpserver.Middleware(mark("2")), fx.Module("deeper", httpserver.Middleware(mark("3"))), httpserver.Middleware(mark("4"))),
		httpserver.Module, httpserver.Probes(), fx.Supply("5"),
		httpserver.Route("/", func(injected string) (http.HandlerFunc, error) { return say("." + injected), nil }),
		httpserver.Middleware(mark),
	)
	fetch(app.URL("http")).want(t, http.StatusOK, "12345.5")
	for _, path := range []string{"/health", "/healthz", "/livez", "/ready", "/readyz"} {
		if a := fetch(app.URL("http") + path); a.status != http.StatusOK || !strings.HasPrefix(a.body, "{") {
			t.Errorf("%s: %v", path, a)
		}
	}
}

func TestNamedServersHaveTheirOwnSectionsRoutesAndMiddleware(t *testing.T) {
	t.Parallel()
	const internal httpserver.Named = "internal"
	var servers struct {
		fx.In
		Public   *httpserver.Server
		Internal *httpserver.Server `name:"internal"`
	}
	app := kerneltest.Start(t, httpserver.Module, internal.Module(), fx.Populate(&servers), kernel.Set("internal.h2c", true),
		httpserver.Route("/a", say("public")), internal.Route("/a", say("internal")),
		internal.Middleware(mark("marked ")), internal.Fallback(say("fallback")), internal.Probes())
	fetch(app.URL("http")+"/a").want(t, http.StatusOK, "public")
	fetch(app.URL("http")+"/ready").want(t, http.StatusNotFound, "")
	fetch(app.URL("internal")+"/a").want(t, http.StatusOK, "marked internal")
	fetch(app.URL("internal")+"/b").want(t, http.StatusOK, "marked fallback")
	fetch(app.URL("internal")+"/ready").want(t, http.StatusOK, "{")
	if servers.Public.Config().H2C || !servers.Internal.Config().H2C {
		t.Error("internal.h2c went to the wrong server")
	}
}

func TestStartAfterHoldsWhateverTheOrderOfTheOptions(t *testing.T) {
	t.Parallel()
	// Its parameter is of unknown origin, which puts it after all that came before it.
	back := func(string) lifecycle.Service { return lifecycle.Hooks(nil, nil) }
	opts := []fx.Option{
		httpserver.Module, httpserver.Route("/", say("ok")), fx.Supply("unknown"),
		kernel.Service("grpc", back, lifecycle.InPhase(lifecycle.Ingress)), kernel.StartAfter("http", "grpc"), kernel.StartAfter("http", "absent"),
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 12 {
		random.Shuffle(len(opts), func(i, j int) { opts[i], opts[j] = opts[j], opts[i] })
		app := kerneltest.Start(t, opts...)
		if after, first := app.Service("http").After, app.Stop().Services[0].Name; first != "http" || !slices.Contains(after, "grpc") {
			t.Fatalf("http is after %v, and %s stopped first", after, first)
		}
	}
}

func TestMistakesAreWiringErrorsThatSayWhatIsWrong(t *testing.T) {
	t.Parallel()
	route := func(pattern string) fx.Option { return httpserver.Route(pattern, say("")) }
	const here = "(httpserver/module_test.go:"
	for _, c := range []struct {
		want []string
		opts []fx.Option
	}{
		{[]string{`route "GET /a/{y}" ` + here, `conflicts with route "GET /a/{x}" ` + here}, []fx.Option{route("GET /a/{x}"), route("/b"), route("GET /a/{y}")}},
		{[]string{`the probe "/ready" ` + here, `route "GET /ready" ` + here}, []fx.Option{route("GET /ready"), httpserver.Probes()}},
		{[]string{`the probe "/ready" ` + here, `route "GET /ready" ` + here}, []fx.Option{httpserver.Probes(), route("GET /ready")}},
		{[]string{"the fallback " + here, `route "/" ` + here}, []fx.Option{route("/"), httpserver.Fallback(say(""))}},
		{[]string{`httpserver.Route("GET /{a")`, "bad wildcard"}, []fx.Option{route("GET /{a")}},
		{[]string{`httpserver.Route("/")`, "must return a http.Handler"}, []fx.Option{httpserver.Route("/", func() int { return 1 })}},
		{[]string{`needs httpserver.Named("other").Module()`}, []fx.Option{httpserver.Named("other").Route("/", say(""))}},
		{[]string{"http.listen must be host:port"}, []fx.Option{kernel.Set("http.listen", "8080")}},
		{[]string{"other.listen needs a port"}, []fx.Option{httpserver.Named("other").Module(), kernel.Set("other.listen", ":80800")}},
		{[]string{"http.tls.cert-file and http.tls.key-file"}, []fx.Option{kernel.Set("http.tls.cert-file", "a.pem")}},
		{[]string{"http.tls.client-ca-file needs"}, []fx.Option{kernel.Set("http.tls.client-ca-file", "a.pem")}},
		{[]string{"http.read-timeout must be", "http.max-request-size must be"}, []fx.Option{kernel.Set("http.read-timeout", "0s"), kernel.Set("http.max-request-size", "0")}},
	} {
		wantError(t, fx.New(fx.NopLogger, kernel.Module, httpserver.Module, fx.Options(c.opts...)).Err(), c.want...)
	}
	wantError(t, fx.New(fx.NopLogger, kernel.Module, route("/")).Err(), `httpserver.Route("/") needs httpserver.Module`)
}

func TestARunningServerRefusesRegistrations(t *testing.T) {
	t.Parallel()
	r := serve(t, http1, nil)
	wantError(t, r.Handle("/", say("late")), "http is running")
	wantError(t, r.Use(mark("late")), "http is running")
	check(t, r.stop())
	check(t, r.Handle("/", say("again")))
	r.start().get("/").want(t, http.StatusOK, "again")
}
