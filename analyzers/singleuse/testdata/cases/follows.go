package cases

import (
	"context"
	"io"
	"net"
	"net/http"
	"os"

	"github.com/keelson/keelson/analyzers/singleuse/testdata/cases/lib"
	"github.com/keelson/keelson/lifecycle"
)

type embedded struct{ *http.Server }

func (e *embedded) Run(ctx context.Context, ready func()) error {
	ready()
	return e.ListenAndServe() // want `the HTTP server e.Server`
}

type deps struct{ net struct{ ln net.Listener } }

type nested struct{ deps *deps }

func (n *nested) listener() net.Listener { return n.deps.net.ln }

func (n *nested) Run(ctx context.Context, ready func()) error {
	alias := n.listener()
	other := alias
	ready()
	defer func() { other.Close() }() // want `the listener n.deps.net.ln`
	return nil
}

type nestedRebuilt struct{ deps *deps }

func (n *nestedRebuilt) reset() { n.deps = &deps{} }

func (n *nestedRebuilt) Run(ctx context.Context, ready func()) error {
	n.reset()
	ready()
	return n.deps.net.ln.Close()
}

type lazy struct{ srv *http.Server }

func (l *lazy) Run(ctx context.Context, ready func()) error {
	if l.srv == nil {
		l.srv = &http.Server{}
	}
	ready()
	return l.srv.ListenAndServe() // want `the HTTP server l.srv`
}

type lazyCleared struct{ srv *http.Server }

func (l *lazyCleared) Run(ctx context.Context, ready func()) error {
	if l.srv == nil {
		l.srv = &http.Server{}
	}
	defer func() { l.srv = nil }()
	ready()
	return l.srv.ListenAndServe()
}

type reusable struct{}

func (reusable) Close() error { return nil }

type behindInterface struct {
	srv                     interface{ ListenAndServe() error }
	file, harmless, unknown io.Closer
	stop                    func() error
}

func newBehindInterface(file io.Closer, conn net.Conn) *behindInterface {
	return &behindInterface{srv: &http.Server{}, file: file, harmless: reusable{}, stop: conn.Close}
}

func buildBehindInterface(f *os.File) *behindInterface { return newBehindInterface(f, nil) }

func (b *behindInterface) Run(ctx context.Context, ready func()) error {
	defer b.file.Close() // want `the file b.file`
	defer b.harmless.Close()
	defer b.unknown.Close()
	defer b.stop() // want `the connection b.stop`
	ready()
	return b.srv.ListenAndServe() // want `the HTTP server b.srv`
}

func closeQuietly(c io.Closer) { _ = c.Close() }

func reopen(file **os.File) { *file, _ = os.Open("f") }

type session struct{ conn net.Conn }

func newSession(conn net.Conn) *session { return &session{conn: conn} }

func (s *session) end() { s.conn.Close() } // want `the connection h.conn`

type helped struct {
	file, reopened *os.File
	conn           net.Conn
}

func (h *helped) Run(ctx context.Context, ready func()) error {
	defer closeQuietly(h.file) // want `the file h.file`
	reopen(&h.reopened)
	defer closeQuietly(h.reopened)
	own, _ := net.Dial("tcp", "")
	defer closeQuietly(own)
	newSession(own).end()
	newSession(h.conn).end()
	ready()
	return nil
}

type acrossPackages struct {
	srv      *http.Server
	file     *os.File
	web      *lib.Web
	conn     net.Conn
	stream   *lib.Stream
	observed *lib.Stream
	job      *lib.Job
	peeked   *lib.Job
}

func (a *acrossPackages) Run(ctx context.Context, ready func()) error {
	ready()
	defer lib.Release(a.file) // want `the file a.file`
	go a.web.Serve()          // want `ListenAndServe \(in lib.Web.Serve\) uses up the HTTP server a.web.srv`
	go lib.NewWeb().Serve()
	lib.Wrap(a.conn).End() // want `the connection a.conn`

	a.stream.Start() // want `Start uses up the single-use value a.stream`
	defer a.stream.Close()
	a.observed.Name()
	new(lib.Stream).Start()
	a.job.Consume() // want `Consume uses up the single-use value a.job`
	a.peeked.Close()

	go lib.Serve(ctx, &http.Server{})
	return lib.Serve(ctx, a.srv) // want `\(in lib.Serve\) uses up the HTTP server a.srv`
}

type resetsAcrossPackages struct{ web *lib.Web }

func (r *resetsAcrossPackages) Run(ctx context.Context, ready func()) error {
	r.web.Reset()
	ready()
	return r.web.Serve()
}

//keelson:singleuse
type markedService struct{}

func (m *markedService) Run(ctx context.Context, ready func()) error { // want `Run uses up the single-use value m,`
	ready()
	return nil
}

// generation is built afresh for each run of outer, so its fields do not outlive one.
type generation struct{ srv *http.Server }

func (g *generation) Run(ctx context.Context, ready func()) error {
	ready()
	return g.srv.ListenAndServe()
}

type outer struct{}

func (outer) Run(ctx context.Context, ready func()) error {
	return (&generation{srv: &http.Server{}}).Run(ctx, ready)
}

type pool struct{ conns []net.Conn }

func (p *pool) add(c net.Conn) { p.conns = append(p.conns, c) }

func (p *pool) Run(ctx context.Context, ready func()) error {
	ready()
	for _, c := range p.conns {
		c.Close()
	}
	return nil
}

type builtByOther struct {
	builder interface{ Build(*builtByOther) }
	srv     *http.Server
}

func (b *builtByOther) Run(ctx context.Context, ready func()) error {
	b.builder.Build(b)
	ready()
	return b.srv.ListenAndServe()
}

type polls struct{ events chan int }

func (p *polls) Run(ctx context.Context, ready func()) error {
	ready()
	for {
		select {
		case <-ctx.Done():
			close(p.events) // want `the channel p.events`
			return nil
		default:
		}
	}
}

func closeAll(closers ...io.Closer) {
	for _, c := range closers {
		c.Close()
	}
}

type lists struct {
	a, b     *os.File
	harmless reusable
	redialed [2]net.Conn
}

func (l *lists) Run(ctx context.Context, ready func()) error {
	ready()
	defer closeAll(l.harmless, l.a) // want `the file l.a`
	for _, c := range []io.Closer{&l.harmless, l.b} {
		defer c.Close() // want `the file l.b`
	}
	for i := range l.redialed {
		l.redialed[i], _ = net.Dial("tcp", "")
		defer l.redialed[i].Close()
	}
	return nil
}

type closesAtTheEnd struct{ file *os.File }

func (c *closesAtTheEnd) Run(ctx context.Context, ready func()) error {
	ready()
	<-ctx.Done()
	select {
	case <-lifecycle.ProgramStopping(ctx):
		return c.file.Close()
	default:
		return nil
	}
}
