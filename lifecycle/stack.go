package lifecycle

import (
	"iter"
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
	next func() map[stackOwner][]string
}

// stacksOf starts a profile, and returns a function that waits for it and gives
// the goroutines of owner.
func (p *profiler) stacksOf(owner stackOwner) func() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.next == nil {
		p.next = sync.OnceValue(p.read)
		go p.next()
	}
	profile := p.next
	return func() string { return strings.Join(profile()[owner], "\n") }
}

func (p *profiler) read() map[stackOwner][]string {
	p.busy.Lock()
	defer p.busy.Unlock()
	p.mu.Lock()
	p.next = nil
	p.mu.Unlock()

	stacks := map[stackOwner][]string{}
	for labels, stack := range labelledStacks() {
		owner := stackOwner{labels[labelLifecycle], labels[labelService], labels[labelChild]}
		if strings.Contains(stack, "lifecycle.(*generation).run") {
			stacks[owner] = append([]string{stack}, stacks[owner]...) // Run's own goroutine comes first
		} else {
			stacks[owner] = append(stacks[owner], stack)
		}
	}
	return stacks
}

// Stacks returns the stacks of the goroutines whose pprof label has the given value,
// for a module that reports where some work is stuck. It takes a profile of every
// goroutine, so call it rarely.
func Stacks(label, value string) string {
	var stacks []string
	for labels, stack := range labelledStacks() {
		if labels[label] == value {
			stacks = append(stacks, stack)
		}
	}
	return strings.Join(stacks, "\n")
}

var (
	labelPattern = regexp.MustCompile(`"([^"]+)":("(?:[^"\\]|\\.)*")`)
	framePattern = regexp.MustCompile(`(?m)^#\t0x[0-9a-f]+\t+(.+)\+0x[0-9a-f]+\t+(.+)$`)
)

// labelledStacks gives the labels and the stack of each other goroutine that has
// labels. The stack is laid out as in a panic.
func labelledStacks() iter.Seq2[map[string]string, string] {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a Builder cannot fail
	return func(yield func(map[string]string, string) bool) {
		for entry := range strings.SplitSeq(profile.String(), "\n\n") {
			_, entry, labelled := strings.Cut(entry, "\n# labels: ")
			if !labelled || strings.Contains(entry, "runtime/pprof.writeGoroutine") {
				continue
			}
			header, frames, _ := strings.Cut(entry, "\n")
			labels := map[string]string{}
			for _, match := range labelPattern.FindAllStringSubmatch(header, -1) {
				labels[match[1]], _ = strconv.Unquote(match[2]) // pprof quotes with %q
			}
			if !yield(labels, framePattern.ReplaceAllString(frames, "$1\n\t$2")+"\n") {
				return
			}
		}
	}
}
