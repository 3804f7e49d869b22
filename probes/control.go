package probes

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
)

// ErrBadArgument is what a control wraps when the operator gave it something that it cannot use.
var ErrBadArgument = errors.New("bad argument")

// Control is something that an operator can do to a running program. It is written once, and
// the ops server offers it on the status page, as a command and as a route, behind the admin token.
type Control struct {
	// Name is in lower case, with dashes, such as "drop-dead-letters".
	Name string `json:"name"`
	// Label is the text of its button.
	Label string `json:"label"`
	// Help says what it does, in one line.
	Help   string  `json:"help"`
	Params []Param `json:"params,omitzero"`
	// Confirm is the question that the page and the command ask first. A control that
	// destroys anything must have one.
	Confirm string `json:"confirm,omitzero"`

	// Run does the work. Its context ends if the operator leaves or the ops server stops.
	Run func(ctx context.Context, call Call) (Answer, error) `json:"-"`
}

// Param is one argument of a [Control].
type Param struct {
	Name     string   `json:"name"`
	Optional bool     `json:"optional,omitzero"` // optional ones come last
	Choices  []string `json:"choices,omitzero"`  // if set, no other value is accepted
}

// Call is one use of a [Control].
type Call struct {
	// Args has a value for each of the control's Params. It is empty for an optional one that was left out.
	Args []string
	// Progress shows the operator how far a long task has come. It may be called often,
	// from one goroutine at a time, until Run returns.
	Progress func(message string)
}

// Answer is what a [Control] tells the operator.
type Answer struct {
	Message string   `json:"message"`
	Items   []Item   `json:"items,omitzero"`
	Actions []Action `json:"actions,omitzero"` // what the operator may want to do next
}

// Item is one entry of a list in an [Answer], such as a dead letter.
type Item struct {
	Fields  []Field  `json:"fields"`
	Actions []Action `json:"actions,omitzero"`
}

// Field is a named value of an [Item].
type Field struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}

// Action is a button that calls a control.
type Action struct {
	Control string   `json:"control"`
	Args    []string `json:"args,omitzero"`
	Label   string   `json:"label,omitzero"` // by default, the control's
}

// Control offers c to operators.
func (r *Registry) Control(c Control) error {
	if matched, _ := regexp.MatchString(`^[a-z][a-z0-9-]*$`, c.Name); !matched || c.Run == nil {
		return fmt.Errorf("probes: control %q needs a Run function, and a name of lower-case letters, digits and dashes", c.Name)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.ContainsFunc(r.controls, func(other Control) bool { return other.Name == c.Name }) {
		return fmt.Errorf("probes: there are two controls named %q", c.Name)
	}
	r.controls = append(r.controls, c)
	return nil
}

// Controls returns every control, in the order in which they were added.
func (r *Registry) Controls() []Control {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.controls)
}
