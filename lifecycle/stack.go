package lifecycle

import (
	"context"
	"regexp"
	"runtime/pprof"
	"strconv"
	"strings"
	"sync"
)

const (
	labelLifecycle = "lifecycle"
	labelService   = "service"
	labelChild     = "child"
)

// stackOwner is the labels that tell one service's goroutines from the rest.
type stackOwner struct{ lifecycle, service, child string }

// profiler finds the stacks of abandoned services. One profile costs as much as
// there are goroutines, so services abandoned together share it.
type profiler struct {
	busy sync.Mutex // held while a profile is read

	mu   sync.Mutex // guards next
	next func() map[stackOwner]string
}

// stacksOf starts a profile, and returns a function that waits for it and gives
// the goroutines labelled as ctx is.
func (p *profiler) stacksOf(ctx context.Context) func() string {
	label := func(key string) string {
		value, _ := pprof.Label(ctx, key)
		return value
	}
	owner := stackOwner{label(labelLifecycle), label(labelService), label(labelChild)}

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.next == nil {
		p.next = sync.OnceValue(p.read)
		go p.next()
	}
	profile := p.next
	return func() string { return profile()[owner] }
}

var labelPattern = regexp.MustCompile(`"(lifecycle|service|child)":("(?:[^"\\]|\\.)*")`)

func (p *profiler) read() map[stackOwner]string {
	p.busy.Lock()
	defer p.busy.Unlock()
	p.mu.Lock()
	p.next = nil
	p.mu.Unlock()

	var text strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&text, 1) // a Builder cannot fail
	parts := map[stackOwner][]string{}
	for record := range strings.SplitSeq(text.String(), "\n\n") {
		_, record, labelled := strings.Cut(record, "\n# labels: ")
		if !labelled || strings.Contains(record, "lifecycle.(*profiler)") {
			continue
		}
		header, frames, _ := strings.Cut(record, "\n")
		labels := map[string]string{}
		for _, m := range labelPattern.FindAllStringSubmatch(header, -1) {
			labels[m[1]], _ = strconv.Unquote(m[2]) // pprof quotes with %q
		}
		owner := stackOwner{labels[labelLifecycle], labels[labelService], labels[labelChild]}
		if stack := asTraceback(frames); strings.Contains(stack, "lifecycle.(*generation).run") {
			parts[owner] = append([]string{stack}, parts[owner]...) // Run's own goroutine leads
		} else {
			parts[owner] = append(parts[owner], stack)
		}
	}
	stacks := make(map[stackOwner]string, len(parts))
	for owner, all := range parts {
		stacks[owner] = strings.Join(all, "\n") + "\n"
	}
	return stacks
}

var framePattern = regexp.MustCompile(`(?m)^#\t0x[0-9a-f]+\t+(.+)\+0x[0-9a-f]+\t+(.+)$`)

// asTraceback lays a profile's frames out as a panic does.
func asTraceback(frames string) string {
	return framePattern.ReplaceAllString(frames, "$1\n\t$2") + "\n"
}
