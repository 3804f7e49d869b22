package kernel

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/spf13/pflag"

	"github.com/keelson/keelson/kernel/config"
)

// commandLine is what the program was asked to do.
type commandLine struct {
	file                              string
	help, version, printConfig, check bool

	answer string // if set, all there is to do is print it
}

func (line *commandLine) flags(program string) *pflag.FlagSet {
	flags := pflag.NewFlagSet(program, pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.SortFlags = false
	flags.StringVar(&line.file, "config", "", "read the YAML `file` [$"+config.Variable(program, "config")+"]")
	flags.BoolVar(&line.check, "check", false, "validate the configuration and the wiring, open nothing, and exit")
	flags.BoolVar(&line.printConfig, "print-config", false, "print the values in force, with secrets masked, and exit")
	flags.BoolVar(&line.version, "version", false, "print build information and exit")
	flags.BoolVarP(&line.help, "help", "h", false, "print this help and exit")
	return flags
}

// configure reads the command line, and loads the configuration into p.store.
func (p *program) configure(args []string) (*commandLine, error) {
	found, err := p.survey()
	if err != nil {
		return nil, err
	}
	if p.store, err = defineAll(found.Sections); err != nil {
		return nil, err
	}
	line := &commandLine{}
	flags := line.flags(p.name)
	usage := ""
	flags.VisitAll(func(f *pflag.Flag) {
		argument, help := pflag.UnquoteUsage(f)
		if f.NoOptDefVal != "" {
			argument = ""
		}
		usage += fmt.Sprintf("  --%-14s %s\n", f.Name+" "+argument, help)
	})
	line.file = os.Getenv(config.Variable(p.name, "config"))
	p.store.AddFlags(flags)
	if err := parse(flags, args); err != nil {
		return nil, fmt.Errorf("%w; see --help", err)
	}

	switch {
	case line.version:
		line.answer = version(p.name)
	case line.help:
		err = found.Core.edit(p.store)
		line.answer = fmt.Sprintf("Usage: %s [flags]\n\n%s\nEach key below is read from its flag, or else its variable, or else the file.\n%s",
			p.name, usage, p.store.Help(p.name))
	default:
		if err = p.load(line.file, flags, found.Core); line.printConfig {
			line.answer = p.store.YAML()
		}
	}
	return line, err
}

func parse(flags *pflag.FlagSet, args []string) error {
	err := flags.Parse(args)
	if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok {
		var names []string
		flags.VisitAll(func(f *pflag.Flag) { names = append(names, f.Name) })
		name, dashes := unknown.GetSpecifiedName(), "--"
		if short := unknown.GetSpecifiedShortnames(); short != "" {
			name, dashes = strings.Split(short, "=")[0], "-"
		}
		return fmt.Errorf("unknown flag %s%s (the nearest is --%s)", dashes, name, config.Nearest(name, names))
	}
	if err == nil && flags.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q", flags.Arg(0))
	}
	return err
}

func (p *program) load(file string, flags *pflag.FlagSet, k *core) error {
	var fileErr error
	if file != "" {
		fileErr = p.store.LoadFile(file)
	}
	if err := errors.Join(fileErr, p.store.LoadEnvironment(p.name, os.LookupEnv), p.store.LoadFlags(flags), k.edit(p.store)); err != nil {
		return err
	}
	return new(ownConfig).read(p.store)
}

func version(program string) string {
	info, ok := debug.ReadBuildInfo()
	if !ok {
		info = &debug.BuildInfo{}
	}
	var b strings.Builder
	fmt.Fprintf(&b, "%s %s\n  %s %s/%s\n", program, info.Main.Version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
	for _, setting := range info.Settings {
		if strings.HasPrefix(setting.Key, "vcs.") {
			fmt.Fprintf(&b, "  %s %s\n", setting.Key, setting.Value)
		}
	}
	for _, dep := range info.Deps {
		if strings.HasSuffix(dep.Path, "/keelson") {
			fmt.Fprintf(&b, "  keelson %s\n", dep.Version)
		}
	}
	return b.String()
}
