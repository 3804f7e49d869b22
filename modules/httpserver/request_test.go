package httpserver_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/keelson/keelson/modules/httpserver"
)

func TestEachProtocolIsSpoken(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		r := serve(t, p, routes{"GET /items/{id}": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Trailer", "Sum")
			w.WriteHeader(http.StatusEarlyHints)
			fmt.Fprint(w, r.PathValue("id"), " ", r.ProtoMajor == 2, " ", r.TLS != nil)
			w.Header().Set("Sum", "7")
		}})
		a := r.get("/items/a%20b")
		a.want(t, http.StatusOK, fmt.Sprint("a b ", p.multiplexed(), " ", r.scheme == "https"))
		if a.trailer.Get("Sum") != "7" {
			t.Errorf("got the trailers %v", a.trailer)
		}
		r.get("/debug/pprof/").want(t, http.StatusNotFound, "")
		r.do(http.MethodPut, "/items/1", nil).want(t, http.StatusMethodNotAllowed, "")
	})
}

func TestH2CIsOffUnlessAskedFor(t *testing.T) {
	t.Parallel()
	if a := serve(t, h2c, routes{"/": say("ok")}, func(r *rig) { r.config.H2C = false }).get("/"); a.err == nil {
		t.Errorf("got %v", a)
	}
}

func TestAPanicIsLoggedWithItsStackAndTheServerCarriesOn(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		r := serve(t, p, routes{
			"/": say("ok"),
			"/early": func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Set-Cookie", "half=done")
				panic("secret")
			},
			"/late": func(w http.ResponseWriter, _ *http.Request) {
				push(w, "half")
				panic("late")
			},
			"/exit":  func(http.ResponseWriter, *http.Request) { runtime.Goexit() },
			"/abort": func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		})
		a := r.get("/early")
		a.want(t, http.StatusInternalServerError, "")
		if strings.Contains(a.body, "secret") || a.header["Set-Cookie"] != nil {
			t.Errorf("the reply tells too much: %v, %v", a, a.header)
		}
		fields := r.logs.FilterMessage("a handler panicked").All()[0].ContextMap()
		if fields["panic"] != "secret" || fields["request_id"] != a.header.Get("X-Request-Id") || !strings.Contains(fmt.Sprint(fields["stack"]), "request_test.go") {
			t.Errorf("logged %v", fields)
		}
		for _, path := range []string{"/late", "/exit", "/abort"} {
			if a := r.do(http.MethodPost, path, nil); a.err == nil {
				t.Errorf("%s looks complete: %v", path, a)
			}
		}
		if r.logs.Len() != 3 {
			t.Errorf("want a line for each but the abort, got %v", r.logs.All())
		}
		r.get("/").want(t, http.StatusOK, "ok")
		check(t, r.stop())
	})
}

func TestABodyOverTheLimitGets413(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		r := serve(t, p, routes{"/": echo, "/mute": func(_ http.ResponseWriter, r *http.Request) { _, _ = io.ReadAll(r.Body) }},
			func(r *rig) { r.config.MaxRequestSize = 1024 })
		full := strings.Repeat("x", 1024)
		r.do(http.MethodPost, "/", strings.NewReader(full)).want(t, http.StatusOK, full)
		r.do(http.MethodPost, "/", unsized(full)).want(t, http.StatusOK, full)
		r.do(http.MethodPost, "/", strings.NewReader(full+"x")).want(t, http.StatusRequestEntityTooLarge, "limit of 1KiB")
		r.do(http.MethodPost, "/", unsized(full+"x")).want(t, http.StatusRequestEntityTooLarge, "")
		r.do(http.MethodPost, "/mute", unsized(full+"x")).want(t, http.StatusRequestEntityTooLarge, "limit of 1KiB")
	})
}

func TestTheDefaultLimitsRefuseARequestBeforeItsBodyIsSent(t *testing.T) {
	t.Parallel()
	r := serve(t, http1, routes{"/": echo})
	for _, expect := range []string{"", "Expect: 100-continue\r\n"} {
		r.dial("POST / HTTP/1.1\r\nHost: a\r\n"+expect+"Content-Length: 4194305\r\n\r\n").answer().want(t, http.StatusRequestEntityTooLarge, "4MiB")
	}
	r.dial("GET / HTTP/1.1\r\nHost: a\r\nX: "+strings.Repeat("x", 70<<10)+"\r\n\r\n").answer().want(t, http.StatusRequestHeaderFieldsTooLarge, "")
}

