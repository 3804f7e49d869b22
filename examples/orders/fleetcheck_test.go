package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"
)

// history is what the replicas of the fleet's soak did, and what was done to them.
type history struct {
	steps         []step // by time
	kills, pauses []absence
}

type absence struct {
	pid         int
	from, until time.Time
}

// afterPause is the time that a process gets to notice that it was replaced while paused.
const afterPause = time.Second

func (h *history) of(kind stepKind) []step {
	return slices.DeleteFunc(slices.Clone(h.steps), func(s step) bool { return s.Kind != kind })
}

// pauseAround returns the pause that the process was in, or had just left, at that time.
func (h *history) pauseAround(pid int, at time.Time) (absence, bool) {
	for _, pause := range h.pauses {
		if pause.pid == pid && at.After(pause.from) && at.Before(pause.until.Add(afterPause)) {
			return pause, true
		}
	}
	return absence{}, false
}

// endOf returns when a tenure or a run ended, or zero if it has not. No lease can end the work of a
// paused process, so work that ends as soon as its process resumes ended with the pause.
func (h *history) endOf(began step) time.Time {
	ended := map[stepKind]stepKind{tenureBegan: tenureEnded, runBegan: runEnded}[began.Kind]
	for _, s := range h.steps {
		if s.Kind != ended || s.Name != began.Name || s.PID != began.PID || s.Number != began.Number || s.At.Before(began.At) {
			continue
		}
		if pause, paused := h.pauseAround(s.PID, s.At); paused {
			return pause.from
		}
		return s.At
	}
	for _, kill := range h.kills {
		if kill.pid == began.PID {
			return kill.from
		}
	}
	return time.Time{}
}

func (h *history) check() []error {
	return slices.Concat(h.checkTenures(), h.checkRuns(), h.checkSlots(), h.checkOrder())
}

// checkRuns requires that no run of the long job begins before every earlier one has ended.
func (h *history) checkRuns() (problems []error) {
	runs := h.of(runBegan)
	for i, run := range runs {
		end := h.endOf(run)
		if i+1 < len(runs) && (end.IsZero() || end.After(runs[i+1].At)) {
			problems = append(problems, fmt.Errorf("runs overlap: %+v ended at %v, and then %+v", run, end, runs[i+1]))
		}
	}
	return problems
}

// checkTenures requires each name's tenures to follow one another in the order of their tokens.
func (h *history) checkTenures() (problems []error) {
	tenures := h.of(tenureBegan)
	slices.SortStableFunc(tenures, func(a, b step) int { return cmp.Compare(a.Number, b.Number) })
	latest := map[string]step{}
	for _, next := range tenures {
		last, hasEarlier := latest[next.Name]
		latest[next.Name] = next
		if !hasEarlier {
			continue
		}
		end := h.endOf(last)
		if end.IsZero() || end.After(next.At) || last.Number == next.Number && last.PID != next.PID {
			problems = append(problems, fmt.Errorf("two holders: %+v ended at %v, and then %+v", last, end, next))
		}
	}
	return problems
}

// checkSlots requires one stored claim and a run for every slot from the first to the last.
func (h *history) checkSlots() (problems []error) {
	claims := map[string]uint64{}
	for _, s := range h.of(slotDelivered) {
		if first, seen := claims[s.Name]; seen && first != s.Number {
			problems = append(problems, fmt.Errorf("the slot %s was enqueued twice, at %d and %d", s.Name, first, s.Number))
		}
		claims[s.Name] = s.Number
	}
	slots := h.slotsRun()
	for i := 1; i < len(slots); i++ {
		if slots[i].Sub(slots[i-1]) != soakPeriod {
			problems = append(problems, fmt.Errorf("slots were lost between %v and %v", slots[i-1], slots[i]))
		}
	}
	return problems
}

func (h *history) slotsRun() []time.Time {
	ran := map[string]time.Time{}
	for _, s := range h.of(slotRan) {
		ran[s.Name], _ = time.Parse(time.RFC3339Nano, s.Name) // slotName wrote it
	}
	return slices.SortedFunc(maps.Values(ran), time.Time.Compare)
}

