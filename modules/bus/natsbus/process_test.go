//go:build unix

package natsbus_test

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
)

const roleVariable = "NATSBUS_TEST_ROLE"

// TestMain turns the test binary into a program that reports on its standard output.
func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		roles := map[string]fx.Option{"load": load(), "signalled": signalled(), "deadly": deadly(), "doomed": doomed(), "frozen": frozen(), "failing": failing()}
		kernel.Main("child", natsserver.Module, natsclient.Module, natsbus.Module, orders, roles[role])
	}
	// Most of these tests wait for a server's timers, so few cores need not mean few at once.
	if err := flag.Set("test.parallel", strconv.Itoa(max(4, runtime.GOMAXPROCS(0)))); err != nil {
		panic(err)
	}
	m.Run()
}

// brief is how long the killed program's messages stay with it.
var brief = bus.AckWait(time.Second)

func load() fx.Option {
	return fx.Options(
		bus.Subscription("worker", "orders.a", func() bus.HandlerFunc {
			return func(_ context.Context, m bus.Message) error {
				_, err := fmt.Println("handled", string(m.Data))
				return err
			}
		}, brief),
		kernel.Service("load", func(b *bus.Bus) lifecycle.Service {
			return lifecycle.Worker(func(ctx context.Context) error {
				var wg sync.WaitGroup
				for caller := range 64 {
					wg.Go(func() {
						for i := range 10_000 {
							if data := fmt.Sprint(caller, "/", i); b.Publish(ctx, "orders.a", []byte(data)) == nil {
								fmt.Println("stored", data)
							}
						}
					})
				}
				wg.Wait()
				return nil
			})
		}, lifecycle.InPhase(lifecycle.Ingress)),
	)
}

func signalled() fx.Option {
	return fx.Options(
		bus.Subscription("worker", "orders.a", func(b *bus.Bus) bus.HandlerFunc {
			return func(ctx context.Context, _ bus.Message) error {
				fmt.Println("handling")
				for s, _ := b.StatusOf("worker"); s.State != lifecycle.Stopping; s, _ = b.StatusOf("worker") {
					time.Sleep(time.Millisecond)
				}
				return b.Publish(ctx, "orders.b", []byte("from the handler"))
			}
		}),
		kernel.Service("user", func(b *bus.Bus) lifecycle.Service {
			return lifecycle.Hooks(
				func(ctx context.Context) error { return b.Publish(ctx, "orders.a", []byte("first")) },
				func(ctx context.Context) error { return b.Publish(ctx, "orders.b", []byte("from the stop")) },
			)
		}),
	)
}

// deadly dies on one message, while another is often in a handler too.
func deadly() fx.Option {
	return bus.Subscription("worker", "orders.a", func(b *bus.Bus) bus.HandlerFunc {
		go func() {
			for s, _ := b.StatusOf("worker"); s.State != lifecycle.Up || s.Lag > 0 || s.DeadLettered == 0; s, _ = b.StatusOf("worker") {
				time.Sleep(time.Millisecond)
			}
			fmt.Println("survived")
		}()
		return func(_ context.Context, m bus.Message) error {
			if string(m.Data) == "deadly" {
				syscall.Exit(9)
			}
			time.Sleep(50 * time.Millisecond)
			return nil
		}
	}, bus.AckWait(200*time.Millisecond), bus.Concurrency(2))
}

// doomed dies a while after its first message arrives, whether or not the handler gets it.
// The handler is healthy, but too slow ever to finish.
func doomed() fx.Option {
	return bus.Subscription("worker", "orders.a", func(b *bus.Bus) bus.HandlerFunc {
		go func() {
			for s, _ := b.StatusOf("worker"); s.State != lifecycle.Up || s.Lag > 0; s, _ = b.StatusOf("worker") {
				time.Sleep(time.Millisecond)
			}
			time.Sleep(500 * time.Millisecond)
			syscall.Exit(9)
		}()
		return func(ctx context.Context, _ bus.Message) error {
			<-ctx.Done()
			return ctx.Err()
		}
	}, bus.AckWait(200*time.Millisecond))
}

var keyedByData = bus.OrderBy(func(m bus.Message) string { return string(m.Data) })

// frozen has a retry waiting for each message, and prints when each call of its handler began.
func frozen() fx.Option {
	return bus.Subscription("worker", "orders.a", func(context.Context, bus.Message) error {
		fmt.Println(time.Now().UnixNano())
		return bus.RetryAfter(3*time.Second, lifecycle.ErrUnavailable)
	}, keyedByData, bus.Concurrency(8))
}

func TestAnOwnerThatWakesAfterItsLeaseBeginsNothing(t *testing.T) {
	t.Parallel()
	const keys = 200
	url := natstest.Start(t).URL()
	p := start(t, on(url), orders)
	for key := range keys {
		must(t, p.Publish(t.Context(), "orders.a", fmt.Append(nil, key)))
	}
	owner, lines := spawn(t, "frozen", t.TempDir(), "--nats.url", url, "--stop.drain-delay", "0s")
	for range keys {
		if !lines.Scan() {
			t.Fatal("the owner has ended")
		}
	}
	must(t, owner.Process.Signal(syscall.SIGSTOP))
	got := p.collect("worker", "orders.a", keyedByData)
	for range keys {
		receive(t, got)
	}
	_, js := natstest.Connect(t, url)
	natstest.Eventually(t, "all are acknowledged", func() bool {
		consumer, err := js.Consumer(t.Context(), "ORDERS", "worker")
		return err == nil && consumer.CachedInfo().NumAckPending == 0
	})

	woken := time.Now().UnixNano()
	must(t, owner.Process.Signal(syscall.SIGCONT))
	must(t, owner.Process.Signal(syscall.SIGTERM))
	for lines.Scan() {
		if began, _ := strconv.ParseInt(lines.Text(), 10, 64); began > woken {
			t.Error("it began a message that the next owner had finished")
		}
	}
	must(t, owner.Wait())
}

