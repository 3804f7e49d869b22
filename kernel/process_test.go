//go:build unix

package kernel_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/fx/fxevent"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
)

// say is a hook that prints as it starts and stops, and then does more.
func say(name string, onStart, onStop func()) fx.Option {
	return fx.Invoke(func(lc fx.Lifecycle) {
		step := func(sign string, more func()) func(context.Context) error {
			return func(ctx context.Context) error {
				err := ctx.Err()
				fmt.Println(sign + name)
				if more != nil {
					more()
				}
				return err
			}
		}
		lc.Append(fx.Hook{OnStart: step("+", onStart), OnStop: step("-", onStop)})
	})
}

func printReloads(r *kernel.Reloader) {
	go func() {
		for {
			changed := r.Changed()
			fmt.Println("reload", r.Status().Finished)
			<-changed
		}
	}()
}

func hang() { select {} }

func awaitStdin() { _, _ = io.ReadAll(os.Stdin) }

func shutdown(code int) fx.Option {
	return fx.Invoke(func(s fx.Shutdowner) error { return s.Shutdown(fx.ExitCode(code)) })
}

type exitOnError struct{}

func (exitOnError) HandleError(error) { os.Exit(9) }

func newBroken() (plain, error) { return plain{}, io.EOF }

type greeter struct {
	Greeting string `help:"what to say"`
	Token    config.Secret
}

func programs() map[string]fx.Option {
	a, b := say("a", nil, nil), say("b", nil, nil)
	dying := kernel.Service("server", func() lifecycle.Service {
		return lifecycle.Worker(func(context.Context) error { awaitStdin(); return errBoom })
	}, lifecycle.Restart(lifecycle.Policy{Initial: time.Millisecond, Limit: 2}))
	return map[string]fx.Option{
		"plain":      fx.Options(a, b, kernel.Config("greeter", greeter{Greeting: "hello"})),
		"ingress":    fx.Options(a, kernel.InPhase(lifecycle.Ingress, b)),
		"hung start": fx.Options(a, b, say("c", hang, nil)),
		"slow start": fx.Options(a, say("b", awaitStdin, nil), say("c", nil, nil)),
		"hung stop":  fx.Options(a, say("b", nil, hang), say("c", nil, nil)),
		"slow stop":  fx.Options(a, say("b", nil, awaitStdin)),
		"dying":      fx.Options(say("a", nil, func() { panic("too") }), dying),
		"shutdown":   fx.Options(a, shutdown(7), kernel.InPhase(lifecycle.Ingress, b)),
		"job":        fx.Options(a, kernel.Service("job", func() lifecycle.Service { return lifecycle.Hooks(nil, nil) }, lifecycle.Task(), lifecycle.EndsProgram())),
		"watched":    fx.Options(a, shutdown(0), fx.ErrorHook(exitOnError{}), fx.Module("m", fx.WithLogger(func() fxevent.Logger { fmt.Println("ev"); return fxevent.NopLogger }))),
		"one shot":   fx.Options(fx.Invoke(func(lc fx.Lifecycle, s fx.Shutdowner) { lc.Append(fx.StartHook(func() error { return s.Shutdown() })) }), a),
		"broken":     fx.Options(fx.Provide(newBroken), fx.Invoke(func(plain) {})),
		"refused":    kernel.Service("x", 5),
		"twice":      fx.Options(kernel.Once("ops.Module"), kernel.Once("ops.Module")),
		"reloading":  fx.Options(a, fx.Invoke(printReloads)),
		"billing":    billing(),
		"own logger": ownLogger(),
		"two codes":  fx.Options(shutdownOnStop(0), a, shutdownOnStdin(7)),
		"late code":  fx.Options(a, shutdownOnStop(1), say("b", nil, nil)),
		"gives up":   fx.Options(shutdownOnStop(0), dying),
		"patient":    fx.Options(fx.StartTimeout(time.Hour), fx.StopTimeout(time.Hour), fx.Invoke(printDeadlines)),
		"chatty":     chatty(),
		"late print": printsLate(),
		"chatty zap": fx.Options(chatty(), fx.Provide(zap.NewProduction), fx.WithLogger(func() fxevent.Logger { return &fxevent.ConsoleLogger{W: os.Stderr} })),
		"needy":      kernel.Service("x", newNeedy),
		"supervisor": fx.Invoke(func(*lifecycle.Supervisor) {}),
		"circular":   kernel.Service("x", func() lifecycle.Service { return lifecycle.Hooks(nil, nil) }, lifecycle.After("x")),
	}
}

// TestMain turns the test binary into one of the programs, when asked to.
func TestMain(m *testing.M) {
	name, underFx := strings.CutPrefix(os.Getenv("KERNEL_TEST_PROGRAM"), "fx: ")
	switch options := programs()[name]; {
	case strings.HasSuffix(name, "flags"):
		kernel.Main("demo", ownFlags(name == "parsed flags"))
	case options == nil:
		m.Run()
	case underFx:
		app := fx.New(kernel.Module, kernel.Set("log.level", "info"), fx.NopLogger, fx.StartTimeout(4*time.Second), fx.StopTimeout(time.Hour), options)
		app.Wait() // so that fx already listens for signals when the test sends one
		app.Run()
	default:
		kernel.Main("demo", options)
	}
}

