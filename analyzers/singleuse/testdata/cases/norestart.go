package cases

import (
	"context"
	"os"

	"go.uber.org/fx"

	"github.com/keelson/keelson/analyzers/singleuse/testdata/cases/lib"
	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
)

type registered struct{ file *os.File }

func (r *registered) Run(_ context.Context, ready func()) error { ready(); return r.file.Close() }

type constructed struct{ file *os.File }

func newConstructed() (lifecycle.Service, error) { return &constructed{}, nil }

func (c *constructed) Run(_ context.Context, ready func()) error { ready(); return c.file.Close() }

type annotated struct{ file *os.File }

func newAnnotated() *annotated { return &annotated{} }

func (a *annotated) Run(_ context.Context, ready func()) error { ready(); return a.file.Close() }

type configured struct{ file *os.File }

func (*configured) LifecycleOptions() []lifecycle.Option {
	return append([]lifecycle.Option{lifecycle.InPhase(lifecycle.Ingress)}, lifecycle.NoRestart())
}

func (c *configured) Run(_ context.Context, ready func()) error { ready(); return c.file.Close() }

type configuredOtherwise struct{ file *os.File }

func (*configuredOtherwise) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{lifecycle.InPhase(lifecycle.Ingress)}
}

func (c *configuredOtherwise) Run(_ context.Context, ready func()) error {
	ready()
	return c.file.Close() // want `the file c.file`
}

type twice struct{ file *os.File }

func (t *twice) Run(_ context.Context, ready func()) error {
	ready()
	return t.file.Close() // want `the file t.file`
}

func registerOnce(c *lifecycle.Controller, svc lifecycle.Service) {
	c.Register("wrapped", svc, lifecycle.NoRestart())
}

var module = fx.Options(
	kernel.Service("constructed", newConstructed, lifecycle.NoRestart()),
	kernel.Service("annotated", fx.Annotate(newAnnotated), lifecycle.NoRestart()),
	kernel.Service("literal", func(file *os.File) lifecycle.Service {
		return lifecycle.Worker(func(context.Context) error { return file.Close() })
	}, lifecycle.NoRestart()),
	kernel.Service("restarted", func(file *os.File) lifecycle.Service {
		return lifecycle.Worker(func(context.Context) error { return file.Close() }) // want `the file file`
	}, lifecycle.After("literal")),
)

func register(c *lifecycle.Controller, s *lifecycle.Supervisor, file *os.File) {
	c.Register("registered", &registered{}, lifecycle.NoRestart())
	c.Register("configured", &configured{})
	c.Register("once", &twice{}, lifecycle.NoRestart())
	c.Register("again", &twice{})

	for name, svc := range map[string]lifecycle.Service{"listed": lifecycle.Worker(func(context.Context) error { return file.Close() })} {
		c.Register(name, svc, lifecycle.NoRestart())
	}
	done := make(chan struct{})
	c.Register("task", lifecycle.Worker(func(context.Context) error { close(done); return nil }), lifecycle.Task())

	child := lifecycle.Hooks(nil, func(context.Context) error { return file.Close() })
	options := []lifecycle.Option{lifecycle.NoRestart()}
	s.Attach("child", child, options...)
	s.Attach("other", lifecycle.Worker(func(context.Context) error { return file.Close() }), lib.Once()...)
	registerOnce(c, lifecycle.Worker(func(context.Context) error { return file.Close() }))
}
