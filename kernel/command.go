package kernel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/pflag"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/internal/settings"
	"github.com/keelson/keelson/lifecycle"
)

// ErrUsage is what a [Command] returns or wraps when its arguments or the
// configuration are wrong. The exit code is then 2.
var ErrUsage = errors.New("usage")

// Command adds a subcommand to [Main], and to its --help. usage is the command's name,
// followed by a description of its arguments if it takes any: "probe ready|health".
//
// run gets the loaded configuration, and the application is neither built nor started.
// [ProgramCommand] is for a command that needs it.
// Signals keep their default effect. The exit code is 0, or 1 if run returns an error,
// which is printed. Outside Main, the option does nothing.
func Command(usage, help string, run func(ctx context.Context, store *config.Store, args []string) error) fx.Option {
	return plainCommand("kernel.Command", command{usage: usage, help: help, run: run})
}

// FallbackCommand is [Command] for a module. If the program has a command of the same
// name, that one is used instead.
func FallbackCommand(usage, help string, run func(ctx context.Context, store *config.Store, args []string) error) fx.Option {
	return plainCommand("kernel.FallbackCommand", command{usage: usage, help: help, run: run, fallback: true})
}

// InspectCommand is [Command] for one that only looks at a running instance, such as a health
// check. That instance keeps its last good values when a file becomes invalid, so the command
// runs then too: it prints a warning, and gets the values that could still be read.
func InspectCommand(usage, help string, run func(ctx context.Context, store *config.Store, args []string) error) fx.Option {
	return plainCommand("kernel.InspectCommand", command{usage: usage, help: help, run: run, inspects: true})
}

func plainCommand(option string, c command) fx.Option {
	if c.run == nil {
		return fx.Error(fmt.Errorf("%s(%q): needs a function", option, c.usage))
	}
	return c.declare(option)
}

type command struct {
	usage, help string
	fallback    bool
	inspects    bool

	// A [Command] has run, and a [ProgramCommand] may have the other two.
	run     func(context.Context, *config.Store, []string) error
	flags   *pflag.FlagSet
	options []lifecycle.Option
}

func (c command) name() string {
	name, _, _ := strings.Cut(strings.TrimSpace(c.usage), " ")
	return name
}

func (c command) takesArgs() bool    { return len(strings.Fields(c.usage)) > 1 }
func (c command) needsProgram() bool { return c.run == nil }

func (c command) declare(option string) fx.Option {
	if c.name() == "" || strings.HasPrefix(c.name(), "-") {
		return fx.Error(fmt.Errorf("%s(%q): needs a name that is not a flag", option, c.usage))
	}
	return fx.Provide(fx.Annotated{Group: "kernel.commands", Target: func() command { return c }})
}

// commands is sorted by name.
type commands []command

// sortCommands also leaves out each fallback for which the program has a command.
func sortCommands(declared []command) (all commands, err error) {
	for _, c := range declared {
		overrides := func(other command) bool { return !other.fallback && other.name() == c.name() }
		if !c.fallback || !slices.ContainsFunc(declared, overrides) {
			all = append(all, c)
		}
	}
	slices.SortFunc(all, func(a, b command) int { return cmp.Compare(a.name(), b.name()) })
	for i := 1; i < len(all); i++ {
		if all[i].name() == all[i-1].name() {
			return nil, fmt.Errorf("there are two commands named %q", all[i].name())
		}
	}
	return all, nil
}

func (all commands) find(name string) (*command, error) {
	if len(all) == 0 {
		return nil, fmt.Errorf("unexpected argument %q", name)
	}
	var names []string
	for _, c := range all {
		if c.name() == name {
			return &c, nil
		}
		names = append(names, c.name())
	}
	return nil, fmt.Errorf("unknown command %q (the nearest is %s)", name, settings.Nearest(name, names))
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

// report writes what the command returned to out, and returns the exit code.
func (c *command) report(out io.Writer, program string, err error) int {
	if err == nil {
		return 0
	}
	if err == ErrUsage { //nolint:errorlint // only the bare error has nothing to say
		fmt.Fprintf(out, "usage: %s %s\n", program, c.usage)
	} else {
		fmt.Fprintf(out, "%s %s: %v\n", program, c.name(), err)
	}
	if errors.Is(err, ErrUsage) {
		return exitUsage
	}
	return 1
}
