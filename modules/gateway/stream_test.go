package gateway_test

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/gateway"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/internal/echopb"
	"github.com/keelson/keelson/modules/internal/echotest"
	"github.com/keelson/keelson/probes"
)

func TestAStreamIsLinesOrEventsAsTheClientAccepts(t *testing.T) {
	r := local(t, backOptions(&echotest.Echo{}))
	first, second := `{"result":{"text":"a\nb","count":0,"data":""}}`, `{"result":{"text":"a\nb","count":1,"data":""}}`
	lines := [2]string{"application/x-ndjson", first + "\n" + second + "\n"}
	events := [2]string{"text/event-stream", "data: " + first + "\n\ndata: " + second + "\n\n"}
	for accept, want := range map[string][2]string{
		"*/*": lines, "text/event-stream;q=0": lines, "text/event-stream": events, "application/json, Text/Event-Stream; q=0.5": events,
	} {
		resp := r.open("GET /v1/watch/a%0Ab?count=2", nil, "Accept", accept)
		if got := [2]string{resp.Header.Get("Content-Type"), resp.text()}; got != want {
			t.Errorf("%s: got %q, want %q", accept, got, want)
		}
	}
	r.open("GET /v1/say/hi", nil, "Accept", "text/event-stream").expect(t, 200, `{"text":"hi"`)
}

func TestAnIndentedMessageIsOneEvent(t *testing.T) {
	indented := &runtime.JSONPb{MarshalOptions: protojson.MarshalOptions{Indent: " "}}
	r := local(t, backOptions(&echotest.Echo{}), gateway.MuxOption(echotest.Value(runtime.WithMarshalerOption(runtime.MIMEWildcard, indented))))
	r.open("GET /v1/watch/hi?count=1", nil, "Accept", "text/event-stream").expect(t, 200, "data: {\ndata: \"result\": {\n")
}

func TestAnIdleStreamGetsItsHeadersEachMessageIsFlushedAndLeavingCancels(t *testing.T) {
	eachWay(t, func(t *testing.T, start starter) {
		texts, ended := make(chan string), make(chan error, 1)
		r := start(t, backOptions(&echotest.Echo{OnWatch: func(_ *message, stream echopb.Echo_WatchServer) error {
			_ = stream.SetHeader(metadata.Pairs("early", "1"))
			text := <-texts
			err := errors.Join(grpc.SendHeader(stream.Context(), metadata.Pairs("late", "1")), stream.Send(&message{Text: text}))
			<-stream.Context().Done()
			ended <- err
			return nil
		}}))
		resp := r.open("GET /v1/watch/hi", nil)
		if resp.StatusCode != http.StatusOK || resp.Header.Get("Grpc-Metadata-Early") != "1" {
			t.Errorf("got %d %v", resp.StatusCode, resp.Header)
		}
		texts <- "one"
		if line, err := bufio.NewReader(resp.Body).ReadString('\n'); !strings.Contains(line, "one") {
			t.Fatalf("read %q: %v", line, err)
		}
		resp.Body.Close()
		if err := echotest.Await(t, ended); err != nil {
			t.Errorf("the handler paid for the early headers: %v", err)
		}
	})
}

func TestASlowRefusalKeepsItsStatus(t *testing.T) {
	local(t, backOptions(&echotest.Echo{}, grpcserver.StreamInterceptor(echotest.Value(
		func(any, grpc.ServerStream, *grpc.StreamServerInfo, grpc.StreamHandler) error {
			time.Sleep(100 * time.Millisecond)
			return status.Error(codes.PermissionDenied, "no")
		}))), kernel.Set("gateway.stream-header-wait", "10ms")).open("GET /v1/watch/hi", nil).expect(t, 403, `"code":7`)
}

func TestAnErrorIsTheStatusBeforeAStreamBeginsAndItsLastMessageAfter(t *testing.T) {
	eachWay(t, func(t *testing.T, start starter) {
		r := start(t, backOptions(&echotest.Echo{OnWatch: func(m *message, stream echopb.Echo_WatchServer) error {
			if m.GetText() == "late" {
				_ = stream.Send(m)
			}
			return status.Error(codes.NotFound, "gone")
		}}), kernel.Set("gateway.stream-header-wait", echotest.Patience))
		r.open("GET /v1/watch/early", nil, "Accept", "text/event-stream").expect(t, 404, `"code":5`)
		r.open("GET /v1/watch/late", nil, "Accept", "text/event-stream").expect(t, 200, "\n\ndata: {\"error\":{\"code\":5")
	})
}

func TestATwoWayStreamAnswersAsItReadsAndReportsABrokenMessage(t *testing.T) {
	eachWay(t, func(t *testing.T, start starter) {
		body, send := io.Pipe()
		defer send.Close()
		resp := start(t, backOptions(&echotest.Echo{})).open("POST /v1/chat", io.MultiReader(strings.NewReader(`{"text":"one"}`), body))
		lines := bufio.NewReader(resp.Body)
		first, _ := lines.ReadString('\n')
		_, _ = io.WriteString(send, "nonsense\n")
		if last, _ := lines.ReadString('\n'); !strings.Contains(first, "one") || !strings.Contains(last, `"code":3`) {
			t.Errorf("got %q, then %q", first, last)
		}
	})
}

func TestAStopTellsARESTStreamAndEndsItUnavailable(t *testing.T) {
	eachWay(t, func(t *testing.T, start starter) {
		r := start(t, backOptions(&echotest.Echo{OnWatch: func(m *message, stream echopb.Echo_WatchServer) error {
			_ = stream.Send(m)
			select {
			case <-grpcserver.Draining(stream.Context()):
				return stream.Send(&message{Text: "goodbye"})
			case <-stream.Context().Done():
				return nil
			}
		}}))
		resp := r.open("GET /v1/watch/hi", nil)
		stopped := r.front.Stop()
		text := resp.text()
		if told := strings.Contains(text, "goodbye"); !strings.Contains(text, `{"error":{"code":14`) || told != (r.front == r.back) {
			t.Errorf("got %s", text)
		}
		if err := <-stopped; err != nil {
			t.Error(err)
		}
	})
}

func TestAnyRemoteServerWillDoAndReadinessFollowsIt(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	plain := grpc.NewServer()
	defer plain.Stop()
	echopb.RegisterEchoServer(plain, &echotest.Echo{OnWatch: func(_ *message, stream echopb.Echo_WatchServer) error {
		<-stream.Context().Done()
		return nil
	}})
	go plain.Serve(listener) //nolint:errcheck // it is stopped below

	front := echotest.Start(t, frontOptions(kernel.Set("gateway.remote", listener.Addr().String()), kernel.Set("gateway.stream-header-wait", "10ms")))
	awaitReadiness := func(want bool) {
		for registry := front.Controller.Probes(); ; {
			changed := registry.Changed()
			if registry.Report(probes.Readiness).Passes() == want {
				return
			}
			echotest.Await(t, changed)
		}
	}
	awaitReadiness(true)
	r := newRest(t, front, nil)
	idle := r.open("GET /v1/watch/hi", nil)
	r.open("GET /v1/say/hi", nil).expect(t, 200, "hi")
	plain.Stop()
	idle.expect(t, 200, `"code":14`)
	awaitReadiness(false)
	r.open("GET /v1/say/hi", nil).expect(t, 503, `"code":14`)
}
