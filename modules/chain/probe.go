package chain

import (
	"errors"
	"time"

	"github.com/keelson/keelson/probes"
)

// Probe marks the position that health is judged from: the chain is ready once
// [Connected] and [Swept] have come that far, and alive while events keep doing so.
// A chain that does not list it has it last.
func Probe[T any]() Plugin[T] { return Plugin[T]{Name: "probe", probe: true} }

// probe sets the chain's three checks from the events that reach it.
type probe[T any] struct {
	connected, warm *probes.Gate
	silence         silence
}

func newProbe[T any](registry *probes.Registry, chain string) (*probe[T], error) {
	p := &probe[T]{silence: silence{epoch: time.Now()}}
	var errs []error
	gate := func(name string, kind probes.Kind) *probes.Gate {
		g, err := registry.Gate(chain+"/"+name, kind)
		if err != nil {
			errs = append(errs, err)
			return nil
		}
		g.SetOwner(chain)
		return g
	}
	p.silence.gate, p.connected, p.warm = gate("silence", probes.Liveness), gate("connected", probes.Readiness), gate("warm", probes.Readiness)
	if errs != nil {
		return nil, errors.Join(errs...)
	}
	// A gate that returns to its previous state allocates nothing. Opening each once now
	// keeps the allocations out of the events' path.
	p.connected.Open()
	p.warm.Open()
	p.setState(State{})
	return p, nil
}

// handle takes the state from commands alone: a payload that a plugin held back
// may carry an older one.
func (p *probe[T]) handle(e Event[T], link *Link[T]) {
	if e.Command != "" {
		p.setState(e.State)
	} else {
		p.silence.extend()
	}
	link.Next(e)
}

func (p *probe[T]) setState(s State) {
	if s.Connected {
		p.connected.Open()
		p.silence.begin()
	} else {
		p.connected.Close("the stream is not connected")
		p.silence.pause()
	}
	if s.Warm {
		p.warm.Open()
	} else {
		p.warm.Close("the chain is cold: the state has not been read whole")
	}
}
