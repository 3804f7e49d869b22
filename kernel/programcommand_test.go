//go:build unix

package kernel_test

import (
	"context"
	"flag"
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
)

// printer is a service that prints as it starts and stops. T makes it a type of its own.
type printer[T any] struct{ name string }

func (p *printer[T]) Run(ctx context.Context, ready func()) error {
	fmt.Println("+" + p.name)
	ready()
	<-ctx.Done()
	fmt.Println("-" + p.name)
	return nil
}

// billing has a database, a repository with a hook, a migration and a server.
func billing() fx.Option {
	flags := pflag.NewFlagSet("backfill", pflag.ContinueOnError)
	since := flags.DurationP("since", "s", time.Hour, "how far back to go")
	check := flags.Bool("check", false, "change nothing")
	migration := func(*printer[store]) lifecycle.Service {
		return lifecycle.Worker(func(context.Context) error { fmt.Println("+m"); return nil })
	}
	return fx.Options(
		say("i", nil, nil),
		kernel.Service("server", func() *printer[server] { return &printer[server]{"s"} }, lifecycle.InPhase(lifecycle.Ingress)),
		kernel.Service("db", func() *printer[store] { return &printer[store]{"d"} }),
		kernel.Service("migrate", migration, lifecycle.Task()),
		fx.Module("invoices",
			fx.Provide(fx.Private, func(lc fx.Lifecycle, _ *printer[store]) plain {
				lc.Append(fx.StartStopHook(func() { fmt.Println("+r") }, func() { fmt.Println("-r") }))
				return plain{}
			}),
			kernel.ProgramCommand("backfill [TENANT]", "bill again", flags, func(ctx context.Context, _ plain, args kernel.Args) error {
				fmt.Println("since", *since, "check", *check, args)
				switch strings.Join(args, " ") {
				case "fails":
					return errBoom
				case "panics":
					panic("oops")
				case "waits":
					<-ctx.Done()
					return ctx.Err()
				case "two words":
					return kernel.ErrUsage
				}
				return nil
			}),
		),
		kernel.ProgramCommand("migrate", "update the schema", nil, func(context.Context) error { return nil }, lifecycle.After("migrate")),
		kernel.ProgramCommand("broken", "", nil, func(context.Context, pool) error { return nil }),
		kernel.FallbackCommand("migrate", "", func(context.Context, *config.Store, []string) error { panic("overridden") }),
	)
}

func TestAProgramCommandStartsOnlyWhatItWasBuiltFrom(t *testing.T) {
	const parts = "+d +r -r -d"
	for name, test := range map[string]func(*testing.T){
		"flags and arguments": func(t *testing.T) {
			launch(t, "billing", "--log.level=warn", "backfill", "acme", "-s", "5m", "--check", "--stop.timeout=9s").ends(0, parts, "since 5m0s check true [acme]")
			launch(t, "billing", "backfill", "--", "--since").ends(0, parts, "since 1h0m0s check false [--since]")
			launch(t, "billing", "backfill", "--sinec=1h").ends(2, "", "the nearest is --since")
			launch(t, "billing", "migrate", "--since=1h").ends(2, "", "unknown flag --since")
		},
		"a service that it names": func(t *testing.T) { launch(t, "billing", "migrate").ends(0, "+d +m -d") },
		"an error":                func(t *testing.T) { launch(t, "billing", "backfill", "fails").ends(1, parts, "demo backfill: boom") },
		"a panic":                 func(t *testing.T) { launch(t, "billing", "backfill", "panics").ends(1, parts, "panic: oops") },
		"wrong arguments": func(t *testing.T) {
			launch(t, "billing", "backfill", "two", "words").ends(2, parts, "usage: demo backfill [TENANT]")
		},
		"a signal": func(t *testing.T) {
			launch(t, "billing", "backfill", "waits", "--stop.drain-delay=1h", "--stop.timeout=2h").await("since").
				signal(syscall.SIGTERM).ends(1, parts, "demo backfill: interrupted: signal: terminated")
		},
		"a missing dependency": func(t *testing.T) { launch(t, "billing", "broken").ends(2, "", "missing type: kernel_test.pool") },
		"answers that start nothing": func(t *testing.T) {
			launch(t, "billing", "backfill", "--help").ends(0, "", "Usage: demo backfill [TENANT] [flags]", "how far back to go (also -s) (default 1h0m0s)")
			launch(t, "billing", "--check", "migrate").ends(0, "", "valid")
		},
	} {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(t) })
	}
}

// ownFlags defines flags as a program does before it calls Main.
func ownFlags(parse bool) fx.Option {
	var tags []string
	flag.Func("tag", "add a tag", func(tag string) error { tags = append(tags, tag); return nil })
	file := flag.String("config", "", "the program's own")
	host := pflag.StringP("host", "h", "", "where to connect")
	if parse {
		flag.Parse()
	}
	return fx.Options(shutdown(0), fx.Invoke(func() {
		fmt.Println(tags, *file, *host, flag.Parsed(), flag.NFlag(), pflag.CommandLine.Changed("host"))
	}))
}

func TestMainAcceptsTheProgramsOwnFlags(t *testing.T) {
	launch(t, "flags", "-tag", "-tag", "--tag=b", "-config=own.toml", "-h", "db", "--log.level=warn").ends(0, "", "[-tag b] own.toml db true 2 true")
	launch(t, "parsed flags", "-tag", "a").ends(0, "", "[a]   true 1 false")
	launch(t, "flags", "--help").ends(0, "", "where to connect (also -h)", "add a tag", "--graph")
}

func TestTheVersionCanBeSetAtLinkTime(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "run", "-ldflags=-X "+root+"kernel.version=1.4.2", "../examples/hello", "--version").CombinedOutput()
	if err != nil || !strings.HasPrefix(string(out), "hello 1.4.2\n") {
		t.Errorf("%v: %s", err, out)
	}
}
