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

// state is what a unit is doing. It is finer than [State]: there are two ways to be
// Up, three reasons to be Stopping, and three things to be Waiting for. The package comment draws them.
type state uint8

const (
	statePending state = iota
	stateStarting
	stateUp
	stateStandby // see Standby

	stateStopping   // no generation follows
	stateRestarting // the next generation follows, on request
	stateFailing    // the restart rule decides what follows

	stateChecking   // to learn whether a dependency is to blame for a failure
	stateBackingOff // for the restart rule's delay
	stateBlocked    // for a service that it is After

	stateStopped
	stateDone
	stateFailed
	stateAbandoned
)

var publicStates = [...]State{
	statePending: Pending, stateStarting: Starting, stateUp: Up, stateStandby: Up,
	stateStopping: Stopping, stateRestarting: Stopping, stateFailing: Stopping,
	stateChecking: Waiting, stateBackingOff: Waiting, stateBlocked: Waiting,
	stateStopped: Stopped, stateDone: Done, stateFailed: Failed, stateAbandoned: Abandoned,
}

func (s state) public() State  { return publicStates[s] }
func (s state) up() bool       { return s.public() == Up || s == stateDone }
func (s state) stopping() bool { return s.public() == Stopping }
func (s state) waiting() bool  { return s.public() == Waiting }
func (s state) running() bool  { return s.public().running() }

// lost reports whether the service has given up or been abandoned.
func (s state) lost() bool { return s == stateFailed || s == stateAbandoned }

func (s State) running() bool { return s == Starting || s == Up || s == Stopping }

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