// checkOrder requires that no message of a key begins before every earlier one has been
// handled, or after a later one has begun. A process that has just been paused may repeat one late.
func (h *history) checkOrder() (problems []error) {
	current, handled := map[string]uint64{}, map[uint64]bool{}
	for _, s := range h.steps {
		if s.Kind == messageHandled {
			handled[s.Number] = true
		}
		if s.Kind != messageBegan {
			continue
		}
		last := current[s.Name]
		_, paused := h.pauseAround(s.PID, s.At)
		isLateRepeat := paused && handled[s.Number]
		if s.Number < last && !isLateRepeat || s.Number > last && last != 0 && !handled[last] {
			problems = append(problems, fmt.Errorf("out of order: %+v follows message %d (handled: %v)", s, last, handled[last]))
		}
		current[s.Name] = max(last, s.Number)
	}
	return problems[:min(len(problems), 10)]
}

// unfinished says what the replicas have yet to catch up with, now that the faults are over.
func (h *history) unfinished(published []uint64, calm time.Time) error {
	handled := map[uint64]bool{}
	for _, s := range h.of(messageHandled) {
		handled[s.Number] = true
	}
	for _, sequence := range published {
		if !handled[sequence] {
			return fmt.Errorf("message %d has not been handled", sequence)
		}
	}
	held := map[string]bool{}
	for _, s := range slices.Backward(h.of(tenureBegan)) {
		held[s.Name] = held[s.Name] || h.endOf(s).IsZero()
	}
	maps.DeleteFunc(held, func(_ string, isHeld bool) bool { return !isHeld })
	slots := h.slotsRun()
	switch {
	case len(published) == 0:
		return errors.New("no message was published")
	case len(held) != soakKeys+1:
		return fmt.Errorf("only %d of the keys and the singleton have a holder", len(held))
	case len(slots) == 0 || slots[len(slots)-1].Before(calm):
		return errors.New("the job is behind")
	case !slices.ContainsFunc(h.of(runBegan), func(s step) bool { return s.At.After(calm) }):
		return errors.New("the long job has not run again")
	}
	return nil
}

func TestTheFleetsCheckerFindsEachFault(t *testing.T) {
	slot := func(n time.Duration) string { return slotName(time.Unix(0, 0).Add(n * soakPeriod)) }
	for want, steps := range map[string][]step{
		"two holders": {{Kind: tenureBegan, Number: 1, PID: 1}, {Kind: tenureBegan, Number: 2, PID: 2}, {Kind: tenureEnded, Number: 1, PID: 1}},
		"ended at": { // the tokens go backward
			{Kind: tenureBegan, Number: 2, PID: 1}, {Kind: tenureEnded, Number: 2, PID: 1}, {Kind: tenureBegan, Number: 1, PID: 2}, {Kind: tenureEnded, Number: 1, PID: 2},
		},
		"runs overlap":   {{Kind: runBegan, Number: 1, PID: 1}, {Kind: runBegan, Number: 1, PID: 2}, {Kind: runEnded, Number: 1, PID: 1}},
		"enqueued twice": {{Kind: slotDelivered, Name: slot(1), Number: 1}, {Kind: slotDelivered, Name: slot(1), Number: 2}},
		"were lost":      {{Kind: slotRan, Name: slot(1)}, {Kind: slotRan, Name: slot(3)}},
		"handled: false": {{Kind: messageBegan, Number: 1}, {Kind: messageBegan, Number: 2}},
		"handled: true":  {{Kind: messageBegan, Number: 2}, {Kind: messageHandled, Number: 2}, {Kind: messageBegan, Number: 1}},
	} {
		for i := range steps {
			steps[i].At = time.Unix(int64(i+1), 0)
		}
		h := &history{steps: steps}
		problems := h.check()
		if len(problems) != 1 || !strings.Contains(problems[0].Error(), want) {
			t.Errorf("got %v, want one problem with %q", problems, want)
		}
	}
}