type process struct {
	t      *testing.T
	cmd    *exec.Cmd
	stdin  io.Closer
	output *bufio.Scanner
	lines  []string
}

// launch starts a program. Arguments of the form NAME=value are its environment.
func launch(t *testing.T, program string, args ...string) *process {
	t.Helper()
	return launchWith(t, func(*exec.Cmd) {}, program, args...)
}

func launchWith(t *testing.T, adjust func(*exec.Cmd), program string, args ...string) *process {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, os.Args[0])
	cmd.Env = []string{"KERNEL_TEST_PROGRAM=" + program, "GORACE=atexit_sleep_ms=0", "GOCOVERDIR=" + t.TempDir()}
	for _, arg := range args {
		switch {
		case strings.HasPrefix(arg, "DEMO_"):
			cmd.Env = append(cmd.Env, arg)
		case arg == "nohup":
			cmd.Path, cmd.Args = "/bin/sh", []string{"sh", "-c", `trap "" HUP; exec "$0"`, os.Args[0]}
		default:
			cmd.Args = append(cmd.Args, arg)
		}
	}
	stdin, _ := cmd.StdinPipe()
	stdout, _ := cmd.StdoutPipe()
	cmd.Stderr = cmd.Stdout
	adjust(cmd)
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	return &process{t: t, cmd: cmd, stdin: stdin, output: bufio.NewScanner(stdout)}
}

func (p *process) await(text string) *process {
	p.t.Helper()
	for p.output.Scan() {
		p.lines = append(p.lines, p.output.Text())
		if strings.Contains(p.output.Text(), text) {
			return p
		}
	}
	p.t.Fatalf("no %q in:\n%s", text, strings.Join(p.lines, "\n"))
	return nil
}

func (p *process) signal(signals ...os.Signal) *process {
	for _, sig := range signals {
		_ = p.cmd.Process.Signal(sig) // it may have exited, which ends checks
	}
	return p
}

func (p *process) closeStdin() *process {
	_ = p.stdin.Close()
	return p
}

// ends checks the exit code, what the hooks printed, and the rest of the output.
func (p *process) ends(code int, hooks string, parts ...string) string {
	p.t.Helper()
	for p.output.Scan() {
		p.lines = append(p.lines, p.output.Text())
	}
	_ = p.cmd.Wait()
	var printed []string
	for _, line := range p.lines {
		if len(line) == 2 {
			printed = append(printed, line)
		}
	}
	all := strings.Join(p.lines, "\n")
	good := p.cmd.ProcessState.ExitCode() == code && strings.Join(printed, " ") == hooks
	for _, part := range parts {
		good = good && strings.Contains(all, part)
	}
	if !good {
		p.t.Errorf("want exit %d, hooks %q and %q; got %v and:\n%s", code, hooks, parts, p.cmd.ProcessState, all)
	}
	return all
}

// stopTook reads the duration of the stop from the log, every line of which is JSON.
func stopTook(t *testing.T, output string) (took time.Duration) {
	for line := range strings.Lines(output) {
		var entry struct{ Msg, Took string }
		if err := json.Unmarshal([]byte(line), &entry); err != nil && len(line) > 3 {
			t.Errorf("%q is not JSON", line)
		} else if entry.Msg == "stopped" {
			took, _ = time.ParseDuration(entry.Took)
		}
	}
	return took
}

const started, stopping = `"msg":"started"`, `"msg":"stopping"`

