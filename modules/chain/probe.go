package chain

import (
	"sync/atomic"
	"time"

	"github.com/keelson/keelson/probes"
)

// Probe marks the position that health is judged from: the chain is ready once
// [Connected] and [Swept] have come that far, and alive while events keep doing so.
// A chain that does not list it has it last.
func Probe[T any]() Plugin[T] { return Plugin[T]{Name: "probe", probe: true} }

// probe folds events into the registry's atomics.
type probe[T any] struct {
	connected, warm *probes.Gate
	heartbeat       *probes.Heartbeat
	listening       atomic.Bool // a stream is open, so silence counts
	draining        atomic.Bool // unless the chain is draining, when Disconnected may be slow to come
}

func newProbe[T any](registry *probes.Registry, chain string, silence time.Duration) (*probe[T], error) {
	p := &probe[T]{}
	var err error
	if p.heartbeat, err = registry.Heartbeat(chain+"/silence", silence); err != nil {
		return nil, err
	}
	if p.connected, err = registry.Gate(chain+"/connected", probes.Readiness); err != nil {
		return nil, err
	}
	if p.warm, err = registry.Gate(chain+"/warm", probes.Readiness); err != nil {
		return nil, err
	}
	// A gate allocates nothing to go back to what it said before.
	p.connected.Open()
	p.warm.Open()
	p.reset()
	return p, nil
}

// handle takes the state from commands alone: a payload that a plugin held back
// may carry an older one.
func (p *probe[T]) handle(e Event[T], link *Link[T]) {
	if e.Command != "" {
		p.fold(e.State)
	}
	if p.listening.Load() {
		p.heartbeat.Beat()
	}
	if p.draining.Load() {
		p.heartbeat.Pause()
	}
	link.Next(e)
}

// excuse makes silence harmless until the next reset.
func (p *probe[T]) excuse() {
	p.draining.Store(true)
	p.heartbeat.Pause()
}

func (p *probe[T]) reset() {
	p.fold(State{})
	p.draining.Store(false)
}

func (p *probe[T]) fold(s State) {
	p.listening.Store(s.Connected)
	if s.Connected {
		p.connected.Open()
	} else {
		p.connected.Close("the stream is not connected")
		p.heartbeat.Pause()
	}
	if s.Warm {
		p.warm.Open()
	} else {
		p.warm.Close("the chain is cold: the state has not been read whole")
	}
}
