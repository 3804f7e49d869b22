//go:build unix

package kernel_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
)

func shutdownOnStop(code int) fx.Option {
	return fx.Invoke(func(lc fx.Lifecycle, s fx.Shutdowner) {
		lc.Append(fx.StopHook(func() { _ = s.Shutdown(fx.ExitCode(code)) }))
	})
}

func shutdownOnStdin(code int) fx.Option {
	return fx.Invoke(func(s fx.Shutdowner) {
		go func() {
			awaitStdin()
			_ = s.Shutdown(fx.ExitCode(code))
		}()
	})
}

func TestTheFirstExitCodeWins(t *testing.T) {
	launch(t, "two codes").await(started).closeStdin().ends(7, "+a -a")
	launch(t, "late code").await(started).signal(syscall.SIGTERM).ends(0, "+a +b -b -a")
	launch(t, "gives up").await(started).closeStdin().ends(1, "")
	launch(t, "fx: gives up").await(started).closeStdin().ends(1, "")
}

func printDeadlines(lc fx.Lifecycle, s fx.Shutdowner) error {
	show := func(step string) func(context.Context) {
		return func(ctx context.Context) {
			deadline, _ := ctx.Deadline()
			fmt.Println(step, "has", time.Until(deadline).Round(time.Hour))
		}
	}
	lc.Append(fx.StartStopHook(show("start"), show("stop")))
	return s.Shutdown()
}

func TestMainKeepsLimitsThatTheProgramHasRaised(t *testing.T) {
	launch(t, "patient").ends(0, "", "start has 1h0m0s", "stop has 1h0m0s")
	launch(t, "patient", "--stop.timeout=1m").ends(0, "", "start has 1h0m0s", "stop has 0s")
}

func ownLogger() fx.Option {
	return fx.Options(
		fx.Module("framework", fx.Provide(func() *zap.Logger { fmt.Println("l2"); return zap.NewExample() })),
		fx.Invoke(func() { fmt.Println("i1") }),
		shutdown(0),
	)
}

func TestMainLogsToTheProgramsOwnLoggerAndBuildsItLast(t *testing.T) {
	launch(t, "own logger").ends(0, "i1 l2", `{"level":"info","msg":"started"`, `"logger":"fx"`)
}

// chatty has a service that, as it stops, logs more than a pipe holds or prints to stdout
// and stderr. It must return for the stop to go on.
func chatty() fx.Option {
	return fx.Options(
		fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StopHook(func() { report("stopped") })) }),
		fx.Invoke(func(c *lifecycle.Controller) {
			go func() {
				for c.State() != lifecycle.Up {
					time.Sleep(time.Millisecond)
				}
				report("running")
			}()
		}),
		kernel.Service("chatter", func(log kernel.Logger) lifecycle.Service {
			return lifecycle.Worker(func(ctx context.Context) error {
				<-ctx.Done()
				if os.Getenv("DEMO_PRINT") != "" {
					fmt.Println("to stdout")
					fmt.Fprintln(os.Stderr, "to stderr")
				}
				for range 100 {
					if os.Getenv("DEMO_LOG") != "" {
						log.Warn(strings.Repeat("x", 10_000))
					}
				}
				return nil
			})
		}),
	)
}

// report writes to a third pipe, which works when stdout and stderr do not.
func report(text string) { _, _ = syscall.Write(3, []byte(text)) }

