package kernel

import (
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"runtime"
	"sync"

	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/internal/wiring"
	"github.com/keelson/keelson/lifecycle"
)

// exitUsage is the exit code for bad flags, configuration or wiring.
const exitUsage = 2

// Main runs the options as a program, with [Module] and [Logging], and exits. It
// reads the flags, the environment and the configuration file, and owns the stop
// signals. The name prefixes the program's environment variables.
//
// The exit code is 0 if the program was asked to stop or its work is done, 1 if the
// start failed or a service gave up, 2 for bad flags, configuration or wiring, and 3
// if a stop failed or was abandoned; or else the code given to fx.ExitCode.
func Main(name string, opts ...fx.Option) {
	p := &program{name: name, options: fx.Options(Module, Logging, fx.Options(opts...))}
	code, err := p.run(os.Args[1:])
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
		code = exitUsage
	}
	os.Exit(code)
}

// Name is the name given to [Main]. Apart from Main, only kerneltest provides it.
type Name string

// program is one call of Main.
type program struct {
	name    string
	options fx.Option
	store   *config.Store

	mu       sync.Mutex // guards the rest
	core     *core      // nil until the start is over
	shutdown bool       // fx.Shutdowner has been called
	exitCode int
}

func (p *program) run(args []string) (int, error) {
	line, err := p.configure(args)
	if err != nil {
		return 0, err
	}
	if line.answer != "" {
		fmt.Print(line.answer)
		return 0, nil
	}
	if line.command != nil {
		return line.command.execute(p, line.args), nil
	}

	var k *core
	var log Logger
	app := fx.New(fx.Supply(p, Name(p.name)), fx.Decorate(func() fx.Shutdowner { return p }), p.options, fx.Populate(&k, &log))
	if err := app.Err(); err != nil {
		return 0, wiring.Explain(err)
	}
	if err := k.controller.Validate(); err != nil {
		return 0, err
	}
	if line.graph {
		fmt.Print(graph(p.name, k.controller.Status().Services))
		return 0, nil
	}
	if line.check {
		fmt.Println("configuration and wiring are valid")
		return 0, nil
	}
	defer log.Sync() //nolint:errcheck // a terminal or a pipe cannot sync, and there is nowhere left to report it
	return p.serve(app, k), nil
}

// surveyed is what the options declare.
type surveyed struct {
	fx.In
	Core     *core       `optional:"true"`
	End      *lastOption `optional:"true"` // absent if fx refused an option
	Sections []section   `group:"kernel.sections"`
	Edits    []edit      `group:"kernel.edits"`
	Commands []command   `group:"kernel.commands"`
}

type lastOption struct{}

// survey learns the configuration and the commands without running any of the
// program's own code. It builds the application only as far as the first thing that fx
// calls, a module's event logger, and leaves by Goexit: an error would reach the
// program's fx.ErrorHook.
func (p *program) survey() (found surveyed, err error) {
	first := fx.Module("survey", fx.WithLogger(func(params surveyed) fxevent.Logger {
		if found = params; found.End != nil {
			runtime.Goexit()
		}
		return fxevent.NopLogger
	}))
	last := fx.Module("survey", fx.Supply(&lastOption{}))
	err = <-lifecycle.Go(func() error { return fx.New(first, p.options, last, fx.NopLogger).Err() })
	if found.End == nil {
		return found, wiring.Explain(err)
	}
	return found, nil
}

// serve runs the application to its end, which the controller logs. It passes fx no
// deadlines, so that the controller's own limits apply.
func (p *program) serve(app *fx.App, k *core) int {
	k.controller.HandleSignals()        // until the process exits
	_ = app.Start(context.Background()) // the outcome has any error

	p.mu.Lock()
	if p.core = k; p.shutdown { // as under fx, an early call lets the start finish
		k.controller.RequestStop(errShutdown)
	}
	p.mu.Unlock()
	outcome := k.controller.Wait()
	_ = app.Stop(context.Background()) // only tells fx; the outcome has any error
	return p.codeFor(outcome)
}

func (p *program) codeFor(outcome lifecycle.Outcome) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if outcome.Failure == nil && p.exitCode != 0 {
		return p.exitCode
	}
	return outcome.ExitCode()
}

var errShutdown = errors.New("fx.Shutdowner was called")

// Shutdown is the program's fx.Shutdowner. fx's own can only be heard through a
// channel that also takes over the signals.
func (p *program) Shutdown(opts ...fx.ShutdownOption) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.shutdown = true
	for _, opt := range opts {
		if v := reflect.ValueOf(opt); v.CanInt() && opt == fx.ExitCode(int(v.Int())) {
			p.exitCode = int(v.Int())
		}
	}
	if p.core != nil {
		p.core.controller.RequestStop(errShutdown)
	}
	return nil
}
