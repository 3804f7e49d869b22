package kernel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"reflect"
	"runtime"
	"slices"
	"sync/atomic"

	"github.com/spf13/pflag"
	"go.uber.org/fx"

	"github.com/keelson/keelson/lifecycle"
)

// Args are the arguments of a [ProgramCommand], without its name and the flags.
type Args []string

// ProgramCommand adds a subcommand to [Main] that uses parts of the program, such as its
// database. usage and help are as for [Command], and flags, which may be nil, are its own.
//
// run is a function that takes a context.Context and then any dependencies, among them
// [Args], and returns an error. Main builds only those dependencies, and runs none of the
// program's invokes. It starts the services and hooks that it has built, calls run, and
// stops them in reverse. [lifecycle.After], in opts or on one of those services, adds the
// [Service] of that name.
//
// A stop signal ends run's context. The exit code is 1 if run returns an error, which is
// printed, or never gets to run; 2 for [ErrUsage]; and otherwise as for Main. Outside Main,
// the option does nothing.
func ProgramCommand(usage, help string, flags *pflag.FlagSet, run any, opts ...lifecycle.Option) fx.Option {
	f := reflect.ValueOf(run)
	if f.Kind() != reflect.Func || f.IsNil() || !isCommandFunc(f.Type()) {
		return fx.Error(fmt.Errorf("kernel.ProgramCommand(%q): needs a func(context.Context, ...) error, not %T", usage, run))
	}
	c := command{usage: usage, help: help, flags: flags, options: opts}
	// To fx, run is a constructor of the call that is left once its dependencies are given.
	dependencies := &constructor{pc: f.Pointer(), params: slices.Collect(f.Type().Ins())[1:]}
	result := tagged[fx.Out](reflect.TypeFor[commandCall](), nameTag(c.name()))
	bind := dependencies.wrap(reflect.TypeFor[*core](), []reflect.Type{result}, func(_ reflect.Value, args []reflect.Value) ([]reflect.Value, error) {
		out := reflect.New(result).Elem()
		out.Field(1).Set(reflect.ValueOf(commandCall(func(ctx context.Context) error {
			err, _ := reflect.TypeAssert[error](f.Call(slices.Concat([]reflect.Value{reflect.ValueOf(ctx)}, args))[0])
			return err
		})))
		return []reflect.Value{out}, nil
	})
	return fx.Options(c.declare("kernel.ProgramCommand"), fx.Provide(bind))
}

func isCommandFunc(t reflect.Type) bool {
	return t.NumIn() > 0 && t.In(0) == reflect.TypeFor[context.Context]() && !t.IsVariadic() && t.NumOut() == 1 && t.Out(0) == errorType
}

// commandCall is provided under the name of each [ProgramCommand].
type commandCall func(context.Context) error

func (c *command) helpText(program string) string {
	text := fmt.Sprintf("Usage: %s %s [flags]\n\n%s\n", program, c.usage, c.help)
	if c.flags != nil && c.flags.HasFlags() {
		text += "\nFlags:\n" + describeFlags(c.flags)
	}
	return text + fmt.Sprintf("\nIt also takes the flags that `%s --help` lists.\n", program)
}

// commandRun is the one run of a [ProgramCommand].
type commandRun struct {
	*command
	args   []string
	named  []string              // in the After options of the services so far
	result atomic.Pointer[error] // nil until the command has returned

	endedByItself atomic.Bool // it returned while its context was live
}

// buildCommand builds what the command needs, and registers the command as the last service.
func (p *program) buildCommand(opts fx.Option) (app application, err error) {
	built := false
	build := func(k *core, lc fx.Lifecycle, shutdowner fx.Shutdowner, call commandCall) error {
		k.connect(lc, shutdowner)
		log := k.buildLogger() // its hooks must start before the command
		if err := p.command.register(k, call); err != nil {
			return err
		}
		app, built = application{core: k, log: log, start: k.start, stop: k.stop}, true
		// This keeps fx from running the program's invokes. An error would do so too, but
		// would reach the program's fx.ErrorHook.
		runtime.Goexit()
		return nil
	}
	first := fx.Module("command", fx.Invoke(fx.Annotate(build, fx.ParamTags("", "", "", nameTag(p.command.name())))))
	err = <-lifecycle.Go(func() error { return fx.New(first, opts, fx.Supply(Args(p.command.args))).Err() })
	if built {
		return app, nil
	}
	return app, err
}

func (r *commandRun) register(k *core, call commandCall) error {
	service := lifecycle.Worker(func(ctx context.Context) error {
		err := call(ctx)
		r.endedByItself.Store(ctx.Err() == nil)
		r.result.Store(&err)
		return nil // exitCode reports the error
	})
	r.named = append(r.named, lifecycle.AfterOf(service, r.options...)...)
	for i := 0; i < len(r.named); i++ { // building a service may add to the list
		need := tagged[fx.In](serviceMarker, nameTag(r.named[i])+optionalTag)
		if err := k.fx.Invoke(function([]reflect.Type{need}, func([]reflect.Value) error { return nil })); err != nil {
			return err
		}
	}
	k.catchUp()
	last := []lifecycle.Option{lifecycle.InPhase(lifecycle.Ingress), lifecycle.AfterEarlier(), lifecycle.NoRestart(), lifecycle.EndsProgram()}
	return k.controller.Register("command:"+r.name(), service, slices.Concat(last, r.options)...)
}

// exitCode reports how the command ended, given the code for the program's outcome. Work
// that a signal has cut short is not done, so unlike a server the command then fails.
func (r *commandRun) exitCode(out io.Writer, program string, outcome lifecycle.Outcome, code int) int {
	var err error
	if result := r.result.Load(); result != nil {
		err = *result
	} else if code == 0 {
		err = context.Canceled
	}
	_, asked := errors.AsType[shutdownRequest](outcome.Cause)
	if errors.Is(err, context.Canceled) && !r.endedByItself.Load() {
		if asked {
			return code
		}
		err = fmt.Errorf("interrupted: %w", outcome.Cause)
	}
	own := r.report(out, program, err)
	if own == 0 || asked && code != 0 {
		return code
	}
	return own
}
