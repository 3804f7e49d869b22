// Package chain runs a daemon that reads an outside stream and passes each event through
// a list of plugins. The daemon's health is judged from the events that reach one position
// in that list.
//
//	Source ─▶ head ─▶ plugin ─▶ plugin ─▶ probe ─▶ plugin
//	           ▲        │         │
//	           └────────┴─────────┘ commands
//
// A [Source] emits payloads. Each [Plugin] handles an [Event] and calls the next,
// and knows of nothing but its own [Link]. An event that is dropped still travels,
// marked. Commands enter at the head, in order with the payloads, and set the
// [State] that every event carries. The [Probe] turns what reaches it into readiness
// and liveness.
//
// On stop the source ends, and then each plugin in turn is asked to drain: to hand on the
// events that it holds. The request has a channel of its own, so a full inbox cannot delay it.
package chain

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// Chain is a source and its plugins, as one service in the Workers phase.
type Chain[T any] struct {
	name    string
	config  *config.Live[Config]
	source  Source[T]
	plugins []Plugin[T]
	probe   *probe[T]

	latest  atomic.Pointer[generation[T]]
	entered atomic.Uint64
	dropped []atomic.Uint64 // by plugin
}

// New returns a chain that passes the source's events through the plugins, in order.
// It adds the checks name/connected, name/warm and name/silence to the registry.
func New[T any](name string, cfg Config, registry *probes.Registry, source Source[T], plugins ...Plugin[T]) (*Chain[T], error) {
	cfg.section = name
	return newChain(name, config.Fixed(cfg), registry, source, plugins)
}

func newChain[T any](name string, live *config.Live[Config], registry *probes.Registry, source Source[T], plugins []Plugin[T]) (*Chain[T], error) {
	if f, isFunc := source.(SourceFunc[T]); name == "" || registry == nil || source == nil || isFunc && f == nil {
		return nil, errors.New("a chain needs a name, a probe registry and a source")
	}
	if err := live.Current().Validate(); err != nil {
		return nil, err
	}
	c := &Chain[T]{name: name, config: live, source: source, plugins: slices.Clone(plugins)}
	if !slices.ContainsFunc(plugins, func(p Plugin[T]) bool { return p.probe }) {
		c.plugins = append(c.plugins, Probe[T]())
	}
	names := map[string]bool{}
	for i, p := range c.plugins {
		if names[p.Name] {
			return nil, fmt.Errorf("there are two plugins named %q", p.Name)
		}
		names[p.Name] = true
		if err := p.validate(); err != nil && !p.probe {
			return nil, fmt.Errorf("plugin %d (%q): %w", i+1, p.Name, err)
		}
	}
	var err error
	c.probe, err = newProbe[T](registry, name)
	if err != nil {
		return nil, err
	}
	for i, p := range c.plugins {
		if p.probe {
			c.plugins[i] = Plugin[T]{Name: p.Name, Handle: c.probe.handle}
		}
	}
	c.dropped = make([]atomic.Uint64, len(c.plugins))
	return c, nil
}

// LifecycleOptions puts the chain in the Workers phase.
func (c *Chain[T]) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{lifecycle.InPhase(lifecycle.Workers)}
}

// Run is one generation, which starts cold and disconnected and is up at once. When
// ctx ends or a plugin fails it drains, and its error has an [*UnansweredError] for
// each part that did not finish. While such a part is still running, Run refuses to
// start another copy of it.
func (c *Chain[T]) Run(ctx context.Context, ready func()) error {
	last := c.latest.Load()
	if last != nil {
		if who := last.stillRunning(); who != "" {
			return fmt.Errorf("%s is still running from an earlier generation", who)
		}
	}
	g := newGeneration(ctx, c)
	defer g.end()
	if !c.latest.CompareAndSwap(last, g) {
		return errors.New("the chain is already running")
	}
	c.probe.silence.limit.Store(int64(g.config.Silence))
	defer c.probe.setState(State{}) // a stuck plugin may have kept Disconnected from it
	return g.run(ready)
}
