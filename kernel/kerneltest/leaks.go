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

// pile is the goroutines that share an owner and a stack.
type pile struct {
	count int
	owner string // a service or a child; empty for a constructor or a check
	entry string // the function that they began in
	stack string
}

var (
	recordPattern = regexp.MustCompile(`(?m)^(\d+) @.*\n# labels: (.*)\n((?:#\t.*\n)+)`)
	labelPattern  = regexp.MustCompile(`"(\w+)":("(?:[^"\\]|\\.)*")`)
	framePattern  = regexp.MustCompile(`(?m)^#\t0x[0-9a-f]+\t+(.+)\+0x[0-9a-f]+\t+(.+)$`)
)

// goroutines returns the application's own, which their pprof labels tell from those of
// the tests that run beside it.
func (a *App) goroutines(ignored []string) []pile {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a Builder cannot fail
	var piles []pile
	for _, record := range recordPattern.FindAllStringSubmatch(profile.String(), -1) {
		labels := map[string]string{}
		for _, m := range labelPattern.FindAllStringSubmatch(record[2], -1) {
			labels[m[1]], _ = strconv.Unquote(m[2]) // pprof quotes with %q
		}
		if labels["lifecycle"] != a.Controller.ID() && labels[labelBuilder] != a.builder() {
			continue
		}
		p := pile{
			owner: subject(lifecycle.Event{Service: labels["service"], Child: labels["child"]}),
			stack: framePattern.ReplaceAllString(record[3], "$1\n\t$2"),
		}
		p.count, _ = strconv.Atoi(record[1]) // the pattern admits only digits
		for _, frame := range framePattern.FindAllStringSubmatch(record[3], -1) {
			p.entry = frame[1]
		}
		if !slices.ContainsFunc(ignored, func(text string) bool { return strings.Contains(p.stack, text) }) {
			piles = append(piles, p)
		}
	}
	return piles
}

// checkLeaks reports what is left of a stopped application, but for the abandoned.
func (a *App) checkLeaks(abandoned map[string]bool) {
	a.t.Helper()
	var left []pile
	if !a.within(leakGrace, func() bool {
		left = slices.DeleteFunc(a.goroutines(a.settings.ignored), func(p pile) bool { return abandoned[p.owner] })
		return len(left) == 0
	}) {
		a.t.Errorf("goroutines leaked: they outlived the stop by %v (kerneltest.IgnoreLeaks excuses any that are meant to)\n%s", leakGrace, describe(left))
	}
}

func describe(piles []pile) string {
	var b strings.Builder
	for _, p := range piles {
		fmt.Fprintf(&b, "\n%d begun by %s:\n%s", p.count, cmp.Or(p.owner, "a constructor or a check"), p.stack)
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
