// Package kernel is Keelson's front door. [Main] runs a list of fx options as a
// program, and [Module] gives the same options a controller under fx.New or
// fxtest.New. [Service], [Supervisor], [Check] and [Config] are what a program's own
// modules are made of.
package kernel

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/lifecycle/bridge"
	"github.com/keelson/keelson/probes"
)

// Module runs every hook and every [Service] of an fx application on a
// [*lifecycle.Controller]. It provides that, its [*probes.Registry], the
// [*config.Store], a [Logger] and the [LogLevel]. It belongs at the top level of
// the options: inside an fx.Module, it sees only the hooks of that module.
//
// It reads no flags or environment and takes no signals. It provides no
// *zap.Logger, and leaves fx.WithLogger alone. A service that gives up ends the
// application through fx.Shutdowner, with exit code 1.
var Module = fx.Options(
	Once("kernel.Module"),
	fx.Provide(newCore, newBasics, newLogger),
	fx.Decorate(func(fxOwn fx.Lifecycle, k *core) fx.Lifecycle {
		k.fxOwn = fxOwn
		return k.hooks
	}),
	// A module of its own runs before the invokes beside it, wherever it is listed.
	fx.Module("kernel", fx.Invoke((*core).connect)),
)

// InPhase puts the hooks that the given options append in a phase other than Core:
// those of a hand-written server in Ingress, say.
func InPhase(phase lifecycle.Phase, opts ...fx.Option) fx.Option {
	move := fx.Decorate(func(_ fx.Lifecycle, k *core) fx.Lifecycle { return k.hooks.InPhase(phase) })
	return fx.Module(phase.String(), move, fx.Options(opts...))
}

// core is one application's kernel. It depends on nothing, as the decorator of
// fx.Lifecycle must: whatever it needed would get the undecorated one.
type core struct {
	controller *lifecycle.Controller
	hooks      *bridge.Lifecycle
	fxOwn      fx.Lifecycle
	origins    origins
	edits      []func(*config.Store) error // in the order written
	store      *config.Store
	config     ownConfig
	main       *program // nil except under Main
	shutdowner fx.Shutdowner
	ownLogger  *zap.Logger // nil unless the kernel has built one
}

func newCore() *core {
	c := lifecycle.NewController()
	return &core{controller: c, hooks: bridge.New(c)}
}

type basics struct {
	fx.Out
	Controller *lifecycle.Controller
	Probes     *probes.Registry
	Store      *config.Store
	Level      LogLevel
}

type basicsParams struct {
	fx.In
	Core     *core
	Main     *program  `optional:"true"`
	Sections []section `group:"kernel.sections"`
	Edits    []edit    `group:"kernel.edits"`
}

func newBasics(p basicsParams) (basics, error) {
	k := p.Core
	if k.main = p.Main; k.main != nil {
		k.store = k.main.store
	} else {
		var err error
		if k.store, err = defineAll(p.Sections); err != nil {
			return basics{}, err
		}
		if err := k.edit(k.store); err != nil {
			return basics{}, err
		}
	}
	if err := k.config.read(k.store); err != nil {
		return basics{}, err
	}
	level, err := zap.ParseAtomicLevel(k.config.log.Level)
	return basics{Controller: k.controller, Probes: k.controller.Probes(), Store: k.store, Level: LogLevel{level}}, err
}

// connect configures the controller, and makes its start and stop the only hook
// that fx itself runs.
func (k *core) connect(_ fx.Lifecycle, shutdowner fx.Shutdowner, log Logger) error {
	k.shutdowner = shutdowner
	k.origins.loggerBuilt(log.Logger == k.ownLogger, k.controller)
	k.fxOwn.Append(fx.Hook{OnStart: k.start, OnStop: k.hooks.Stop})
	return k.controller.Configure(
		lifecycle.WithLogger(slog.New(slogHandler(log.Logger))),
		lifecycle.WithStopLimit(k.config.stop.Timeout),
	)
}

func (k *core) start(fxCtx context.Context) error {
	// fx returns at its deadline whatever is going on, so give up in time to roll
	// back and name the culprit.
	limit := k.config.start.Timeout
	if deadline, limited := fxCtx.Deadline(); limited {
		left := time.Until(deadline)
		limit = min(limit, max(left-min(left/4, 3*time.Second), 1))
	}
	// Hooks get the deadline of whoever starts the application, and no other.
	ctx := fxCtx
	if k.main != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, limit)
		defer cancel()
	}

	stopping := make(chan struct{})
	up := make(chan bool, 1)
	onStop := func(failure error) {
		close(stopping)
		if <-up && k.main == nil {
			_ = k.shutdowner.Shutdown(fx.ExitCode(lifecycle.Outcome{Failure: failure}.ExitCode())) // it fails only if its listener has been told already
		}
	}
	err := k.controller.Configure(lifecycle.WithStartLimit(limit), lifecycle.WithDrainDelay(k.drainDelay()), lifecycle.WithOnStop(onStop))
	if err != nil {
		return err
	}
	started := lifecycle.Go(func() error { return k.hooks.Start(ctx) })
	select {
	case err = <-started:
	case <-stopping:
		_ = k.controller.Stop(fxCtx) // bounds the rollback by fx's deadline; Start has the error
		err = <-started
	}
	up <- err == nil
	return err
}

// drainDelay is what was set; or else, under Main, the default if there is ingress.
func (k *core) drainDelay() time.Duration {
	stop := k.config.stop
	if k.store.IsSet("stop.drain-delay") {
		return stop.DrainDelay
	}
	ingress := func(s lifecycle.ServiceStatus) bool { return s.Phase == lifecycle.Ingress }
	if k.main != nil && slices.ContainsFunc(k.controller.Status().Services, ingress) {
		return min(stop.DrainDelay, stop.Timeout/2)
	}
	return 0
}
