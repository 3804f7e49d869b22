// Keelsonvet finds the lines at which a program's start, restart or stop will break.
//
// Usage:
//
//	keelsonvet [flags] packages
//	go vet -vettool=$(which keelsonvet) packages
//
// "keelsonvet help" lists the analyzers, and "keelsonvet help NAME" explains one.
// Run without go vet, it exits with 3 if it finds something (0 with -json), with 1 if the
// packages cannot be analyzed, and with 2 on bad usage.
package main

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis/unitchecker"

	"github.com/keelson/keelson/analyzers"
)

const (
	exitFailed   = 1
	exitUsage    = 2
	exitFindings = 3
)

func main() {
	args := os.Args[1:]
	if calledByVet(args) || len(args) > 1 && args[0] == "help" {
		unitchecker.Main(analyzers.All()...)
	}
	os.Exit(runStandalone(args))
}

func calledByVet(args []string) bool {
	return len(args) > 0 && (args[0] == "-flags" || args[0] == "-V=full" || strings.HasSuffix(args[len(args)-1], ".cfg"))
}

// runStandalone runs go vet with this program as its tool. That way the build cache is
// used, and a dependency is analyzed once and not on every run.
func runStandalone(args []string) int {
	flags := flag.NewFlagSet("keelsonvet", flag.ExitOnError)
	format := flags.String("format", "text", "print findings as text, json, github (workflow commands) or gitlab (a code quality report)")
	asJSON := flags.Bool("json", false, "the same as -format=json")
	fix := flags.Bool("fix", false, "apply the suggested fixes")
	diff := flags.Bool("diff", false, "print the suggested fixes as a patch")
	flags.String("tags", "", "build tags, separated by commas")
	for _, a := range analyzers.All() {
		summary, _, _ := strings.Cut(a.Doc, "\n")
		flags.Bool(a.Name, false, summary)
	}
	flags.Usage = func() {
		fmt.Fprint(flags.Output(), "usage: keelsonvet [flags] packages\n       keelsonvet help ANALYZER\n\n"+
			"All analyzers run, unless -NAME picks some or -NAME=false leaves some out.\n\n")
		flags.PrintDefaults()
	}
	if slices.Equal(args, []string{"help"}) {
		flags.SetOutput(os.Stdout)
		flags.Usage()
		return 0
	}
	_ = flags.Parse(args) // it exits on an error
	if *asJSON {
		*format = "json"
	}
	write := formats[*format]
	switch misplaced := slices.IndexFunc(flags.Args(), func(arg string) bool { return strings.HasPrefix(arg, "-") }); {
	case flags.NArg() == 0:
		flags.Usage()
		return exitUsage
	case misplaced >= 0:
		return fail(exitUsage, fmt.Errorf("%s must come before the packages", flags.Arg(misplaced)))
	case write == nil:
		return fail(exitUsage, fmt.Errorf("-format is text, json, github or gitlab, not %q", *format))
	case (*fix || *diff) && *format != "text":
		return fail(exitUsage, errors.New("-fix and -diff print no findings, so they take no format"))
	}

	vetArgs := []string{"-json"}
	if *fix || *diff {
		vetArgs = []string{"-fix"}
	}
	flags.Visit(func(f *flag.Flag) {
		if !slices.Contains([]string{"format", "json", "fix"}, f.Name) {
			vetArgs = append(vetArgs, "-"+f.Name+"="+f.Value.String())
		}
	})
	output, vetErr := vet(append(vetArgs, flags.Args()...))

	var found results
	var err error
	if *fix || *diff {
		_, err = os.Stdout.Write(output)
		if err == nil && len(output) > 0 {
			return exitFindings // go vet fails when it has a patch
		}
	} else {
		found, err = parse(output)
		if err == nil {
			err = write(found) // also when some packages are broken
		}
	}
	if err := errors.Join(vetErr, err); err != nil {
		return fail(exitFailed, err)
	}
	if len(found) > 0 && *format != "json" {
		return exitFindings
	}
	return 0
}

func vet(args []string) ([]byte, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	var output bytes.Buffer
	cmd := exec.Command("go", append([]string{"vet", "-vettool=" + self}, args...)...)
	cmd.Stdout, cmd.Stderr = &output, os.Stderr
	if err := cmd.Run(); err != nil {
		return output.Bytes(), fmt.Errorf("go vet: %w", err)
	}
	return output.Bytes(), nil
}

func fail(code int, err error) int {
	fmt.Fprintln(os.Stderr, "keelsonvet:", err)
	return code
}
