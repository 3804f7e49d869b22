package kernel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/internal/settings"
)

// ErrUsage is what a [Command] returns or wraps when its arguments or the
// configuration are wrong. The exit code is then 2.
var ErrUsage = errors.New("usage")

// Command adds a subcommand to [Main], and to its --help. usage is the command's name,
// followed by a description of its arguments if it takes any: "probe ready|health".
//
// run gets the loaded configuration, and the application is neither built nor started.
// Signals keep their default effect. The exit code is 0, or 1 if run returns an error,
// which is printed. Outside Main, the option does nothing.
func Command(usage, help string, run func(ctx context.Context, store *config.Store, args []string) error) fx.Option {
	words := strings.Fields(usage)
	if len(words) == 0 || strings.HasPrefix(words[0], "-") || run == nil {
		return fx.Error(fmt.Errorf("kernel.Command(%q): needs a name that is not a flag, and a function", usage))
	}
	c := command{name: words[0], takesArgs: len(words) > 1, usage: usage, help: help, run: run}
	return fx.Provide(fx.Annotated{Group: "kernel.commands", Target: func() command { return c }})
}

type command struct {
	name, usage, help string
	takesArgs         bool
	run               func(context.Context, *config.Store, []string) error
}

// commands is sorted by name.
type commands []command

func sortCommands(all []command) (commands, error) {
	slices.SortFunc(all, func(a, b command) int { return cmp.Compare(a.name, b.name) })
	for i := 1; i < len(all); i++ {
		if all[i].name == all[i-1].name {
			return nil, fmt.Errorf("there are two commands named %q", all[i].name)
		}
	}
	return all, nil
}

// choose returns the command that args begin with.
func (all commands) choose(args []string) (*command, error) {
	if len(all) == 0 {
		return nil, fmt.Errorf("unexpected argument %q", args[0])
	}
	var names []string
	for _, c := range all {
		if names = append(names, c.name); c.name != args[0] {
			continue
		}
		if len(args) > 1 && !c.takesArgs {
			return nil, fmt.Errorf("unexpected argument %q after %s", args[1], c.name)
		}
		return &c, nil
	}
	return nil, fmt.Errorf("unknown command %q (the nearest is %s)", args[0], settings.Nearest(args[0], names))
}

// synopsis is the top of --help.
func (all commands) synopsis(program string) string {
	var b strings.Builder
	fmt.Fprintf(&b, "Usage: %s [flags]\n", program)
	if len(all) > 0 {
		fmt.Fprintf(&b, "       %s COMMAND [flags]\n\nCommands:\n", program)
		table := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
		for _, c := range all {
			fmt.Fprintf(table, "  %s\t%s\n", c.usage, c.help)
		}
		table.Flush()
	}
	return b.String()
}

// execute runs the command and returns the exit code.
func (c *command) execute(p *program, args []string) int {
	err := c.run(context.Background(), p.store.public(), args)
	if err == nil {
		return 0
	}
	if err == ErrUsage { //nolint:errorlint // only the bare error has nothing to say
		fmt.Fprintf(os.Stderr, "usage: %s %s\n", p.name, c.usage)
	} else {
		fmt.Fprintf(os.Stderr, "%s %s: %v\n", p.name, c.name, err)
	}
	if errors.Is(err, ErrUsage) {
		return exitUsage
	}
	return 1
}