const short = 100 * time.Millisecond

func TestClientsThatFallSilentAreDropped(t *testing.T) {
	t.Parallel()
	const post = " HTTP/1.1\r\nHost: a\r\nContent-Length: 10\r\n\r\nhalf"
	header := func(r *rig) { r.config.HeaderTimeout = short }
	read := func(r *rig) { r.config.ReadTimeout = short }
	for name, c := range map[string]struct {
		sent, want string
		timeout    func(*rig)
	}{
		"at once":                  {"", "", header},
		"in the header":            {"GET / HTTP/1.1\r\n", "", header},
		"in the body":              {"POST /" + post, "HTTP/1.1 408", read},
		"in a body left unread":    {"POST /ignore" + post, "HTTP/1.1 200", read},
		"in a body before a flush": {"POST /flush" + post, "HTTP/1.1 200", read},
		"between requests":         {"GET / HTTP/1.1\r\nHost: a\r\n\r\n", "HTTP/1.1 200", func(r *rig) { r.config.IdleTimeout = short }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := serve(t, http1, routes{"/": echo, "/ignore": say("ok"), "/flush": func(w http.ResponseWriter, _ *http.Request) { push(w, "ok") }},
				func(r *rig) { r.config.HeaderTimeout, r.config.ReadTimeout = time.Hour, time.Hour }, c.timeout)
			if got, err := io.ReadAll(r.dial(c.sent).Reader); err != nil || !strings.HasPrefix(string(got), c.want) {
				t.Errorf("read %q, %v; want %q and the end", got, err, c.want)
			}
		})
	}
}

func TestAStalledBodyGets408(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		body, sender := io.Pipe()
		defer sender.Close()
		serve(t, p, routes{"/": echo}, func(r *rig) { r.config.ReadTimeout = short }).do(http.MethodPost, "/", body).want(t, http.StatusRequestTimeout, "")
	})
}

func TestAClientThatStopsReadingIsDropped(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		ended := make(chan error, 1)
		r := serve(t, p, routes{"/": func(w http.ResponseWriter, _ *http.Request) {
			_, err := w.Write(make([]byte, 64<<20))
			ended <- err
		}}, func(r *rig) { r.config.WriteTimeout = 5 * short })
		r.open(http.MethodGet, "/", nil)
		if receive(t, ended) == nil {
			t.Error("the write succeeded")
		}
	})
}

func TestTimeoutsDoNotCutStreams(t *testing.T) {
	const timeout = time.Second // which the handshake and each write must meet
	eachProtocol(t, func(t *testing.T, p protocol) {
		outlast := func() { time.Sleep(timeout + short) }
		r := serve(t, p, routes{
			"/down": func(w http.ResponseWriter, r *http.Request) {
				push(w, "first")
				outlast()
				push(w, fmt.Sprint(r.Context().Err()))
			},
			"/slow": func(w http.ResponseWriter, r *http.Request) {
				_, _ = r.Body.Read(make([]byte, 1))
				outlast()
				echo(w, r)
			},
			"/duplex": func(w http.ResponseWriter, r *http.Request) {
				if r.ProtoMajor == 1 {
					check(t, http.NewResponseController(w).EnableFullDuplex())
				}
				push(w, "first")
				echo(w, r)
			},
			"/own": func(w http.ResponseWriter, r *http.Request) {
				c := http.NewResponseController(w)
				check(t, errors.Join(c.SetReadDeadline(time.Time{}), c.SetWriteDeadline(time.Time{})))
				echo(w, r)
			},
		}, func(r *rig) {
			c := &r.config
			c.HeaderTimeout, c.ReadTimeout, c.WriteTimeout, c.IdleTimeout = timeout, timeout, timeout, timeout
		})
		late := func() io.Reader {
			body, sender := io.Pipe()
			go func() {
				outlast()
				fmt.Fprint(sender, "late")
				sender.Close()
			}()
			return body
		}
		large := strings.Repeat("x", 64<<10)
		for want, got := range map[string]<-chan answer{
			"first\n<nil>": later(func() answer { return r.do(http.MethodPost, "/down", strings.NewReader("unread")) }),
			large:          later(func() answer { return r.do(http.MethodPost, "/slow", strings.NewReader("-"+large)) }),
			"first\nlate":  later(func() answer { return r.do(http.MethodPost, "/duplex", late()) }),
			"late":         later(func() answer { return r.do(http.MethodPost, "/own", late()) }),
		} {
			receive(t, got).want(t, http.StatusOK, want)
		}
	})
}

