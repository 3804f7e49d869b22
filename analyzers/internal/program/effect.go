package program

import (
	"go/token"
	"slices"
)

// Kind says what an [Effect] is.
type Kind uint8

// The kinds of effect.
const (
	UsesUp       Kind = iota + 1 // leaves Ref, a Thing, unfit for another use
	Serves                       // runs a server until it is stopped
	Loops                        // runs without end, or until the context Ref ends
	Waits                        // does nothing for ever, or until the context Ref ends
	Exits                        // ends the process
	Signals                      // listens for a stop signal
	UsesContext                  // does work that ends with the context Ref
	KeepsContext                 // stores the context Ref in Into
	starts                       // starts a goroutine, or opens a listener
	calls                        // calls Ref, or its method Name, whose code is not known yet
)

// Thing is a sort of value that can be used up.
type Thing uint8

// The sorts of value.
const (
	HTTPServer Thing = iota + 1
	GRPCServer
	NATSServer
	Listener
	Connection
	File
	Channel
	Once
	Cancel
	Command
	Ticker
	Registry
	Marked // a type with the singleuse directive
)

// Mode says when an effect happens. Of two that apply, the greater holds.
type Mode uint8

// The modes.
const (
	Inline     Mode = iota // before the function returns
	Background             // on a goroutine that may outlive the function
	Sometime               // in a callback, or a goroutine that is waited for
)

// Fate says what becomes of a server's error.
type Fate uint8

// The fates.
const (
	Handled Fate = iota
	Returned
	Dropped
)

// Effect is one thing that calling a function may do.
type Effect struct {
	Kind  Kind
	Thing Thing
	Mode  Mode
	Fate  Fate
	Name  string // of the call that has the effect, such as "Serve" or "os.Exit"
	Via   string // the function of another package in which that call is made
	Ref   Ref
	Into  Ref
	// Guards are keys of fields and variables. If one is written, Ref may be a new
	// value each time, or the effect may happen only once.
	Guards []string
	// Weak marks a use that counts only with more evidence. See [model.usedUp].
	Weak bool

	Pos token.Pos // in the function itself
	Use token.Pos // the line to change, which may be in a helper
}

// maxEffects bounds the effects of one kind in a function, and so the whole work.
const maxEffects = 48

// effectSet keeps effects in order, without repeats.
type effectSet struct {
	list   []Effect
	counts [calls + 1]int
}

func (s *effectSet) add(effects ...Effect) {
	for _, e := range effects {
		if s.counts[e.Kind] < maxEffects && !slices.ContainsFunc(s.list, e.repeats) {
			s.counts[e.Kind]++
			s.list = append(s.list, e)
		}
	}
}

func (e *Effect) repeats(o Effect) bool {
	if e.Kind != o.Kind || e.Mode != o.Mode || e.Fate != o.Fate || e.Thing != o.Thing || e.Weak != o.Weak || !e.Ref.equal(o.Ref) {
		return false
	}
	switch {
	case e.Kind == starts, e.Kind == UsesContext && e.Mode != Background:
		return true
	case e.Kind == calls:
		return e.Name == o.Name
	}
	return e.Use == o.Use
}

func concernsServer(e Effect) bool {
	return e.Kind == Serves || e.Kind == UsesUp && slices.Contains([]Thing{HTTPServer, GRPCServer, NATSServer, Marked}, e.Thing)
}

// harmsByRepeating reports whether the effect is harmless if it happens only once.
func (e *Effect) harmsByRepeating() bool {
	return e.Kind == UsesUp && (e.Thing == Channel || e.Thing == Registry)
}
