package status

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

// timeline is the program's start.
type timeline struct {
	list[bar] // the longest, in the order in which they began
	Summary   string
}

// bar is the first start of one service.
type bar struct {
	Name       string
	begin, end time.Duration // since the start began
	Unfinished bool
	Critical   bool    // the start would have been shorter if this had been
	X, Width   float64 // in percent
}

func (b bar) length() time.Duration { return b.end - b.begin }

// Took is the bar's length, for people.
func (b bar) Took() string { return brief(b.length()) }

func newTimeline(life lifecycle.Status, now time.Time, sel selection) timeline {
	var bars []bar
	var services []lifecycle.ServiceStatus // one for each bar
	for _, s := range life.Services {
		if s.LaunchedAt.IsZero() {
			continue
		}
		b := bar{Name: s.Name, begin: s.LaunchedAt.Sub(life.Began)}
		b.end = b.begin + s.StartDuration
		if s.StartDuration == 0 && s.Generation == 1 && !isUp(s) {
			b.end, b.Unfinished = s.Since.Sub(life.Began), true
			if s.State == lifecycle.Starting {
				b.end = now.Sub(life.Began)
			}
		}
		bars, services = append(bars, b), append(services, s)
	}
	if len(bars) == 0 {
		return timeline{Summary: "Nothing has started."}
	}
	total := max(markCriticalPath(bars, services), 1)

	byLength := func(a, b bar) int { return cmp.Compare(b.length(), a.length()) }
	slices.SortStableFunc(bars, byLength)
	worst := bars[slices.IndexFunc(bars, func(b bar) bool { return b.Critical })]
	t := timeline{Summary: fmt.Sprintf("Took %s. %s held it up longest, for %s.", brief(total), worst.Name, worst.Took())}
	if life.State == lifecycle.Starting {
		t.Summary = fmt.Sprintf("%s so far. %s has held it up longest, for %s.", brief(total), worst.Name, worst.Took())
	}
	t.list = shorten(slices.DeleteFunc(bars, func(b bar) bool { return !sel.filter.Matches(b.Name) }), 12, sel.All)
	slices.SortStableFunc(t.Shown, func(a, b bar) int { return cmp.Compare(a.begin, b.begin) })
	for i := range t.Shown {
		const visible = 0.6
		b := &t.Shown[i]
		b.Width = max(100*float64(b.length())/float64(total), visible)
		b.X = min(100*float64(b.begin)/float64(total), 100-b.Width)
	}
	return t
}

// markCriticalPath walks back from the service that came up last, each time to
// whatever that was kept waiting by. It returns the length of the start.
func markCriticalPath(bars []bar, services []lifecycle.ServiceStatus) time.Duration {
	const none = -1
	later := func(a, b int) int {
		if a == none || b != none && bars[b].end > bars[a].end {
			return b
		}
		return a
	}
	index := make(map[string]int, len(bars))
	waitedFor := make([]int, len(bars))
	last, lastOfEarlierPhases := none, none
	for i, s := range services { // in start order, so each follows what it needs
		if i > 0 && s.Phase != services[i-1].Phase {
			lastOfEarlierPhases = last
		}
		waitedFor[i] = lastOfEarlierPhases
		for _, name := range s.After {
			if need, launched := index[name]; launched {
				waitedFor[i] = later(waitedFor[i], need)
			}
		}
		index[s.Name], last = i, later(last, i)
	}
	for i := last; i != none; i = waitedFor[i] {
		bars[i].Critical = true
	}
	return bars[last].end
}
