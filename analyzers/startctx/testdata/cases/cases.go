package cases

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os/exec"
	"time"

	"go.uber.org/fx"
	"golang.org/x/sync/errgroup"

	"github.com/keelson/keelson/analyzers/startctx/testdata/cases/lib"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/lifecycle/bridge"
)

type poller struct {
	ctx    context.Context
	cancel context.CancelFunc
	inner  *poller
	db     *sql.DB
}

func (p *poller) run(ctx context.Context) {
	for ctx.Err() == nil {
		time.Sleep(time.Second)
	}
}

func (p *poller) runStored() { p.run(p.ctx) }

func (p *poller) Keep(ctx context.Context) error {
	p.ctx, p.cancel = context.WithCancel(ctx) // want `startctx: the OnStart context is kept in p.ctx: it ends with the start's time limit`
	return nil
}

func (p *poller) Detach(ctx context.Context) error {
	p.ctx, p.cancel = context.WithCancel(context.WithoutCancel(ctx))
	go p.runStored()
	return nil
}

func (p *poller) spawn(ctx context.Context) {
	go p.run(ctx) // want `is used by a goroutine that outlives the hook.* SEE p.spawn\(ctx\)`
}

func tag(ctx context.Context) { fmt.Println(ctx.Value("tag")) }

func wrong(lc fx.Lifecycle, p *poller, srv *http.Server) {
	lc.Append(fx.StartHook(p.Keep))
	var saved context.Context
	lc.Append(fx.StartStopHook(func(ctx context.Context) {
		saved = ctx // want `kept in saved`
	}, func() { p.run(saved) }))
	lc.Append(fx.Hook{OnStart: func(ctx context.Context) error {
		p.spawn(ctx)
		ctx, p.cancel = context.WithCancel(ctx)
		go func() { // want `used by a goroutine`
			p.db.PingContext(ctx)
		}()
		local := &poller{ctx: ctx}
		go local.runStored()                                                // want `used by a goroutine`
		p.inner = local                                                     // want `kept in p.inner`
		srv.BaseContext = func(net.Listener) context.Context { return ctx } // want `kept in http.Server.BaseContext`
		lib.Watch(ctx)                                                      // want `goroutine that outlives the hook \(in lib.Watch\)`
		return nil
	}})
	lc.Append(fx.StartHook(func(ctx context.Context) {
		g, ctx := errgroup.WithContext(ctx)
		g.Go(func() error { return p.db.PingContext(ctx) }) // want `used by a goroutine`
	}))
	lc.Append(fx.StartHook(func(ctx context.Context) {
		began := make(chan struct{})
		go func() { // want `used by a goroutine`
			close(began)
			p.run(ctx)
		}()
		<-began
	}))
	lc.Append(fx.StartHook(func(ctx context.Context) error {
		return exec.CommandContext(ctx, "sidecar").Start() // want `is kept in a running command`
	}))
}

func safely(f func()) { go func() { f() }() }

func indirect(lc fx.Lifecycle, p *poller, mux *http.ServeMux) {
	lc.Append(fx.StartHook(func(ctx context.Context) {
		safely(func() { p.run(ctx) }) // want `used by a goroutine`
		safely(func() { tag(ctx) })
		mux.HandleFunc("/", func(http.ResponseWriter, *http.Request) { p.db.PingContext(ctx) }) // want `used by a goroutine`
		mux.HandleFunc("/", func(_ http.ResponseWriter, r *http.Request) { p.db.PingContext(r.Context()) })
	}))
}

var annotated = fx.Annotate(func() *poller { return &poller{} },
	fx.OnStart(func(ctx context.Context, p *poller) {
		go p.run(ctx) // want `used by a goroutine`
	}),
	fx.OnStop(func(ctx context.Context, p *poller) { go p.run(ctx) }),
)

func right(lc fx.Lifecycle, p *poller) {
	lc.Append(fx.StartHook(p.Detach))
	lc.Append(fx.Hook{OnStart: func(ctx context.Context) error {
		if err := p.db.PingContext(ctx); err != nil {
			return err
		}
		go tag(ctx)
		go lib.Tag(ctx)
		go slog.InfoContext(ctx, "started")
		go p.run(context.Background())
		return nil
	}})
	lc.Append(fx.StartHook(func(ctx context.Context) {
		ctx = context.WithoutCancel(ctx)
		go func() { p.run(ctx) }()
	}))
	lc.Append(fx.StartHook(func(ctx context.Context) error {
		g, ctx := errgroup.WithContext(ctx)
		g.Go(func() error { return p.db.PingContext(ctx) })
		return g.Wait()
	}))
	lc.Append(fx.StartHook(func(ctx context.Context) error {
		result := make(chan error, 1)
		go func() { result <- p.db.PingContext(ctx) }()
		select {
		case err := <-result:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}))
	lc.Append(fx.StartHook(func(ctx context.Context) error {
		cmd := exec.CommandContext(ctx, "migrate")
		if err := cmd.Start(); err != nil {
			return err
		}
		return cmd.Wait()
	}))
}

// Under these two, the context lasts until the service is stopped.
func generations(p *poller) []lifecycle.Service {
	return []lifecycle.Service{
		lifecycle.Hooks(func(ctx context.Context) error { go p.run(ctx); return nil }, nil),
		bridge.Service(func(lc fx.Lifecycle) error {
			lc.Append(fx.StartHook(func(ctx context.Context) { go p.run(ctx) }))
			return nil
		}),
	}
}

type budget struct{ start context.Context }

func (b *budget) deadline() (time.Time, bool) { return b.start.Deadline() }

func inspected(lc fx.Lifecycle, b *budget) {
	lc.Append(fx.StartHook(func(ctx context.Context) { b.start = ctx }))
}
