package kernel_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
)

// runShop runs a program of the given options in a subprocess, which is this test again.
func runShop(t *testing.T, args string, code int, texts []string, opts ...fx.Option) string {
	t.Helper()
	if args, isShop := os.LookupEnv("SHOP_ARGS"); isShop {
		os.Args = append([]string{"shop"}, strings.Fields(args)...)
		kernel.Main("shop", opts...)
	}
	test, _, _ := strings.Cut(t.Name(), "/")
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+test+"$")
	cmd.Env = append(os.Environ(), "SHOP_ARGS="+args, "GORACE=atexit_sleep_ms=0")
	out, err := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != code {
		t.Errorf("shop %s: %v, want exit %d:\n%s", args, err, code, out)
	}
	for _, text := range texts {
		if !strings.Contains(string(out), text) {
			t.Errorf("shop %s: no %q in:\n%s", args, text, out)
		}
	}
	return string(out)
}

func TestACommandGetsTheConfigurationAndBuildsNothing(t *testing.T) {
	shop := fx.Options(
		kernel.Config("greeting", struct{ Word string }{"hello"}),
		fx.Invoke(func() { panic("built") }),
		kernel.Command("greet NAME", "say the word", func(_ context.Context, store *config.Store, args []string) error {
			if len(args) != 1 {
				return kernel.ErrUsage
			}
			fmt.Println(store.Text("greeting.word"), args[0])
			return nil
		}),
		fx.Module("nested", kernel.Command("fail", "do not succeed", func(context.Context, *config.Store, []string) error {
			return errors.New("no luck")
		})),
	)
	for _, c := range []struct {
		args string
		code int
		want []string
	}{
		{"greet you", 0, []string{"hello you"}},
		{"--greeting.word hi greet you", 0, []string{"hi you"}},
		{"greet you --greeting.word=hi", 0, []string{"hi you"}},
		{"fail", 1, []string{"shop fail: no luck"}},
		{"greet", 2, []string{"usage: shop greet NAME"}},
		{"fail now", 2, []string{`unexpected argument "now"`}},
		{"gret you", 2, []string{`unknown command "gret" (the nearest is greet)`}},
		{"greet you --stop.timeout=5", 2, []string{"stop.timeout"}},
		{"greet you --check", 2, []string{"do not apply"}},
		{"--help", 0, []string{"shop COMMAND [flags]", "  fail        do not succeed\n  greet NAME  say the word\n", "--graph"}},
	} {
		runShop(t, c.args, c.code, c.want, shop)
	}
}

func TestTwoCommandsOfOneNameAreAWiringError(t *testing.T) {
	sync := kernel.Command("sync", "", func(context.Context, *config.Store, []string) error { return nil })
	runShop(t, "sync", 2, []string{`two commands named "sync"`}, sync, sync)
}

func TestGraphPrintsTheStartOrderAsDOTAndStartsNothing(t *testing.T) {
	build := func() lifecycle.Service {
		return lifecycle.Worker(func(context.Context) error { panic("started") })
	}
	runShop(t, "--graph", 0, []string{
		"//   1  core     db\n//   2  core     the \"cache\" (after db)\n//   3  ingress  api\n",
		"digraph \"shop\" {\n",
		"subgraph cluster_core {\n\t\tlabel=\"core\";\n\t\t\"db\";\n\t\t\"the \\\"cache\\\"\";\n\t}\n",
		`"db" -> "the \"cache\"";`,
		`"the \"cache\"" -> "api" [style=dashed, ltail=cluster_core, lhead=cluster_ingress];`,
	},
		kernel.Service("api", build, lifecycle.InPhase(lifecycle.Ingress)),
		kernel.Service(`the "cache"`, build, lifecycle.After("db")),
		kernel.Service("db", build),
	)
}
