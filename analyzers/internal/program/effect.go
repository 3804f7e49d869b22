package program

import (
	"go/token"
	"slices"
)

// Kind says what an [Effect] is.
type Kind uint8

// The kinds of effect.
const (
	UsesUp       Kind = iota + 1 // leaves Ref, a Resource, unusable for the next generation
	Serves                       // runs a server until it is stopped
	Loops                        // runs without end, or until the context Ref ends
	Waits                        // blocks forever, or until the context Ref ends
	Exits                        // ends the process
	Signals                      // listens for a stop signal
	UsesContext                  // does work that ends with the context Ref
	KeepsContext                 // stores the context Ref in Into
	starts                       // starts a goroutine, or opens a listener
	accepts                      // waits for one connection on the listener Ref
	calls                        // calls Ref, or its method Name, whose code is not known yet
)

// Resource is a kind of value that can be used up.
type Resource uint8

// The resources.
const (
	HTTPServer Resource = iota + 1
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

// Mode says when an effect happens. If two modes apply, the greater one is used.
type Mode uint8

// The modes.
const (
	Inline      Mode = iota // before the function returns
	Background              // on a goroutine that may outlive the function
	UnknownTime             // in a callback, or a goroutine that is waited for
)

// ErrorUse says what is done with the error of a Serves or calls effect. If the error
// has several uses, the least one counts.
type ErrorUse uint8

// The uses of an error.
const (
	Handled  ErrorUse = iota // logged, stored or passed on, or the program reacts to the end of the call
	Returned                 // left to the caller
	Dropped                  // unused, or only compared
)

// Effect is one resource that calling a function may do.
type Effect struct {
	Kind     Kind
	Resource Resource
	Mode     Mode
	ErrorUse ErrorUse
	Name     string // of the call that has the effect, such as "Serve" or "os.Exit"
	Via      string // the function of another package in which that call is made
	Ref      Ref
	Into     Ref
	// Guards are keys of fields and variables. If one is written, Ref may be a new
	// value each time, or the effect may happen only once.
	Guards []string
	// Unconfirmed marks a use that counts only with more evidence. See [model.usedUp].
	Unconfirmed bool
	// OtherContext and TimedContext describe a call whose code is not known yet. The
	// first is set if it does not get the caller's own context or one derived from it,
	// and the second if it gets a context that the caller ends.
	OtherContext, TimedContext bool

	Pos token.Pos // in the function itself
	Use token.Pos // the line to change, which may be in a helper
}

// maxEffects bounds the effects of one kind in a function, which bounds the time of the analysis.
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
	if e.Kind != o.Kind || e.Mode != o.Mode || e.ErrorUse != o.ErrorUse || e.Resource != o.Resource || e.Unconfirmed != o.Unconfirmed || !e.Ref.equal(o.Ref) {
		return false
	}
	switch {
	case e.Kind == starts, e.Kind == accepts, e.Kind == UsesContext && e.Mode != Background:
		return true
	case e.Kind == calls:
		return e.Name == o.Name
	}
	return e.Use == o.Use
}

func concernsServer(e Effect) bool {
	return e.Kind == Serves || e.Kind == accepts || e.Kind == UsesUp && slices.Contains([]Resource{HTTPServer, GRPCServer, NATSServer, Marked}, e.Resource)
}

// harmfulOnlyIfRepeated reports whether the effect does no harm the first time, so that a
// guard which lets it happen only once makes it safe.
func (e *Effect) harmfulOnlyIfRepeated() bool {
	return e.Kind == UsesUp && (e.Resource == Channel || e.Resource == Registry)
}

// calledBy returns what e, an effect of a function, amounts to when that function is
// called in the way that call describes.
func (e Effect) calledBy(call Effect) Effect {
	if e.Kind == Serves || e.Kind == calls {
		endIsNoticed := e.Mode == Inline && call.ErrorUse == Handled
		if e.ErrorUse == Returned || endIsNoticed {
			e.ErrorUse = call.ErrorUse
		}
	}
	e.Mode = max(e.Mode, call.Mode)
	e.OtherContext = e.OtherContext || call.OtherContext
	e.TimedContext = e.TimedContext || call.TimedContext
	return e
}