func TestLogsNeverDecideTheStop(t *testing.T) {
	for _, c := range []struct {
		name, program, env string
		closed             bool
	}{
		{"the kernel's log is blocked", "chatty", "DEMO_LOG=1", false},
		{"the program's loggers are blocked", "chatty zap", "", false},
		{"the program's own writes are blocked", "chatty zap", "DEMO_PRINT=1", false},
		{"the reader has gone", "chatty", "DEMO_PRINT=1", true},
		{"the kernel's log is blocked under fx.Run", "fx: chatty", "DEMO_LOG=1", false},
		{"the reader has gone under fx.Run", "fx: chatty", "DEMO_PRINT=1", true},
	} {
		t.Run(c.name, func(t *testing.T) {
			if runtime.GOOS != "linux" && !c.closed && c.env == "DEMO_PRINT=1" {
				t.Skip("only Linux can release a write that is waiting")
			}
			t.Parallel()
			logReader, logWriter := pipe(t)
			reports, reportWriter := pipe(t)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			cmd := exec.CommandContext(ctx, os.Args[0])
			// With an hour to stop, a stop that waits for the log runs into the limit above.
			cmd.Env = []string{"KERNEL_TEST_PROGRAM=" + c.program, c.env, "DEMO_STOP_TIMEOUT=1h", "GORACE=atexit_sleep_ms=0", "GOCOVERDIR=" + t.TempDir()}
			cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = logWriter, logWriter, []*os.File{reportWriter}
			expect(t, cmd.Start(), nil)
			reportWriter.Close()
			_, err := io.ReadFull(reports, make([]byte, len("running")))
			expect(t, err, nil)

			if c.closed {
				// Before the stop, a line with no reader ends the program, as in any other. This one comes after it is up.
				for lines := bufio.NewScanner(logReader); !strings.Contains(lines.Text(), "started"); {
					if !lines.Scan() {
						t.Fatalf("the start was not logged: %v", lines.Err())
					}
				}
				logReader.Close()
			} else {
				go logWriter.Write(make([]byte, 4<<20)) //nolint:errcheck // it fills the pipe, and fails at cleanup
				awaitFull(t, logWriter)
			}
			expect(t, cmd.Process.Signal(syscall.SIGTERM), nil)
			expect(t, cmd.Wait(), nil)
			rest, _ := io.ReadAll(reports)
			expect(t, string(rest), "stopped")
		})
	}
}

func pipe(t *testing.T) (r, w *os.File) {
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { r.Close(); w.Close() })
	return r, w
}

func awaitFull(t *testing.T, w *os.File) {
	for {
		writable, err := unix.Poll([]unix.PollFd{{Fd: int32(w.Fd()), Events: unix.POLLOUT}}, 0)
		if err == nil && writable == 0 {
			return
		}
		expect(t, t.Context().Err(), nil)
		time.Sleep(time.Millisecond)
	}
}

// printsLate writes to stdout during its stop, once its stdin has been closed.
func printsLate() fx.Option {
	return hooks(
		fx.StopHook(func() { report("stopped") }),
		fx.StopHook(func() {
			fmt.Println("stopping")
			_, _ = io.Copy(io.Discard, os.Stdin)
			fmt.Println("to no reader")
		}),
	)
}

func TestAReaderThatGoesDuringTheStopDoesNotCutIt(t *testing.T) {
	for _, program := range []string{"late print", "fx: late print"} {
		t.Run(program, func(t *testing.T) {
			t.Parallel()
			logReader, logWriter := pipe(t)
			reports, reportWriter := pipe(t)
			stdin, proceed := pipe(t)
			cmd := exec.CommandContext(t.Context(), os.Args[0])
			cmd.Env = []string{"KERNEL_TEST_PROGRAM=" + program, "GORACE=atexit_sleep_ms=0", "GOCOVERDIR=" + t.TempDir()}
			cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = stdin, logWriter, logWriter, []*os.File{reportWriter}
			expect(t, cmd.Start(), nil)
			logWriter.Close()
			reportWriter.Close()

			lines := bufio.NewScanner(logReader)
			for lines.Scan() && lines.Text() != "stopping" {
				if strings.Contains(lines.Text(), `"started"`) {
					expect(t, cmd.Process.Signal(syscall.SIGTERM), nil)
				}
			}
			logReader.Close()
			proceed.Close()
			expect(t, cmd.Wait(), nil)
			rest, _ := io.ReadAll(reports)
			expect(t, string(rest), "stopped")
		})
	}
}
