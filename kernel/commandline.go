package kernel

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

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

// ownFlags returns the flags that Main itself answers to.
func (line *commandLine) ownFlags(program string) *pflag.FlagSet {
	flags := newFlagSet()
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
	p.store, err = defineAll(found.Sections)
	if err != nil {
		return nil, err
	}
	known, err := sortCommands(found.Commands)
	if err != nil {
		return nil, err
	}
	line := &commandLine{}
	flags := mergeFlags(programFlags(), line.ownFlags(p.name))
	usage := describeFlags(flags) // the keys' flags are described with their keys
	p.store.reader.AddFlags(flags)
	if err := line.parse(flags, known, args); err != nil {
		return nil, fmt.Errorf("%w; see --help", err)
	}

	switch {
	case line.version:
		line.answer = buildInformation(p.name)
	case line.help && line.command != nil && line.command.needsProgram():
		line.answer = line.command.helpText(p.name)
	case line.help:
		err = found.Core.edit(p.store)
		line.answer = fmt.Sprintf("%s\nFlags:\n%s\nEach key below is read from its flag, or else its variable, or else the file.\n%s",
			known.synopsis(p.name), usage, p.store.reader.Help(p.name))
	default:
		err = p.load(line.files, found.Core)
		if err != nil && line.command != nil && line.command.inspects && !line.printConfig && p.store.salvage() == nil {
			fmt.Fprintf(os.Stderr, "%s: warning: the configuration is invalid, so some keys may have their defaults: %v\n", p.name, err)
			err = nil
		}
		if err == nil && line.printConfig {
			line.answer = p.store.initial.YAML()
		}
	}
	return line, err
}

// parse reads the flags before the command's name, and then those after it, among which
// the command's own come first.
func (line *commandLine) parse(flags *pflag.FlagSet, known commands, args []string) (err error) {
	flags.SetInterspersed(false)
	if err := parseFlags(flags, args); err != nil {
		return err
	}
	defer func() { markParsed(line.args) }()
	if flags.NArg() == 0 {
		return nil
	}
	line.command, err = known.find(flags.Arg(0))
	if err != nil {
		return err
	}
	line.args = flags.Args()[1:]
	if flags.ArgsLenAtDash() < 0 { // after "--", nothing is a flag
		later := mergeFlags(line.command.flags, flags)
		if err := parseFlags(later, line.args); err != nil {
			return err
		}
		line.args = later.Args()
	}

	switch name := line.command.name(); {
	case len(line.args) > 0 && !line.command.takesArgs():
		return fmt.Errorf("unexpected argument %q after %s", line.args[0], name)
	case (line.check || line.graph) && !line.command.needsProgram():
		return fmt.Errorf("--check and --graph do not apply to the command %s", name)
	}
	return nil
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
