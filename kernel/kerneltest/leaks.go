package kerneltest

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

const labelBuilder = "kerneltest"

// leakGrace is how long a goroutine that has been told to end may take to do so.
const leakGrace = 5 * time.Second

// goroutineGroup is the goroutines that share an owner and a stack.
type goroutineGroup struct {
	count int
	owner string // a service or a child; empty for a constructor or a check
	entry string // the function that they began in
	stack string
}

var labelPattern = regexp.MustCompile(`"(service|child)":("(?:[^"\\]|\\.)*")`)

// goroutines returns the application's own, which their pprof labels tell from those of
// the tests that run beside it.
func (a *App) goroutines(ignored []string) []goroutineGroup {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a Builder cannot fail
	_, records, _ := strings.Cut(profile.String(), "\n")
	ours := []string{fmt.Sprintf(`"lifecycle":%q`, a.Controller.ID()), fmt.Sprintf("%q:%q", labelBuilder, a.builder())}

	var groups []goroutineGroup
	for record := range strings.SplitSeq(records, "\n\n") {
		count, rest, _ := strings.Cut(record, "\n# labels: ")
		labels, frames, _ := strings.Cut(rest, "\n")
		if containsAny(labels, ours) && !containsAny(frames, ignored) {
			groups = append(groups, parseGroup(count, labels, frames))
		}
	}
	return groups
}

func containsAny(s string, texts []string) bool {
	return slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(s, text) })
}

func parseGroup(count, labels, frames string) (g goroutineGroup) {
	_, _ = fmt.Sscan(count, &g.count) // a record begins with it
	named := map[string]string{}
	for _, m := range labelPattern.FindAllStringSubmatch(labels, -1) {
		named[m[1]], _ = strconv.Unquote(m[2]) // pprof quotes with %q
	}
	g.owner = subject(lifecycle.Event{Service: named["service"], Child: named["child"]})
	for line := range strings.Lines(frames) {
		// A frame is "#", an address, a function with an offset, and a position.
		if frame := strings.FieldsFunc(line, func(r rune) bool { return r == '\t' || r == '\n' }); len(frame) == 4 {
			g.entry, _, _ = strings.Cut(frame[2], "+0x")
			g.stack += g.entry + "\n\t" + frame[3] + "\n"
		}
	}
	return g
}

// checkLeaks reports what is left of a stopped application, but for the abandoned.
func (a *App) checkLeaks(abandoned map[string]bool) {
	a.t.Helper()
	var left []goroutineGroup
	clean := a.within(leakGrace, func() bool {
		left = slices.DeleteFunc(a.goroutines(a.settings.ignored), func(g goroutineGroup) bool { return abandoned[g.owner] })
		return len(left) == 0
	})
	if !clean {
		a.t.Errorf("goroutines leaked: they outlived the stop by %v (kerneltest.IgnoreLeaks excuses any that are meant to)\n%s", leakGrace, describe(left))
	}
}

func describe(groups []goroutineGroup) string {
	var b strings.Builder
	for _, g := range groups {
		fmt.Fprintf(&b, "\n%d begun by %s:\n%s", g.count, cmp.Or(g.owner, "a constructor or a check"), g.stack)
	}
	return b.String()
}

// stackOf returns the stack of a panic or an abandonment, or nothing.
func stackOf(err error) string {
	if abandoned, is := errors.AsType[*lifecycle.AbandonedError](err); is {
		return abandoned.Stack()
	}
	if panicked, is := errors.AsType[*lifecycle.PanicError](err); is {
		return panicked.Stack
	}
	return ""
}
