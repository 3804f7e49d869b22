package gateway_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/grpclog"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/gateway"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

// failing has each shape of method return what fail does.
func failing(fail func(ctx context.Context, text string) error) *echotest.Echo {
	return &echotest.Echo{
		OnSay:   func(ctx context.Context, m *message) (*message, error) { return m, fail(ctx, m.GetText()) },
		OnWatch: func(m *message, stream echopb.Echo_WatchServer) error { return fail(stream.Context(), m.GetText()) },
	}
}

var patientStreams = kernel.Set("gateway.stream-header-wait", echotest.Patience)

func wantLogged(t *testing.T, a *echotest.App, id, part string) {
	t.Helper()
	for _, entry := range a.Logs.All() {
		if fields := entry.ContextMap(); fields["request_id"] == id && strings.Contains(fmt.Sprint(fields), part) {
			return
		}
	}
	t.Errorf("%q is not logged under the id %s: %v", part, id, a.Logs.All())
}

func TestTheTextOfAnErrorIsLoggedAndNotSent(t *testing.T) {
	const secret = "db.internal as admin"
	cases := map[string]struct {
		err  error
		code int
		sent string
	}{
		"plain":       {errors.New(secret), 500, "internal error (request id plain)"},
		"unavailable": {fmt.Errorf("%s: %w: %w", secret, lifecycle.ErrUnavailable, context.DeadlineExceeded), 503, "(request id unavailable)"},
		"deadline":    {fmt.Errorf("%s: %w", secret, context.DeadlineExceeded), 504, "deadline exceeded"},
		"cancelled":   {fmt.Errorf("%s: %w", secret, context.Canceled), 499, "canceled"},
		"wrapped":     {fmt.Errorf("%s: %w", secret, status.Error(codes.DataLoss, "chosen")), 500, `"chosen"`},
	}
	eachWay(t, func(t *testing.T, start starter) {
		r := start(t, backOptions(failing(func(_ context.Context, name string) error { return cases[name].err })), patientStreams)
		for name, c := range cases {
			for _, route := range []string{"GET /v1/say/", "GET /v1/watch/"} {
				got := r.open(route+name, nil, "X-Request-Id", name)
				if text := got.text(); got.StatusCode != c.code || !strings.Contains(text, c.sent) || strings.Contains(text, secret) {
					t.Errorf("%s%s: got %d %s", route, name, got.StatusCode, text)
				}
			}
			wantLogged(t, r.back, name, secret)
		}
	})
}

func TestANilPointerReturnedAsAnErrorIs500(t *testing.T) {
	r := local(t, backOptions(failing(func(context.Context, string) error { return (*fs.PathError)(nil) })), patientStreams)
	r.open("GET /v1/say/hi", nil).expect(t, 500, "internal error")
	r.open("GET /v1/watch/hi", nil).expect(t, 500, "internal error")
}

func TestTheGatewaysOwnErrorsAreLoggedAndNotSent(t *testing.T) {
	r := local(t, backOptions(&echotest.Echo{}), gateway.MuxOption(runtime.WithForwardResponseOption(
		func(context.Context, http.ResponseWriter, proto.Message) error { return errors.New("a secret") })))
	r.open("GET /v1/say/hi", nil, "X-Request-Id", "one").expect(t, 500, `"internal error (request id one)"`)
	wantLogged(t, r.front, "one", "a secret")

	r = remote(t, backOptions(&echotest.Echo{}))
	address := r.back.Address("grpc")
	if err := <-r.back.Stop(); err != nil {
		t.Fatal(err)
	}
	for _, request := range []string{"GET /v1/say/hi", "GET /v1/watch/hi"} {
		r.open(request, nil, "X-Request-Id", "two").expect(t, 503, `"temporarily unavailable (request id two)"`)
	}
	wantLogged(t, r.front, "two", address)
}

func TestAMethodSetsOrdinaryHeadersAndA401HasAChallenge(t *testing.T) {
	eachWay(t, func(t *testing.T, start starter) {
		r := start(t, backOptions(failing(func(ctx context.Context, name string) error {
			switch name {
			case "ok":
				return grpc.SetHeader(ctx, metadata.Pairs("location", "/new", "set-cookie", "a=1", "set-cookie", "b=2", "x-quota", "7", "content-length", "1"))
			case "trailer":
				_ = grpc.SetTrailer(ctx, metadata.Pairs("retry-after", "5"))
				return status.Error(codes.Unavailable, "later")
			case "detail":
				later, _ := status.New(codes.ResourceExhausted, "later").WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(1500 * time.Millisecond)})
				return later.Err()
			case "basic":
				_ = grpc.SetHeader(ctx, metadata.Pairs("www-authenticate", `Basic realm="shop"`))
			}
			return status.Error(codes.Unauthenticated, "the token has expired")
		})), patientStreams, kernel.Set("gateway.reply-headers", []string{"X-Quota"}))
		for name, want := range map[string]http.Header{
			"ok":      {"Location": {"/new"}, "Set-Cookie": {"a=1", "b=2"}, "X-Quota": {"7"}, "Grpc-Metadata-Set-Cookie": nil, "Grpc-Metadata-Content-Length": {"1"}},
			"trailer": {"Retry-After": {"5"}},
			"detail":  {"Retry-After": {"2"}},
			"basic":   {"Www-Authenticate": {`Basic realm="shop"`}},
			"bearer":  {"Www-Authenticate": {"Bearer"}},
		} {
			for _, route := range []string{"GET /v1/say/", "GET /v1/watch/"} {
				got := r.open(route+name, nil).Header
				for header, values := range want {
					if !slices.Equal(got[header], values) {
						t.Errorf("%s%s: %s is %q, want %q", route, name, header, got[header], values)
					}
				}
			}
		}
	})
}

func TestTheLibrariesLogThroughTheProgramsLogger(t *testing.T) {
	r := local(t, backOptions(&echotest.Echo{}))
	r.front.Logs.TakeAll()
	r.open("POST /v1/collect", chunked("nonsense")).expect(t, 400, "")
	grpclog.Component("core").Errorf("went %s", "wrong")
	if logs := r.front.Logs.FilterLoggerName("gateway.grpclog").All(); len(logs) != 1 || logs[0].Message != "[core] went wrong" {
		t.Errorf("want grpc's error, and nothing that a client caused: %v", logs)
	}
}
