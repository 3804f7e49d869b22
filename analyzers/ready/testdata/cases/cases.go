package cases

import (
	"context"
	"errors"
	"net/http"
	"os"

	"go.uber.org/fx"
	"golang.org/x/sync/errgroup"

	"github.com/keelson/keelson/analyzers/ready/testdata/cases/lib"
	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
)

type waits struct{}

func (waits) Run(ctx context.Context, ready func()) error { // want `ready: this service never calls ready: it stays starting`
	<-ctx.Done()
	return nil
}

type selects struct{ jobs <-chan int }

func (s selects) Run(ctx context.Context, _ func()) error { // want `never calls ready`
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-s.jobs:
		}
	}
}

type serves struct{}

func (serves) Run(context.Context, func()) error { // want `never calls ready`
	return http.ListenAndServe("", nil)
}

type grouped struct{ g *errgroup.Group }

func (s *grouped) Run(ctx context.Context, ready func()) error { // want `never calls ready`
	if s.g == nil {
		return errors.New("no group")
	}
	s.g.Go(func() error { <-ctx.Done(); return nil })
	return s.g.Wait()
}

type calls struct{}

func (calls) Run(ctx context.Context, up func()) error {
	go func() { up() }()
	<-ctx.Done()
	return nil
}

type passesOn struct{ inner lifecycle.Service }

func (p passesOn) Run(ctx context.Context, ready func()) error { return p.inner.Run(ctx, ready) }

type forgotTask struct{}

func (forgotTask) Run(context.Context, func()) error { return nil } // want `never calls ready`

type task struct{}

func (task) Run(context.Context, func()) error { return nil }

type ownTask struct{}

func (ownTask) LifecycleOptions() []lifecycle.Option { return []lifecycle.Option{lifecycle.Task()} }
func (ownTask) Run(context.Context, func()) error    { return nil }

func newOwnTask() ownTask { return ownTask{} }

func register(c *lifecycle.Controller, unknown ...lifecycle.Option) fx.Option {
	c.Register("forgot", forgotTask{})
	c.Register("task", task{}, lifecycle.Task())
	c.Register("literal", lifecycle.Func(func(ctx context.Context, ready func()) error { // want `never calls ready`
		return os.Remove("lock")
	}))
	c.Register("literal task", lifecycle.Func(func(context.Context, func()) error { return nil }), lifecycle.Task())
	c.Register("unknown", lifecycle.Func(func(context.Context, func()) error { return nil }), unknown...)
	c.Register("fails", lifecycle.Func(func(context.Context, func()) error { return errors.New("unsupported") }))
	c.Register("worker", lifecycle.Worker(func(ctx context.Context) error { <-ctx.Done(); return nil }))
	return fx.Options(
		kernel.Service("own", newOwnTask),
		kernel.Service("migrate", lib.NewMigration, lifecycle.Task()),
		kernel.Service("seed", lib.NewSeed),
		kernel.Service("forgot", lib.NewMigration), // want `never calls ready`
	)
}
