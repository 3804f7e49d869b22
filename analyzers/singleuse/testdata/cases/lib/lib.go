package lib

import (
	"context"
	"io"
	"net"
	"net/http"

	"github.com/keelson/keelson/lifecycle"
)

func Serve(ctx context.Context, srv *http.Server) error {
	context.AfterFunc(ctx, func() { srv.Close() })
	return srv.ListenAndServe()
}

func Release(c io.Closer) { c.Close() }

type Web struct{ srv *http.Server }

func NewWeb() *Web          { return &Web{srv: &http.Server{}} }
func (w *Web) Reset()       { w.srv = &http.Server{} }
func (w *Web) Serve() error { return w.srv.ListenAndServe() }

type Session struct{ conn net.Conn }

func Wrap(conn net.Conn) *Session { return &Session{conn} }
func (s *Session) End()           { s.conn.Close() }

// Stream cannot be started twice.
//
//keelson:singleuse
type Stream struct{}

func (*Stream) Start()       {}
func (*Stream) Close()       {}
func (*Stream) Name() string { return "" }

//keelson:singleuse Consume
type Job struct{}

func (*Job) Consume() {}
func (*Job) Close()   {}

func Once() []lifecycle.Option { return []lifecycle.Option{lifecycle.NoRestart()} }