func TestSignalsAndExitCodes(t *testing.T) {
	// An hour's delay where none is due would run into the time limit of launch.
	hourOfDrain := []string{"--stop.drain-delay=1h", "--stop.timeout=2h"}
	for name, test := range map[string]func(*testing.T){
		"SIGTERM waits out the default drain delay if there is ingress": func(t *testing.T) {
			output := launch(t, "ingress", "--stop.timeout=4s").await(started).signal(syscall.SIGTERM).ends(0, "+a +b -b -a", "signal: terminated")
			expect(t, stopTook(t, output) >= 2*time.Second, true)
			expect(t, strings.Count(output, "\n"), 6)
		},
		"SIGTERM does not wait without ingress": func(t *testing.T) {
			output := launch(t, "plain").await(started).signal(syscall.SIGTERM).ends(0, "+a +b -b -a")
			expect(t, stopTook(t, output) < 5*time.Second, true)
		},
		"SIGINT never waits": func(t *testing.T) {
			launch(t, "ingress", hourOfDrain...).await(started).signal(syscall.SIGINT).ends(0, "+a +b -b -a", "signal: interrupt")
		},
		"SIGHUP reloads, also under nohup, and is no stop signal": func(t *testing.T) {
			for _, args := range [][]string{nil, {"nohup"}} {
				launch(t, "reloading", args...).await(started).signal(syscall.SIGHUP).await("reload 1").signal(syscall.SIGHUP).await("reload 2").
					signal(syscall.SIGTERM).ends(0, "+a -a", "signal: terminated")
			}
		},
		"the Shutdowner gives its code without waiting": func(t *testing.T) {
			launch(t, "shutdown", hourOfDrain...).ends(7, "+a +b -b -a", "fx.Shutdowner")
		},
		"the Shutdowner lets the start finish": func(t *testing.T) { launch(t, "one shot").ends(0, "+a -a") },
		"none of the program's code runs twice, or for --help": func(t *testing.T) {
			launch(t, "watched").ends(0, "ev +a -a")
			launch(t, "watched", "--help").ends(0, "")
		},
		"a constructor that fails is named": func(t *testing.T) {
			launch(t, "broken").ends(2, "", "kernel_test.newBroken (process_test.go:", "): EOF")
		},
		"a finished job exits 0": func(t *testing.T) {
			launch(t, "job").ends(0, "+a -a", "its work is done")
			launch(t, "fx: job").ends(0, "+a -a")
		},
		"SIGTERM during the start stops what came up": func(t *testing.T) {
			output := launch(t, "slow start").await("+b").signal(syscall.SIGTERM).await(stopping).closeStdin().ends(0, "+a +b -b -a")
			expect(t, strings.Contains(output, started), false)
		},
		"a start that outlasts its limit is rolled back": func(t *testing.T) {
			launch(t, "hung start", "--start.timeout=2s", "--stop.timeout=4s").ends(1, "+a +b +c -b -a", "say.func1#3: failed to start")
		},
		"so it is under plain fx": func(t *testing.T) {
			launch(t, "fx: hung start").ends(1, "+a +b +c -b -a", "say.func1#3: failed to start")
		},
		"a hung stop is named with its line": func(t *testing.T) {
			launch(t, "hung stop", "--stop.timeout=4s").await(started).signal(syscall.SIGTERM).
				ends(3, "+a +b +c -c -b -a", "say.func1#2: abandoned", "at kernel/process_test.go:", "kernel_test.hang")
		},
		"a second Ctrl-C exits at once": func(t *testing.T) {
			p := launch(t, "slow stop").await(started).signal(syscall.SIGINT).await("-b")
			time.Sleep(150 * time.Millisecond) // beyond the window for duplicates
			p.signal(syscall.SIGINT).ends(130, "+a +b -b")
		},
		"a duplicate signal is one signal": func(t *testing.T) {
			launch(t, "slow stop").await(started).signal(syscall.SIGINT, syscall.SIGINT).await("-b").closeStdin().ends(0, "+a +b -b -a")
		},
		"giving up exits 1 whatever follows": func(t *testing.T) {
			launch(t, "dying").await(started).closeStdin().ends(1, "+a -a", "server: gave up after 2 restarts: boom", "panic: too")
			launch(t, "fx: dying").await(started).closeStdin().ends(1, "+a -a", "server: gave up after 2 restarts: boom")
		},
	} {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(t) })
	}
}

func TestTheCommandLineAnswersWithoutStartingAnything(t *testing.T) {
	file := filepath.Join(t.TempDir(), "demo.yaml")
	if err := os.WriteFile(file, []byte("greeter:\n  greeting: hi\n  token: hunter2\nlog: {level: warn}"), 0o600); err != nil {
		t.Fatal(err)
	}
	launch(t, "plain", "--help").ends(0, "", "greeter:\n  --greeter.greeting string (default hello)\n      what to say [$DEMO_GREETER_GREETING]", "--print-config")
	launch(t, "plain", "--version").ends(0, "", "demo ", "go1.")
	launch(t, "plain", "--check", "DEMO_PORT=tcp://x").ends(0, "", "valid")
	launch(t, "plain", "--print-config", "DEMO_CONFIG="+file, "DEMO_LOG_LEVEL=error").
		ends(0, "", "greeting: hi # "+file+":2", "token: '****'", "level: error # variable DEMO_LOG_LEVEL")
}

func TestBadFlagsConfigurationAndWiringExit2(t *testing.T) {
	for want, args := range map[string][]string{
		"unknown flag --greeter.greting (the nearest is --greeter.greeting); see --help":              {"plain", "--greeter.greting=x"},
		`variable DEMO_STOP_TIMEOUT: stop.timeout: the duration "30" needs a unit, as in 30s or 30ms`: {"plain", "DEMO_STOP_TIMEOUT=30"},
		"start.timeout must be positive, and is 0s (start.timeout is from flag --start.timeout)":      {"plain", "--start.timeout=0"},
		"open /no/such.yaml: no such file or directory":                                               {"plain", "--config", "/no/such.yaml"},
		"or a constructor function, not int":                                                          {"refused"},
		"ops.Module is listed twice":                                                                  {"twice"},
		"): missing type: kernel_test.plain":                                                          {"needy", "--check"},
		`needs kernel.Supervisor, and the same name in a name:"…" tag, for its *lifecycle.Supervisor`: {"supervisor"},
		"x: circular order: x is after x":                                                             {"circular", "--check"},
	} {
		if output := launch(t, args[0], args[1:]...).ends(2, "", "demo: "); !strings.HasSuffix(output, want) || strings.Contains(output, "\n") {
			t.Errorf("got %q, want one line that ends %q", output, want)
		}
	}
}
