package cases

import (
	"context"
	"crypto/tls"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/keelson/keelson/lifecycle"
)

type storedHTTP struct{ srv *http.Server }

func newStoredHTTP() *storedHTTP {
	srv := &http.Server{Addr: ":80"}
	return &storedHTTP{srv: srv}
}

func (s *storedHTTP) Run(ctx context.Context, ready func()) error {
	context.AfterFunc(ctx, func() { s.srv.Shutdown(context.Background()) })
	ready()
	return s.srv.ListenAndServe() // want `singleuse: ListenAndServe uses up the HTTP server s.srv, .*ErrServerClosed; build it in each generation.* SEE srv := &http.Server`
}

type localHTTP struct{ handler http.Handler }

func (s *localHTTP) Run(ctx context.Context, ready func()) error {
	srv := &http.Server{Handler: s.handler}
	context.AfterFunc(ctx, func() { srv.Shutdown(context.Background()) })
	ready()
	return srv.ListenAndServe()
}

type neverShutDown struct{ srv *http.Server }

func (s *neverShutDown) Run(ctx context.Context, ready func()) error {
	ln, err := net.Listen("tcp", ":80")
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { ln.Close() })
	ready()
	return s.srv.Serve(ln)
}

type storedGRPC struct{ srv *grpc.Server }

func newStoredGRPC() *storedGRPC { return &storedGRPC{srv: grpc.NewServer()} }

func (s *storedGRPC) Run(ctx context.Context, ready func()) error {
	ln, err := net.Listen("tcp", ":80")
	if err != nil {
		return err
	}
	defer ln.Close()
	g, ctx := errgroup.WithContext(ctx)
	g.Go(func() error {
		<-ctx.Done()
		s.srv.GracefulStop()
		return nil
	})
	g.Go(func() error { return s.srv.Serve(ln) }) // want `Serve uses up the gRPC server s.srv.* SEE .*grpc.NewServer`
	ready()
	return g.Wait()
}

type rebuiltGRPC struct{ srv *grpc.Server }

func (s *rebuiltGRPC) Run(ctx context.Context, ready func()) error {
	s.srv = grpc.NewServer()
	defer s.srv.Stop()
	ready()
	<-ctx.Done()
	return nil
}

type storedNATS struct{ ns *server.Server }

func (s *storedNATS) Run(ctx context.Context, ready func()) error {
	defer s.ns.Shutdown()
	go s.ns.Start() // want `Start uses up the NATS server s.ns.* SEE type storedNATS`
	ready()
	<-ctx.Done()
	return nil
}

type localNATS struct{ opts *server.Options }

func (s *localNATS) Run(ctx context.Context, ready func()) error {
	ns, err := server.NewServer(s.opts.Clone())
	if err != nil {
		return err
	}
	ns.Start()
	defer ns.Shutdown()
	ready()
	<-ctx.Done()
	return nil
}

type listeners struct {
	served, wrapped, accepted net.Listener
	closed                    *net.TCPListener
	all                       []net.Listener
}

func (l *listeners) Run(ctx context.Context, ready func()) error {
	ready()
	go (&http.Server{}).Serve(l.served)                 // want `Serve uses up the listener l.served`
	go http.Serve(tls.NewListener(l.wrapped, nil), nil) // want `Serve uses up the listener l.wrapped`
	defer l.closed.Close()                              // want `Close uses up the listener l.closed`
	for _, ln := range l.all {
		defer ln.Close() // want `the listener l.all\[i\]`
	}
	conn, err := l.accepted.Accept()
	if err != nil {
		return err
	}
	return conn.Close()
}

type keptListener struct{ net.Listener }

func (keptListener) Close() error { return nil }

type keepsListening struct{ ln, kept net.Listener }

func newKeepsListening(ln net.Listener) *keepsListening {
	return &keepsListening{ln: ln, kept: keptListener{ln}}
}

func (k *keepsListening) Run(ctx context.Context, ready func()) error {
	ready()
	go http.Serve(k.kept, nil)
	return http.Serve(keptListener{k.ln}, nil)
}

type closer struct {
	conn   net.Conn
	tcp    *net.TCPConn
	db     *sql.DB
	nc     *nats.Conn
	client *grpc.ClientConn
	file   *os.File
	tick   *time.Ticker
}

func (c *closer) Run(ctx context.Context, ready func()) error {
	ready()
	if c.conn != nil {
		defer c.conn.Close() // want `the connection c.conn`
	}
	defer c.tcp.Close()    // want `the connection c.tcp,`
	defer c.db.Close()     // want `the connection c.db`
	defer c.nc.Drain()     // want `the connection c.nc`
	defer c.client.Close() // want `the connection c.client`
	defer c.tick.Stop()    // want `the ticker c.tick`
	return c.file.Close()  // want `the file c.file`
}

type borrower struct {
	db   *sql.DB
	path string
	tick *time.Ticker
}

func (b *borrower) Run(ctx context.Context, ready func()) error {
	conn, err := b.db.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	b.tick.Reset(time.Second)
	defer b.tick.Stop()
	file, err := os.Open(b.path)
	if err != nil {
		return err
	}
	ready()
	return file.Close()
}

type producer struct{ out chan int }

func newProducer() *producer { return &producer{out: make(chan int)} }

func (p *producer) Run(ctx context.Context, ready func()) error {
	defer close(p.out) // want `close uses up the channel p.out.*panics.* SEE .*make\(chan int\)`
	ready()
	return nil
}

type closesOnce struct {
	once       sync.Once
	began      bool
	runs       atomic.Int32
	a, b, c, d chan struct{}
}

