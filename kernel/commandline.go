package kernel

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/keelson/keelson/kernel/internal/settings"
)

// commandLine is what the program was asked to do.
type commandLine struct {
	files                                    []string
	help, version, printConfig, check, graph bool

	command *command // if set, it runs instead of the application
	args    []string
	answer  string // if set, all there is to do is print it
}

func (line *commandLine) flags(program string) *pflag.FlagSet {
	flags := pflag.NewFlagSet(program, pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.SortFlags = false
	flags.StringArrayVar(&line.files, "config", nil, "read the YAML `file`; of several, each overrides those before it [$"+settings.Variable(program, "config")+"]")
	flags.BoolVar(&line.check, "check", false, "validate the configuration and the wiring, open nothing, and exit")
	flags.BoolVar(&line.printConfig, "print-config", false, "print the values in force, with secrets masked, and exit")
	flags.BoolVar(&line.graph, "graph", false, "print the start order and the dependency graph, as DOT, and exit")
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
	known, err := sortCommands(found.Commands)
	if err != nil {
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
	p.store.reader.AddFlags(flags)
	if err := line.parse(flags, known, args); err != nil {
		return nil, fmt.Errorf("%w; see --help", err)
	}

	switch {
	case line.version:
		line.answer = version(p.name)
	case line.help:
		err = found.Core.edit(p.store)
		line.answer = fmt.Sprintf("%s\nFlags:\n%s\nEach key below is read from its flag, or else its variable, or else the file.\n%s",
			known.synopsis(p.name), usage, p.store.reader.Help(p.name))
	default:
		err = p.load(line.files, found.Core)
		if err == nil && line.printConfig {
			line.answer = p.store.initial.YAML()
		}
	}
	return line, err
}

func (line *commandLine) parse(flags *pflag.FlagSet, known commands, args []string) error {
	err := flags.Parse(args)
	if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok {
		var names []string
		flags.VisitAll(func(f *pflag.Flag) { names = append(names, f.Name) })
		name, dashes := unknown.GetSpecifiedName(), "--"
		if short := unknown.GetSpecifiedShortnames(); short != "" {
			name, dashes = strings.Split(short, "=")[0], "-"
		}
		return fmt.Errorf("unknown flag %s%s (the nearest is --%s)", dashes, name, settings.Nearest(name, names))
	}
	if err != nil || flags.NArg() == 0 {
		return err
	}
	if line.command, err = known.choose(flags.Args()); err == nil && (line.check || line.graph) {
		return fmt.Errorf("--check and --graph do not apply to the command %s", line.command.name)
	}
	line.args = flags.Args()[1:]
	return err
}

// load reads the configuration. The files are those of --config, or else of its variable.
func (p *program) load(files []string, k *core) error {
	if len(files) == 0 {
		files = filepath.SplitList(os.Getenv(settings.Variable(p.name, "config")))
	}
	directory, _ := os.Getwd() // without it, relative paths still work until the program changes directory
	p.store.reader.UseProcess(settings.Process{
		Name:        p.name,
		Files:       slices.DeleteFunc(files, func(path string) bool { return path == "" }),
		Directory:   directory,
		Environment: settings.Environment(os.Environ()),
	})
	if err := k.edit(p.store); err != nil {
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
