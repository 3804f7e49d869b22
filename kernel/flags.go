package kernel

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/keelson/keelson/kernel/internal/settings"
)

func newFlagSet() *pflag.FlagSet {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.SortFlags = false
	return flags
}

// mergeFlags returns the flags of all the sets, any of which may be nil. Where two have the
// same name or the same letter, the earlier set's keeps it.
func mergeFlags(sets ...*pflag.FlagSet) *pflag.FlagSet {
	merged := newFlagSet()
	for _, set := range sets {
		if set == nil {
			continue
		}
		set.VisitAll(func(f *pflag.Flag) {
			if merged.Lookup(f.Name) != nil {
				return
			}
			if f.Shorthand != "" && merged.ShorthandLookup(f.Shorthand) != nil {
				withoutLetter := *f
				withoutLetter.Shorthand = ""
				f = &withoutLetter
			}
			merged.AddFlag(f)
		})
	}
	return merged
}

// programFlags returns the flags that the program has defined with package pflag or flag.
func programFlags() *pflag.FlagSet {
	own, standard := newFlagSet(), newFlagSet()
	pflag.VisitAll(func(f *pflag.Flag) {
		forwarded := *f
		forwarded.Value = forwardedValue{Value: f.Value, name: f.Name, set: pflag.Set, parsed: pflag.Parsed()}
		own.AddFlag(&forwarded)
	})
	flag.VisitAll(func(f *flag.Flag) {
		forwarded := pflag.PFlagFromGoFlag(f)
		forwarded.Value = forwardedValue{Value: forwarded.Value, name: f.Name, set: flag.Set, parsed: flag.Parsed()}
		standard.AddFlag(forwarded)
	})
	return mergeFlags(own, standard)
}

// forwardedValue sets a flag through its own package, so that the package knows that the flag
// was given. If the program has parsed its flags itself, they are only accepted: setting a
// list again would double it.
type forwardedValue struct {
	pflag.Value
	name   string
	set    func(name, value string) error
	parsed bool
}

func (v forwardedValue) Set(text string) error {
	if v.parsed {
		return nil
	}
	err := v.set(v.name, text)
	if invalid, ok := errors.AsType[*pflag.InvalidValueError](err); ok {
		return invalid.Unwrap() // the caller names the flag again
	}
	return err
}

// markParsed makes packages flag and pflag report that the command line has been parsed, as
// some loggers require, and gives them the command's arguments.
func markParsed(args []string) {
	rest := append([]string{"--"}, args...)
	// Neither can fail, since there are no flags among the arguments.
	if !flag.Parsed() {
		_ = flag.CommandLine.Parse(rest)
	}
	if !pflag.Parsed() {
		_ = pflag.CommandLine.Parse(rest)
	}
}

// parseFlags is flags.Parse, with a suggestion for a flag that is unknown.
func parseFlags(flags *pflag.FlagSet, args []string) error {
	err := flags.Parse(withTwoDashes(flags, args))
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok {
		return err
	}
	var names []string
	flags.VisitAll(func(f *pflag.Flag) { names = append(names, f.Name) })
	name, dashes := unknown.GetSpecifiedName(), "--"
	if short := unknown.GetSpecifiedShortnames(); short != "" {
		name, dashes = strings.Split(short, "=")[0], "-"
	}
	return fmt.Errorf("unknown flag %s%s (the nearest is --%s)", dashes, name, settings.Nearest(name, names))
}

// withTwoDashes rewrites -name as --name for the flags that the program has defined with
// package flag. That package accepts either, and pflag would read -name as letters.
func withTwoDashes(flags *pflag.FlagSet, args []string) []string {
	args = slices.Clone(args)
	for i := 0; i < len(args) && args[i] != "--"; i++ {
		if !strings.HasPrefix(args[i], "-") {
			continue
		}
		name, _, hasValue := strings.Cut(strings.TrimLeft(args[i], "-"), "=")
		f, long := flags.Lookup(name), strings.HasPrefix(args[i], "--")
		switch {
		case long:
		case f != nil && flag.Lookup(name) != nil:
			args[i] = "-" + args[i]
		case len(name) == 1:
			f = flags.ShorthandLookup(name)
		default:
			f = nil
		}
		if f != nil && f.NoOptDefVal == "" && !hasValue {
			i++ // the next argument is this flag's value, whatever it looks like
		}
	}
	return args
}

// describeFlags lists flags for --help.
func describeFlags(flags *pflag.FlagSet) string {
	var b strings.Builder
	flags.VisitAll(func(f *pflag.Flag) {
		if f.Hidden {
			return
		}
		argument, help := pflag.UnquoteUsage(f)
		if f.NoOptDefVal != "" {
			argument = ""
		}
		if f.Shorthand != "" && f.Shorthand != f.Name && f.Name != "help" {
			help += " (also -" + f.Shorthand + ")"
		}
		if !slices.Contains([]string{"", "false", "0", "0s", "[]"}, f.DefValue) {
			help += " (default " + f.DefValue + ")"
		}
		fmt.Fprintf(&b, "  --%-14s %s\n", f.Name+" "+argument, help)
	})
	return b.String()
}
