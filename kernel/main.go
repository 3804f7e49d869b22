package kernel

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/keelson/keelson/kernel/internal/logsink"
	"github.com/keelson/keelson/kernel/internal/wiring"
	"github.com/keelson/keelson/lifecycle"
)

// exitUsage is the exit code for bad flags, configuration or wiring.
const exitUsage = 2

// syncLimit bounds the Sync of the program's own logger, after the stop.
const syncLimit = 2 * time.Second

// Main runs the options as a program, with [Module] and [Logging], and exits. It
// reads the flags, the environment and the configuration files, and owns the stop signals
// and SIGHUP. The name prefixes the program's environment variables. Flags that the program
// has defined with package flag or pflag are accepted too. If the options provide a
// *zap.Logger or a *slog.Logger, that takes the place of the one in Logging.
//
// In a cgroup that limits memory, Main sets the garbage collector's limit to seven eighths of
// that, unless GOMEMLIMIT or the program sets one.
//
// The exit code is 0 if the program was asked to stop or its work is done, 1 if the
// start failed or a service gave up, 2 for bad flags, configuration or wiring, and 3
// if a stop failed or was abandoned; or else the code given to fx.ExitCode.
func Main(name string, opts ...fx.Option) {
	followMemoryLimit(memlimit.FromCgroup)
	p := newProgram(name, fx.Options(opts...))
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
	name      string
	options   fx.Option
	ownLogger bool // the options provide a *zap.Logger
	store     *configuration
	command   *commandRun // nil unless it runs a [ProgramCommand]

	shutdowner shutdowner
	startOver  chan struct{} // closed when the start has succeeded or been rolled back
}

func newProgram(name string, opts fx.Option) *program {
	p := &program{name: name, startOver: make(chan struct{})}
	all := []fx.Option{Module, eventLogging, opts}
	p.ownLogger = wiring.Provides[*zap.Logger](opts)
	if !p.ownLogger {
		all = append(all, fx.Provide(newZapLogger))
	}
	if !wiring.Provides[*slog.Logger](opts) {
		all = append(all, Slog)
	}
	p.options = fx.Options(all...)
	return p
}

func (p *program) run(args []string) (int, error) {
	if err := checkExitCodes(); err != nil {
		return 0, err
	}
	line, err := p.configure(args)
	if err != nil {
		return 0, err
	}
	if line.answer != "" {
		fmt.Print(line.answer)
		return 0, nil
	}
	if line.command != nil && !line.command.needsProgram() {
		err := line.command.run(context.Background(), p.store.public(), line.args)
		return line.command.report(os.Stderr, p.name, err), nil
	}

	build := p.build
	if line.command != nil {
		p.command = &commandRun{command: line.command, args: line.args}
		build = p.buildCommand
	}
	app, err := build(fx.Options(fx.Supply(p, Name(p.name)), fx.Decorate(p.shutdowner.of), p.options))
	if err != nil {
		return 0, wiring.Explain(err)
	}
	k := app.core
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
	return p.serve(app), nil
}

// application is the program, or the part that a command needs, once it is built.
type application struct {
	core        *core
	log         Logger
	start, stop func(context.Context) error
}

func (p *program) build(opts fx.Option) (app application, err error) {
	built := fx.New(opts, fx.Populate(&app.core, &app.log))
	app.start, app.stop = built.Start, built.Stop
	return app, built.Err()
}

// surveyed is what the options declare.
type surveyed struct {
	fx.In
	Core     *core     `optional:"true"`
	Sections []section `group:"kernel.sections"`
	Edits    []edit    `group:"kernel.edits"`
	Commands []command `group:"kernel.commands"`
}

// survey learns the configuration and the commands without running any of the
// program's own code.
func (p *program) survey() (surveyed, error) {
	found, err := wiring.Survey[surveyed](p.options)
	if err != nil {
		return found, wiring.Explain(err)
	}
	return found, nil
}

// serve runs the application to its end, which the controller logs. It passes fx no
// deadlines, so that the controller's own limits apply. fx logs an event as it returns
// from Start and from Stop, and the program's logger may be blocked, so serve waits for
// the controller and only briefly for fx.
func (p *program) serve(app application) int {
	k, log := app.core, app.log
	k.controller.HandleSignals(k.onHangup()) // until the process exits

	var calls logsink.Queue
	returned := calls.Add(func() { _ = app.start(context.Background()) }) // the outcome has any error
	<-p.startOver
	awaitAtMost(returned, logsink.Patience)
	p.shutdowner.startIsOver()

	outcome := k.controller.Wait()
	calls.Do(func() { _ = app.stop(context.Background()) }, logsink.Patience) // this only tells fx
	if log.Logger != k.logs.stderr {
		// A buffered logger may have much to send, and gets longer than one write does.
		awaitAtMost(lifecycle.Go(log.Sync), syncLimit)
	}
	defer k.logs.flush()
	code := p.shutdowner.exitCode(outcome)
	if p.command != nil {
		return p.command.exitCode(k.logs.sink, p.name, outcome, code)
	}
	return code
}

// discardBlockedOutput keeps the program's own writes to stdout and stderr from holding up
// the stop, from now until the process exits. What a command writes to stdout is its result
// and not a log, so that is never discarded.
func (p *program) discardBlockedOutput(warnings zapcore.Core) {
	go logsink.DiscardWhenBlocked(os.Stderr)
	if p.command != nil {
		return
	}
	go func() {
		if logsink.DiscardWhenBlocked(os.Stdout) {
			zap.New(warnings).Warn("stdout is blocked, so what is written to it during the stop is discarded")
		}
	}()
}

func awaitAtMost[T any](done <-chan T, limit time.Duration) {
	select {
	case <-done:
	case <-time.After(limit):
	}
}