func spawn(t *testing.T, role, store string, flags ...string) (*exec.Cmd, *bufio.Scanner) {
	return spawnLogging(t, t.Output(), role, append([]string{"--nats.store-dir", store, "--log.level", "error"}, flags...)...)
}

func spawnLogging(t *testing.T, log io.Writer, role string, flags ...string) (*exec.Cmd, *bufio.Scanner) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, os.Args[0], flags...)
	cmd.Env, cmd.Stderr = append(os.Environ(), roleVariable+"="+role), log
	out, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	return cmd, bufio.NewScanner(out)
}

func reopen(t *testing.T, store string) *program {
	return start(t, natsserver.Module, natsclient.Module, natsbus.Module, orders, kernel.Set("nats.store-dir", store))
}

func TestEveryAcknowledgedMessageIsHandledAfterAKill(t *testing.T) {
	t.Parallel()
	store := t.TempDir()
	cmd, lines := spawn(t, "load", store)
	seen := map[string]map[string]bool{"stored": {}, "handled": {}}
	for lines.Scan() {
		what, data, _ := strings.Cut(lines.Text(), " ")
		seen[what][data] = true
		if what == "stored" && len(seen[what]) == 1500 {
			must(t, cmd.Process.Kill())
		}
	}
	owed := seen["stored"]
	if err := cmd.Wait(); len(owed) < 1500 {
		t.Fatalf("it ended with %v after %d publishes", err, len(owed))
	}
	for data := range seen["handled"] {
		delete(owed, data)
	}
	t.Logf("%d were left to handle", len(owed))
	for got := reopen(t, store).collect("worker", "orders.a", brief); len(owed) > 0; {
		delete(owed, string(receive(t, got).Data))
	}
}

func TestASignalInsideAHandlerLosesAndRepeatsNothing(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT} {
		store := t.TempDir()
		cmd, lines := spawn(t, "signalled", store)
		if !lines.Scan() {
			t.Fatalf("it ended with %v before handling anything", cmd.Wait())
		}
		must(t, cmd.Process.Signal(signal))
		must(t, cmd.Wait())

		p := reopen(t, store)
		must(t, p.Publish(t.Context(), "orders.a", []byte("second")))
		// In order, a message that was not acknowledged would come before the next.
		published, again := p.collect("reader", "orders.b"), p.collect("worker", "orders.a", bus.InOrder())
		got := fmt.Sprintf("%s, %s, %s", receive(t, published).Data, receive(t, published).Data, receive(t, again).Data)
		if got != "from the handler, from the stop, second" {
			t.Errorf("%v: got %s", signal, got)
		}
	}
}

// The embedded server dies too, often before it has stored that the message was delivered.
func TestAMessageThatKillsTheProcessBecomesADeadLetter(t *testing.T) {
	t.Parallel()
	for _, published := range [][]string{{"deadly"}, {"innocent", "deadly", "bystander"}} {
		store := t.TempDir()
		p := reopen(t, store)
		for _, data := range published {
			must(t, p.Publish(t.Context(), "orders.a", []byte(data)))
		}
		p.app.RequireStop()
		for deaths := 0; ; deaths++ {
			cmd, lines := spawn(t, "deadly", store)
			if lines.Scan() {
				t.Logf("it died %d times", deaths)
				must(t, errors.Join(cmd.Process.Signal(syscall.SIGTERM), cmd.Wait()))
				break
			}
			if err := cmd.Wait(); deaths == 20 {
				t.Fatalf("it keeps dying: %v", err)
			}
		}
		var dead []string
		for letter, err := range reopen(t, store).DeadLetters(t.Context(), "worker") {
			must(t, err)
			dead = append(dead, string(letter.Data)+": "+letter.Cause)
		}
		if len(dead) != 1 || !strings.HasPrefix(dead[0], "deadly: the process died") {
			t.Errorf("the dead letters are %q", dead)
		}
	}
}

func TestACrashLoopWithAnotherCauseMakesNoDeadLetter(t *testing.T) {
	t.Parallel()
	store := t.TempDir()
	p := reopen(t, store)
	must(t, p.Publish(t.Context(), "orders.a", []byte("healthy")))
	p.app.RequireStop()
	for range 9 {
		cmd, _ := spawn(t, "doomed", store)
		if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 9 {
			t.Fatalf("it ended with %v", err)
		}
	}
	p = reopen(t, store)
	for letter, err := range p.DeadLetters(t.Context(), "worker") {
		t.Fatalf("got %+v, %v", letter, err)
	}
	receive(t, p.collect("worker", "orders.a", brief))
}
