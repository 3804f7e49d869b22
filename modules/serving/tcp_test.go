package serving_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/tlstest"
	"github.com/keelson/keelson/modules/serving"
)

// lines is a TCP server that answers each line with a line.
type lines struct {
	*serving.Listener
	logs   *observer.ObservedLogs
	answer func(ctx context.Context, conn net.Conn, line string) string
}

func newLines(live *config.Live[serving.Config], answer func(context.Context, net.Conn, string) string) *lines {
	core, logs := observer.New(zap.InfoLevel)
	return &lines{newListener(live, serving.Options{Logger: zap.New(core)}), logs, answer}
}

func fixed(adjust func(*serving.Config)) *config.Live[serving.Config] {
	cfg := serving.DefaultConfig("lines")
	if adjust != nil {
		adjust(&cfg)
	}
	return config.Fixed(cfg)
}

func (l *lines) Run(ctx context.Context, ready func()) error {
	return l.RunTCP(ctx, ready, func(ctx context.Context, conn net.Conn) error {
		for input := bufio.NewScanner(conn); input.Scan(); {
			fmt.Fprintln(conn, l.answer(ctx, conn, input.Text()))
		}
		return nil
	})
}

type client struct {
	net.Conn
	t     *testing.T
	input *bufio.Reader
}

func connect(t *testing.T, addr net.Addr) client {
	t.Helper()
	conn, err := net.Dial(addr.Network(), addr.String())
	check(t, err)
	check(t, conn.SetDeadline(time.Now().Add(30*time.Second)))
	t.Cleanup(func() { conn.Close() })
	return client{conn, t, bufio.NewReader(conn)}
}

func (c client) want(line, answer string) client {
	c.t.Helper()
	fmt.Fprintln(c, line)
	if got, err := c.input.ReadString('\n'); got != answer+"\n" {
		c.t.Errorf("sent %q, and got %q, %v; want %q", line, got, err, answer)
	}
	return c
}

// store is a dependency that the server's calls use through a handle.
type store struct{ value lifecycle.Handle[string] }

func (s *store) Run(ctx context.Context, ready func()) error {
	s.value.Publish(ctx, "stored")
	ready()
	<-ctx.Done()
	return s.value.Withdraw(lifecycle.StopContext(ctx))
}

func (s *store) read(ctx context.Context, _ net.Conn, _ string) (answer string) {
	if err := s.value.Use(ctx, func(value string) error { answer = value; return ctx.Err() }); err != nil {
		return err.Error()
	}
	return answer
}

func TestACallOutlivesRestartsWithItsHandlesAndAStopWaitsForIt(t *testing.T) {
	for _, state := range []lifecycle.State{lifecycle.Up, lifecycle.Waiting} {
		t.Run("the stop finds it "+state.String(), func(t *testing.T) {
			db := &store{}
			server := newLines(fixed(nil), db.read)
			c := register(t, server, longBackoff, lifecycle.InPhase(lifecycle.Ingress))
			check(t, errors.Join(c.Register("store", db, lifecycle.Provides(&db.value)), c.Start(t.Context())))
			old := connect(t, server.Addr()).want("", "stored")
			for range 3 {
				check(t, c.Restart(t.Context(), "web"))
				connect(t, server.Addr()).want("", "stored").Close()
				old.want("", "stored")
			}
			if state == lifecycle.Waiting {
				check(t, c.Fail("web", errors.New("a drill")))
				eventually(t, "it waits", func() bool { return !server.Running() })
			}
			stopped := lifecycle.Go(func() error { return c.Stop(context.Background()) })
			eventually(t, "the socket is closed", web{server.Listener}.closed)
			old.want("", "stored").Close()
			check(t, <-stopped)
			if server.logs.Len() > 0 {
				t.Errorf("logged %v", server.logs.All())
			}
		})
	}
}

func TestACallIsCutAtTheStopLimitAfterARestart(t *testing.T) {
	t.Parallel()
	deadlines := make(chan time.Duration, 1)
	server := newLines(fixed(nil), func(ctx context.Context, _ net.Conn, line string) string {
		if deadline, known := serving.DrainDeadline(ctx); known {
			deadlines <- time.Until(deadline)
		}
		return line
	})
	c := start(t, server, lifecycle.StopTimeout(5*time.Second))
	old := connect(t, server.Addr()).want("a", "a")
	check(t, c.Restart(t.Context(), "web"))
	old.want("b", "b")
	if _, err := old.input.ReadByte(); !errors.Is(err, io.EOF) || <-deadlines > 5*time.Second {
		t.Errorf("got %v", err)
	}
	eventually(t, "the cut is logged", func() bool { return server.logs.FilterMessageSnippet("ran out of time").Len() == 1 })
	check(t, c.Stop(t.Context()))
}

func TestAConnectionHasTLSAnIDAndItsOwnPanics(t *testing.T) {
	authority := tlstest.New(t)
	pair := authority.Issue("server")
	server := newLines(fixed(func(c *serving.Config) { c.TLS = serving.TLS{CertFile: pair.CertFile, KeyFile: pair.KeyFile} }),
		func(ctx context.Context, conn net.Conn, line string) string {
			if line == "panic" {
				panic("on purpose")
			}
			return fmt.Sprint(conn.(*tls.Conn).ConnectionState().HandshakeComplete, len(serving.RequestID(ctx)))
		})
	c := start(t, server)
	secure := func() client {
		trust := authority.Client()
		trust.ServerName = "localhost"
		conn := tls.Client(connect(t, server.Addr()), trust)
		return client{conn, t, bufio.NewReader(conn)}
	}
	connect(t, server.Addr()) // it never shakes hands, and must not hold up the stop
	broken := secure()
	fmt.Fprintln(broken, "panic")
	if _, err := broken.input.ReadByte(); !errors.Is(err, io.EOF) {
		t.Errorf("got %v", err)
	}
	secure().want("", "true 32").Close()
	check(t, c.Stop(t.Context()))
	if logs := server.logs.All(); len(logs) != 1 || !strings.Contains(fmt.Sprint(logs[0].ContextMap()["stack"]), "tcp_test.go") {
		t.Errorf("logged %v", logs)
	}
}
