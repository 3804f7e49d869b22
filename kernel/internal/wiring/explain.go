// Package wiring examines a list of fx options, and words fx's errors for the person who
// listed them.
package wiring

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"strings"

	"go.uber.org/dig"
)

// providers says what provides the types of our own modules, by their package or
// their full name. The kernel cannot import them to ask.
var providers = map[string]string{
	"ops": "ops.Module", "prometheus": "ops.Module",
	"httpserver": "httpserver.Module", "grpcserver": "grpcserver.Module", "gateway": "gateway.Module",
	"natsserver": "natsserver.Module", "natsclient": "natsclient.Module",
	"bus": "natsbus.Module or membus.Module", "natsbus": "natsbus.Module", "membus": "membus.Module",
	"lifecycle.Supervisor": "kernel.Supervisor, and the same name in a name:\"…\" tag",
}

// opsModules names the form of ops.Module for a program that provides the type itself.
var opsModules = map[string]string{
	"*prometheus.Registry":  "ops.ModuleOnRegistry",
	"prometheus.Registerer": "ops.ModuleOnRegisterer",
}

var (
	twicePattern    = regexp.MustCompile(`cannot provide \*kernel\.listedTwice\[name="(.+?)"\]`)
	servicePattern  = regexp.MustCompile(`cannot provide kernel\.service\[name=(".+?")\]`)
	conflictPattern = regexp.MustCompile(`cannot provide function "(.+?)"\.(\S+) \((.+?)\): cannot provide (\S+) from .*already provided by "(.+?)"\.(\S+) \((.+?)\)`)
	failedPattern   = regexp.MustCompile(`received non-nil error from function "([^"]+)"\.(\S+) \(([^)]+)\)`)
	missingPattern  = regexp.MustCompile(`missing dependencies for function "([^"]+)"\.(\S+) \(([^)]+)\): (missing types?: (\*?(\w+)(\.\w+)\S*).*)`)
)

// Explain turns dig's chain into its point. dig's errors are opaque, so this reads
// their text, and leaves alone any that it does not recognise.
func Explain(err error) error {
	text := strings.Join(strings.Fields(err.Error()), " ")
	if m := twicePattern.FindStringSubmatch(text); m != nil {
		if m[1] == "kernel.Module" {
			return errors.New("kernel.Module is listed twice (kernel.Main and kerneltest include it)")
		}
		if strings.HasPrefix(m[1], "kernel.") {
			return fmt.Errorf("%s is listed twice (kernel.Main includes it)", m[1])
		}
		return fmt.Errorf("%s is listed twice", m[1])
	}
	if m := servicePattern.FindStringSubmatch(text); m != nil {
		return fmt.Errorf("there are two services named %s", m[1])
	}
	if m := conflictPattern.FindStringSubmatch(text); m != nil {
		isOps := func(pkg string) bool { return strings.HasSuffix(pkg, "/keelson/modules/ops") }
		if instead := opsModules[m[4]]; instead != "" && isOps(m[1]) != isOps(m[5]) {
			return fmt.Errorf("the program provides its own %s: list %s instead of ops.Module", m[4], instead)
		}
		if m[3] == m[7] {
			return fmt.Errorf("%s is provided twice by %s: is its module listed twice?", m[4], function(m[1:4]))
		}
		return fmt.Errorf("%s is provided by both %s and %s", m[4], function(m[5:8]), function(m[1:4]))
	}
	if m := missingPattern.FindStringSubmatch(text); m != nil {
		who := function(m[1:4])
		if _, module, ours := strings.Cut(m[1], "/keelson/modules/"); ours {
			who = path.Base(module)
		}
		for _, name := range []string{m[6] + m[7], m[6]} {
			if provider, known := providers[name]; known {
				return fmt.Errorf("%s needs %s, for its %s", who, provider, strings.TrimSuffix(m[5], ";"))
			}
		}
		return fmt.Errorf("%s: %s", who, m[4])
	}
	if cause := dig.RootCause(err); !errors.As(cause, new(dig.Error)) {
		if m := failedPattern.FindStringSubmatch(text); m != nil && !strings.HasSuffix(m[1], "/keelson/kernel") && m[1] != "reflect" {
			return fmt.Errorf("%s: %w", function(m[1:4]), cause)
		}
		return cause
	}
	return err
}

// function shortens dig's package, name and position.
func function(parts []string) string {
	return fmt.Sprintf("%s.%s (%s)", path.Base(parts[0]), parts[1], path.Base(parts[2]))
}
