// Package probes keeps a program's health in one [Registry], so that HTTP
// probes, gRPC health, metrics and systemd cannot disagree.
//
// A check is pushed ([Gate], [Heartbeat]) or polled in the background
// ([Poller]), and counts toward either readiness or liveness. Answering a probe
// only reads memory: it calls no check and waits for nothing.
package probes

import (
	"fmt"
	"slices"
	"time"
)

// Status is the verdict of a check or a report. Worse is greater.
type Status uint8

// The verdicts. Degraded is shown, but passes.
const (
	OK Status = iota
	Degraded
	Down
)

var statusNames = []string{"ok", "degraded", "down"}

func (s Status) String() string { return statusNames[s] }

// MarshalText gives the name of s.
func (s Status) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText reads what MarshalText wrote.
func (s *Status) UnmarshalText(text []byte) error { return parseName(s, statusNames, text) }

// Kind says which report a check counts toward.
type Kind uint8

const (
	// Readiness asks whether to send the program work.
	Readiness Kind = iota
	// Liveness asks whether to kill the program. A lost dependency is never a
	// reason to, since a new process would not find it either.
	Liveness
)

var kindNames = []string{"readiness", "liveness"}

func (k Kind) String() string { return kindNames[k] }

// MarshalText gives the name of k.
func (k Kind) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// UnmarshalText reads what MarshalText wrote.
func (k *Kind) UnmarshalText(text []byte) error { return parseName(k, kindNames, text) }

// About says what a result describes.
type About uint8

// What a result can describe. All but the first come from package lifecycle.
const (
	AboutCheck    About = iota // a check that the program or a module has added
	AboutProgram               // the program is starting or stopping
	AboutService               // the state of the service Owner
	AboutChildren              // the children of a supervisor that Owner runs
)

var aboutNames = []string{"check", "program", "service", "children"}

func (a About) String() string { return aboutNames[a] }

// MarshalText gives the name of a.
func (a About) MarshalText() ([]byte, error) { return []byte(a.String()), nil }

// UnmarshalText reads what MarshalText wrote.
func (a *About) UnmarshalText(text []byte) error { return parseName(a, aboutNames, text) }

func parseName[T ~uint8](into *T, names []string, text []byte) error {
	i := slices.Index(names, string(text))
	if i < 0 {
		return fmt.Errorf("probes: %q is not one of %v", text, names)
	}
	*into = T(i)
	return nil
}

// Result is what one check last said.
type Result struct {
	Name   string    `json:"name"`
	Kind   Kind      `json:"kind"`
	Status Status    `json:"status"`
	Reason string    `json:"reason,omitempty"`
	Since  time.Time `json:"since"` // when Status last changed
	// Owner is the service that the check belongs to, if any. For a supervisor's
	// child it is the path from the service down, joined by "/".
	Owner string `json:"owner,omitzero"`
	About About  `json:"about,omitzero"`
	// Waiting means that nothing is wrong with the check itself: the start has not
	// reached it, the stop has passed it, or it waits for another service.
	Waiting bool `json:"waiting,omitzero"`
}

// Report is the answer to a probe.
type Report struct {
	// Status is the worst among Problems.
	Status Status `json:"status"`
	// Problems holds the checks that are not OK, worst first, and within one status
	// the waiting last. Callers share it and must not change it.
	Problems []Result `json:"problems,omitempty"`
}

// Passes reports whether the probe succeeds.
func (r Report) Passes() bool { return r.Status != Down }
