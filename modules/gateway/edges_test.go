package gateway_test

import (
	"context"
	"encoding/json"
	"io"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
)

func TestADownloadHasOnlyItsOwnBytesAndNeverLooksCompleteIfItFails(t *testing.T) {
	eachWay(t, func(t *testing.T, start starter) {
		r := start(t, backOptions(&echotest.Echo{}))
		got := r.open("GET /v1/download/ab?count=3", nil, "Accept", "text/event-stream")
		if text := got.text(); text != "ababab" || got.Header.Get("Content-Type") != "text/csv" {
			t.Errorf("got %q, %v", text, got.Header)
		}
		if text := r.open("GET /v1/download/broken?count=1", nil).text(); text != "broken (then unexpected EOF)" {
			t.Errorf("got %q", text)
		}
		r.open("GET /v1/download/broken", nil).expect(t, 500, "the rest is lost")
	})
}

func TestHeadIsAnsweredByTheGetRouteAndEndsAStream(t *testing.T) {
	eachWay(t, func(t *testing.T, start starter) {
		ended := make(chan struct{})
		r := start(t, backOptions(&echotest.Echo{OnWatch: func(_ *message, stream echopb.Echo_WatchServer) error {
			_ = stream.SendHeader(nil)
			<-stream.Context().Done()
			close(ended)
			return nil
		}}), patientStreams)
		r.client.Transport = nil // with keep-alive, so that the client's leaving ends nothing
		defer r.client.CloseIdleConnections()
		for path, kind := range map[string]string{"/v1/say/hi": "application/json", "/v1/watch/hi": "application/x-ndjson", "/v1/download/a?count=2000000000": "text/csv"} {
			if got := r.open("HEAD "+path, nil).expect(t, 200, ""); got.Header.Get("Content-Type") != kind {
				t.Errorf("%s: %v", path, got.Header)
			}
		}
		echotest.Await(t, ended)
		r.open("HEAD /v1/collect", nil).expect(t, 405, "")
		r.open("HEAD /v1/nothing", nil).expect(t, 404, "")
	})
}

func TestDifferentPathsGiveDifferentValues(t *testing.T) {
	r := local(t, backOptions(&echotest.Echo{}))
	for path, want := range map[string]string{
		"say/a%2Fb": "a/b", "say/a%252Fb": "a%2Fb", "say/a%25252Fb": "a%252Fb", "say/a%2F%252f": "a/%2f", "say/50%25": "50%",
		"files/a/b%23c": "a/b#c", "files/a/b%2523c": "a/b%23c", "files/a%3Fb/c%20d": "a?b/c d", "files/a/b": "a/b",
		"files/a%2Fb": "a%2Fb", "files/a%252Fb": "a%252Fb", "files/a%25%32Fb": "a%252Fb", "files/a%25252Fb": "a%25252Fb",
	} {
		var got struct{ Text string }
		if err := json.NewDecoder(r.open("GET /v1/"+path, nil).Body).Decode(&got); err != nil || got.Text != want {
			t.Errorf("%s: got %q, %v; want %q", path, got.Text, err, want)
		}
	}
}

func TestAHeaderBeyondASCIIIsEncodedAndNotDropped(t *testing.T) {
	local(t, backOptions(&echotest.Echo{OnSay: func(ctx context.Context, _ *message) (*message, error) {
		return &message{Text: strings.Join(metadata.ValueFromIncomingContext(ctx, "grpcgateway-cookie"), "")}, nil
	}})).open("GET /v1/say/hi", nil, "Cookie", "name=Zoë; session=1").expect(t, 200, "name=Zo%C3%AB; session=1")
}

func TestAOneWayStreamMayPause(t *testing.T) {
	eachWay(t, func(t *testing.T, start starter) {
		body, send := io.Pipe()
		go func() {
			defer send.Close()
			_, _ = io.WriteString(send, `{"text":"a"}`)
			time.Sleep(300 * time.Millisecond)
			_, _ = io.WriteString(send, `{"text":"b"}`)
		}()
		start(t, backOptions(&echotest.Echo{}), kernel.Set("http.read-timeout", "50ms")).open("POST /v1/collect", body).expect(t, 200, `"ab"`)
	})
}

func TestAOneWayStreamEndsWithItsMethodThoughTheClientIsSilent(t *testing.T) {
	eachWay(t, func(t *testing.T, start starter) {
		r := start(t, backOptions(&echotest.Echo{OnCollect: func(stream echopb.Echo_CollectServer) error {
			_, _ = stream.Recv()
			return status.Error(codes.PermissionDenied, "enough")
		}}))
		body, send := io.Pipe()
		defer send.Close()
		r.open("POST /v1/collect", io.MultiReader(strings.NewReader(`{}`), body)).expect(t, 403, "enough")
	})
}
