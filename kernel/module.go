// Package kernel is where a program begins. [Main] runs a list of fx options as a
// program, and [Module] gives the same options a controller under fx.New or
// fxtest.New. [Service], [Supervisor], [Check] and [Config] are what a program's own
// modules are made of.
package kernel

import (
	"reflect"
	"sync/atomic"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/internal/fxprivate"
	"github.com/keelson/keelson/kernel/internal/settings"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/lifecycle/bridge"
	"github.com/keelson/keelson/probes"
)

// Module runs every hook and every [Service] of an fx application on a
// [*lifecycle.Controller]. It provides that, its [*probes.Registry], the
// [*config.Store], the [*Reloader], a [Logger] and the [LogLevel]. It belongs at the top level of
// the options: inside an fx.Module, it sees only the hooks of that module.
//
// It reads no flags or environment and takes no signals. It provides no
// *zap.Logger, and leaves fx.WithLogger alone. If the program has no logger, only
// warnings and errors are written, to stderr. A service that gives up ends the
// application through fx.Shutdowner, with exit code 1.
var Module = fx.Options(
	Once("kernel.Module"),
	fx.Provide(newCore, newBasics, newLogger),
	fx.Decorate((*core).takeOver),
	// In a module of its own, this invoke runs before those beside it, wherever it is
	// listed. It builds nothing of the program's.
	fx.Module("kernel", fx.Invoke((*core).connect)),
)

// InPhase puts the hooks that the given options append in a phase other than Core:
// those of a hand-written server in Ingress, say.
func InPhase(phase lifecycle.Phase, opts ...fx.Option) fx.Option {
	move := fx.Decorate(func(_ fx.Lifecycle, k *core) fx.Lifecycle { return k.hooks.InPhase(phase) })
	return fx.Module(phase.String(), move, fx.Options(opts...))
}

// core is one application's kernel. It is built from nothing of the program's, because
// the decorator of fx.Lifecycle needs it, and so whatever it needed would be given the
// undecorated one.
type core struct {
	controller *lifecycle.Controller
	hooks      *bridge.Lifecycle
	fx         fxprivate.App // set by takeOver
	built      int           // how many values fx had built at the last catchUp
	shutdowner fx.Shutdowner
	main       *program // nil except under Main

	origins      origins
	replacements replacements
	logs         logs

	edits    []settings.Edit // in the order written
	store    *configuration
	config   atomic.Pointer[ownConfig] // the last good values
	reloader *Reloader
}

type coreParams struct {
	fx.In
	Services  []*declaration `group:"kernel.services"`
	Unordered []reflect.Type `group:"kernel.unordered"`
}

func newCore(p coreParams) *core {
	c := lifecycle.NewController()
	k := &core{controller: c, hooks: bridge.New(c), replacements: newReplacements(p.Services)}
	k.origins.unordered = p.Unordered
	k.hooks.BeforeAppend(k.catchUp)
	return k
}

type basics struct {
	fx.Out
	Controller *lifecycle.Controller
	Probes     *probes.Registry
	Store      *config.Store
	Reader     *settings.Reader // for kerneltest
	Reloader   *Reloader
	Level      LogLevel
}

type basicsParams struct {
	fx.In
	Core     *core
	Main     *program      `optional:"true"`
	Sections []section     `group:"kernel.sections"`
	Edits    []edit        `group:"kernel.edits"`
	LastEdit settings.Edit `optional:"true"` // from kerneltest
}

func newBasics(p basicsParams) (basics, error) {
	k := p.Core
	k.main = p.Main
	if k.main != nil {
		k.store = k.main.store
	} else {
		var err error
		k.store, err = defineAll(p.Sections)
		if err != nil {
			return basics{}, err
		}
		if p.LastEdit != nil {
			k.edits = append(k.edits, p.LastEdit)
		}
		if err := k.edit(k.store); err != nil {
			return basics{}, err
		}
	}
	own := &ownConfig{}
	if err := own.read(k.store); err != nil {
		return basics{}, err
	}
	k.config.Store(own)
	if err := k.logs.configure(own.log); err != nil {
		return basics{}, err
	}
	k.reloader = newReloader(k)
	return basics{Controller: k.controller, Probes: k.controller.Probes(), Store: k.store.public(), Reader: k.store.reader, Reloader: k.reloader, Level: k.logs.level}, nil
}

// takeOver decorates fx.Lifecycle. The program's hooks go to the controller, and fx is
// left with the kernel's start and stop. It asks for the store so that the configuration
// has been read by the time that a hook is appended.
func (k *core) takeOver(own fx.Lifecycle, _ *config.Store) fx.Lifecycle {
	k.fx = fxprivate.Of(own)
	k.fx.FilterHookEvents(isProgramsEvent)
	// fx calls an OnStop only if the OnStart beside it has succeeded. As a hook of its
	// own, the stop is also called during a start and after one that has failed.
	own.Append(fx.Hook{OnStop: k.stop})
	own.Append(fx.Hook{OnStart: k.start})
	return k.hooks
}

// connect asks for the lifecycle, so that the kernel takes over even in a program that
// appends no hooks.
func (k *core) connect(_ fx.Lifecycle, shutdowner fx.Shutdowner) { k.shutdowner = shutdowner }

// catchUp takes note of what fx has built since it was last called. It is called before
// each hook or service is registered, so that what was built earlier keeps its place in
// the start order.
func (k *core) catchUp() {
	if built := k.fx.BuiltCount(); built != k.built {
		k.built = built
		k.noticeLogger()
	}
	k.noticeReplacements()
}
