package lifecycle

import (
	"fmt"
	"slices"
)

// State is where a service, or a whole controller, is in its life. The package
// comment draws the moves between states.
type State uint8

// The states.
const (
	Pending   State = iota // not started
	Starting               // Run has been called, and has not called ready
	Up                     // Run has called ready
	Waiting                // between generations: backing off, or waiting for a dependency
	Stopping               // asked to stop, and Run has not returned
	Stopped                // Run returned when asked to
	Done                   // a task finished; it counts as up
	Failed                 // it gave up
	Abandoned              // Run had not returned by its stop deadline

	stateCount = iota
)

var stateNames = []string{"pending", "starting", "up", "waiting", "stopping", "stopped", "done", "failed", "abandoned"}

func (s State) String() string { return stateNames[s] }

// MarshalText gives the name of s.
func (s State) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText reads what MarshalText wrote.
func (s *State) UnmarshalText(text []byte) error { return parseName(s, stateNames, text) }

func (s State) up() bool      { return s == Up || s == Done }
func (s State) running() bool { return s == Starting || s == Up || s == Stopping }
func (s State) lost() bool    { return s == Failed || s == Abandoned }

// Phase is a step of a controller's start. Phases start in the order below and
// stop in the reverse, whatever the order of registration.
type Phase uint8

// The phases.
const (
	Ops     Phase = iota // what answers probes: first up and last down
	Core                 // the default: stores, clients and other dependencies
	Workers              // what does work on its own, using Core
	Ingress              // what takes requests
)

var phaseNames = []string{"ops", "core", "workers", "ingress"}

func (p Phase) String() string { return phaseNames[p] }

// MarshalText gives the name of p.
func (p Phase) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText reads what MarshalText wrote.
func (p *Phase) UnmarshalText(text []byte) error { return parseName(p, phaseNames, text) }

func parseName[T ~uint8](into *T, names []string, text []byte) error {
	i := slices.Index(names, string(text))
	if i < 0 {
		return fmt.Errorf("lifecycle: %q is not one of %v", text, names)
	}
	*into = T(i)
	return nil
}
