package chain_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/chain/debounce"
)

const keys = 4

// TestOrderIsKeptAndNothingIsLost compares the head and the tail of random chains,
// through random payloads, commands, pauses, lost streams, restarts and a stop.
func TestOrderIsKeptAndNothingIsLost(t *testing.T) {
	for seed := range uint64(300) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { emitAtRandom(t, rand.New(rand.NewPCG(seed, 5))) })
		})
	}
}

func emitAtRandom(t *testing.T, random *rand.Rand) {
	source, head, tail := make(script), &tape{}, &tape{}
	m := &model{raised: &tape{}}
	plugins := []plugin{head.plugin("head")}
	for i := range 1 + random.IntN(5) {
		plugins = append(plugins, m.plugin(t, fmt.Sprint("p", i), random))
	}
	c := start(t, chain.Config{}, source, append(plugins, tail.plugin("tail"))...)

	commands := []chain.Command{chain.Connected, chain.Connected, chain.Swept, chain.Cold, chain.Disconnected, "own"}
	accepted := make(chan int, 1000)
	for n := range 120 {
		switch roll := random.IntN(100); {
		case roll < 70:
			payload := (n+1)*keys + random.IntN(keys)
			source.emit(payload, accepted)
		case roll < 80:
			source.send(commands[random.IntN(len(commands))])
		case roll < 94:
			time.Sleep(time.Duration(random.IntN(30)) * time.Millisecond)
		case roll < 97:
			source.send(errLost)
		default:
			must(t, c.Restart(t.Context(), "chain"))
		}
	}
	stop(t, c)
	close(accepted)

	in, out := head.all(), tail.all()
	for payload := range accepted {
		if !slices.ContainsFunc(in, func(e event) bool { return e.Payload == payload }) {
			t.Fatalf("%d was accepted and did not enter", payload)
		}
	}
	m.checkCommands(t, in)
	m.checkOrder(t, in, out)
}

// model knows what the plugins that it made are allowed to do.
type model struct {
	debounced, filtered bool
	raised              *tape
}

func (m *model) plugin(t *testing.T, name string, random *rand.Rand) plugin {
	every, pause := 2+random.IntN(9), time.Duration(random.IntN(4))*time.Millisecond
	switch random.IntN(5) {
	case 0:
		m.filtered = true
		return plugin{Name: name, Handle: func(e event, l *link) {
			if e.Command != "" || e.Payload%every != 0 {
				l.Next(e)
			}
		}}
	case 1:
		return plugin{Name: name, Handle: func(e event, l *link) {
			if e.Command == "" && e.Payload%every == 0 {
				command := chain.Command(fmt.Sprint(name, "/", e.Payload))
				m.raised.add(event{Command: command, Payload: e.Payload})
				l.Raise(command)
			}
			l.Next(e)
		}}
	case 2:
		return relay(name, 1+random.IntN(3), func(e event, l *link) {
			time.Sleep(pause)
			l.Next(e)
		})
	case 3:
		var batch []event
		flush := func(l *link) {
			for _, e := range batch {
				l.Next(e)
			}
			batch = nil
		}
		return plugin{Name: name, Drain: flush, Handle: func(e event, l *link) {
			batch = append(batch, e)
			if len(batch) == every {
				flush(l)
			}
		}}
	}
	m.debounced = true
	p, err := debounce.New(debounce.Config{Quiet: 10 * time.Millisecond, Limit: every}, func(n int) int { return n % keys })
	must(t, err)
	p.Name, p.Inbox = name, 1+random.IntN(3)
	return p
}

// checkCommands wants connections bracketed, and each raised command after its cause.
func (m *model) checkCommands(t *testing.T, in []event) {
	open := false
	for i, e := range in {
		if e.Command == chain.Connected || e.Command == chain.Disconnected {
			open = !open
			if open != (e.Command == chain.Connected) {
				t.Fatalf("event %d is a second %s", i, e.Command)
			}
		}
		if e.Connected != open || e.Command == chain.Disconnected && e.Warm {
			t.Fatalf("event %d has the wrong state: %+v", i, e)
		}
	}
	if open {
		t.Fatal("the last connection was never closed")
	}
	for _, r := range m.raised.all() {
		cause := slices.IndexFunc(in, func(e event) bool { return e.Payload == r.Payload })
		if at := slices.IndexFunc(in, func(e event) bool { return e.Command == r.Command }); at <= cause {
			t.Fatalf("%s entered at %d, and its cause at %d", r.Command, at, cause)
		}
	}
}

// checkOrder wants the same events at both ends. Only debounce may reorder them, and
// then only payloads of different keys between the same two commands.
func (m *model) checkOrder(t *testing.T, in, out []event) {
	last := map[int]event{}
	for i, e := range out {
		if e.Command == "" {
			last[e.Payload%keys] = e
		} else if e.DroppedBy != "" {
			t.Fatalf("a command was dropped: %+v", e)
		}
		out[i].DroppedBy = ""
	}
	for _, e := range last {
		if !e.Live() && !m.filtered {
			t.Fatalf("the last event of its key was superseded: %+v", e)
		}
	}
	if m.debounced {
		sortByKeyBetweenCommands(in)
		sortByKeyBetweenCommands(out)
	}
	if !slices.Equal(in, out) {
		t.Fatalf("entered %+v\nleft    %+v", in, out)
	}
}

func sortByKeyBetweenCommands(events []event) {
	from := 0
	for i := range len(events) + 1 {
		if i == len(events) || events[i].Command != "" {
			slices.SortStableFunc(events[from:i], func(a, b event) int { return a.Payload%keys - b.Payload%keys })
			from = i + 1
		}
	}
}