func (c *closesOnce) Run(ctx context.Context, ready func()) error {
	c.once.Do(func() { close(c.a) })
	if !c.began {
		c.began = true
		close(c.b)
	}
	if c.runs.Add(1) == 1 {
		close(c.c)
	}
	select {
	case <-c.d:
	default:
		close(c.d)
	}
	own := make(chan int)
	defer close(own)
	ready()
	return nil
}

type stopsOnce struct {
	once, told    sync.Once
	quit, stopped chan struct{}
}

func (s *stopsOnce) work(tick <-chan struct{}) {
	for {
		select {
		case <-s.quit:
			return
		case <-tick:
		}
	}
}

func (s *stopsOnce) Run(ctx context.Context, ready func()) error {
	go s.work(nil)
	ready()
	<-ctx.Done()
	s.once.Do(func() { close(s.quit) })    // want `the channel s.quit.*it is still closed`
	s.told.Do(func() { close(s.stopped) }) // only others wait on it
	return nil
}

type stopsOnceEachRun struct {
	once sync.Once
	quit chan struct{}
}

func (s *stopsOnceEachRun) Run(ctx context.Context, ready func()) error {
	s.once, s.quit = sync.Once{}, make(chan struct{})
	context.AfterFunc(ctx, func() { s.once.Do(func() { close(s.quit) }) })
	ready()
	<-s.quit
	return nil
}

type startsOnce struct{ once, second, third sync.Once }

func (s *startsOnce) loop(ctx context.Context) { <-ctx.Done() }

func (s *startsOnce) start() { s.third.Do(func() { go fmt.Println() }) } // want `the sync.Once s.third`

func (s *startsOnce) Run(ctx context.Context, ready func()) error {
	s.once.Do(func() { go s.loop(ctx) }) // want `Do uses up the sync.Once s.once.*skipped`
	s.start()
	s.second.Do(ready) // want `the sync.Once s.second`
	<-ctx.Done()
	return nil
}

type preparesOnce struct {
	once, janitor sync.Once
	table         map[string]int
}

func (p *preparesOnce) lookup() { p.janitor.Do(func() { go fmt.Println() }) }

func (p *preparesOnce) Run(ctx context.Context, ready func()) error {
	p.once.Do(func() { p.table = map[string]int{} })
	p.lookup()
	var local sync.Once
	local.Do(ready)
	return nil
}

type storedContext struct {
	ctx    context.Context
	cancel func()
}

func newStoredContext() *storedContext {
	s := &storedContext{}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

func (s *storedContext) Run(ctx context.Context, ready func()) error {
	defer s.cancel() // want `the cancel function s.cancel.* SEE .*WithCancel`
	ready()
	return nil
}

type derivedContext struct {
	ctx    context.Context
	cancel context.CancelFunc
}

func (d *derivedContext) Run(ctx context.Context, ready func()) error {
	d.ctx, d.cancel = context.WithCancel(ctx)
	defer d.cancel()
	ready()
	return nil
}

func capturedContexts() []lifecycle.Service {
	work, cancel := context.WithCancel(context.Background())
	_, stopProgram := context.WithCancel(context.Background())
	return []lifecycle.Service{
		lifecycle.Worker(func(ctx context.Context) error {
			context.AfterFunc(ctx, cancel) // want `the cancel function cancel`
			<-work.Done()
			return nil
		}),
		lifecycle.Worker(func(context.Context) error {
			stopProgram()
			return nil
		}),
	}
}

type storedCommand struct{ cmd *exec.Cmd }

func (s storedCommand) Run(ctx context.Context, ready func()) error {
	if err := s.cmd.Start(); err != nil { // want `Start uses up the command s.cmd`
		return err
	}
	ready()
	return s.cmd.Wait()
}

type copiedCommand struct{ cmd *exec.Cmd }

func (c copiedCommand) Run(ctx context.Context, ready func()) error {
	c.cmd = exec.CommandContext(ctx, c.cmd.Path)
	ready()
	return c.cmd.Run()
}

type registers struct {
	reg   prometheus.Registerer
	count prometheus.Counter
}

func (r *registers) Run(ctx context.Context, ready func()) error {
	r.reg.MustRegister(r.count)                           // want `MustRegister registers collectors with r.reg in each generation`
	prometheus.MustRegister(r.count)                      // want `with prometheus.DefaultRegisterer`
	promauto.NewCounter(prometheus.CounterOpts{})         // want `promauto.NewCounter registers`
	promauto.With(r.reg).NewGauge(prometheus.GaugeOpts{}) // want `NewGauge registers collectors with r.reg`
	ready()
	return r.reg.Register(r.count) // want `Register registers`
}

type registersSafely struct {
	reg   *prometheus.Registry
	once  sync.Once
	count prometheus.Counter
}

func (r *registersSafely) Run(ctx context.Context, ready func()) error {
	prometheus.NewRegistry().MustRegister(r.count)
	promauto.With(nil).NewGauge(prometheus.GaugeOpts{})
	r.once.Do(func() { r.reg.MustRegister(r.count) })
	ready()
	if err := r.reg.Register(r.count); !errors.As(err, new(prometheus.AlreadyRegisteredError)) {
		return err
	}
	return nil
}

type unregisters struct {
	reg   *prometheus.Registry
	count prometheus.Counter
}

func (u *unregisters) Run(ctx context.Context, ready func()) error {
	u.reg.MustRegister(u.count)
	defer u.reg.Unregister(u.count)
	ready()
	return nil
}