func TestAClientThatLeavesCancelsItsHandler(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		cancelled := make(chan bool, 1)
		r := serve(t, p, routes{"/": func(w http.ResponseWriter, r *http.Request) {
			gone := w.(interface{ CloseNotify() <-chan bool }).CloseNotify()
			push(w, "hello")
			<-r.Context().Done()
			cancelled <- <-gone
		}})
		reply, err := r.transport.RoundTrip(r.request(http.MethodGet, "/", nil))
		check(t, err)
		reply.Body.Close()
		receive(t, cancelled)
	})
}

func TestFilesAreServedWholeAndByRange(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		dir, content := t.TempDir(), strings.Repeat("0123456789abcdef", 32<<10) // two whole pieces
		check(t, os.WriteFile(filepath.Join(dir, "file"), []byte(content), 0o600))
		r := serve(t, p, routes{"/": http.FileServer(http.Dir(dir)).ServeHTTP})
		r.get("/file").want(t, http.StatusOK, content)
		req := r.request(http.MethodGet, "/file", nil)
		req.Header.Set("Range", "bytes=5-300004")
		if a := send(r.transport, req); a.err != nil || a.body != content[5:300005] {
			t.Errorf("got %v", a)
		}
	})
}

func TestUploadedFilesAreRemoved(t *testing.T) {
	t.Parallel()
	r := newRig(t, http1, routes{"/": func(w http.ResponseWriter, r *http.Request) {
		check(t, r.ParseMultipartForm(0))
		file, _, err := r.FormFile("upload")
		check(t, err)
		defer file.Close()
		fmt.Fprint(w, file.(*os.File).Name())
	}})
	check(t, r.Use(func(next http.Handler) http.Handler { return http.TimeoutHandler(next, patience, "") }))
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	part, _ := form.CreateFormFile("upload", "name")
	fmt.Fprint(part, "content")
	form.Close()
	req := r.start().request(http.MethodPost, "/", &body)
	req.Header.Set("Content-Type", form.FormDataContentType())
	a := send(r.transport, req)
	a.want(t, http.StatusOK, "multipart-")
	if _, err := os.Stat(a.body); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the file is still there: %v", err)
	}
}

func TestARequestIDIsOnTheReplyTheContextAndTheLog(t *testing.T) {
	t.Parallel()
	r := serve(t, http1, routes{"/": func(w http.ResponseWriter, r *http.Request) {
		httpserver.Logger(r.Context()).Info("working")
		fmt.Fprint(w, httpserver.RequestID(r.Context()))
	}})
	seen := map[string]bool{}
	for sent, kept := range map[string]bool{"": false, "Root=1-5f/a_b": true, "two words": false, "<b>": false, "é": false, strings.Repeat("a", 129): false} {
		req := r.request(http.MethodGet, "/", nil)
		req.Header.Set("X-Request-Id", sent)
		a := send(r.transport, req)
		id, logged := a.header.Get("X-Request-Id"), r.logs.TakeAll()
		if fresh := regexp.MustCompile(`^[0-9a-f]{32}$`).MatchString(id); kept && id != sent || !kept && !fresh || seen[id] {
			t.Errorf("sent %q, got %q", sent, id)
		}
		seen[id] = true
		if a.body != id || len(logged) != 1 || logged[0].ContextMap()["request_id"] != id {
			t.Errorf("the reply has %q, the context %q and the log %v", id, a.body, logged)
		}
	}
}

// net/http reads such a body itself, and then takes a read deadline for a client that has left.
func TestABodyThatIsLeftUnreadDoesNotHoldASlowReaderToTheReadTimeout(t *testing.T) {
	eachProtocol(t, func(t *testing.T, p protocol) {
		const size, timeout = 32 << 20, 500 * time.Millisecond
		ended := make(chan error, 1)
		r := serve(t, p, routes{"/": func(w http.ResponseWriter, r *http.Request) {
			_, err := w.Write(make([]byte, size))
			ended <- errors.Join(err, r.Context().Err())
		}}, func(r *rig) { r.config.ReadTimeout = timeout })
		reply := r.open(http.MethodPost, "/", strings.NewReader("unread"))
		time.Sleep(2 * timeout)
		n, err := io.Copy(io.Discard, reply)
		if err := errors.Join(err, receive(t, ended)); n != size || err != nil {
			t.Errorf("after %d bytes: %v", n, err)
		}
	})
}
