// Package debounce is a chain plugin that lets through the first and the last event
// of each key's burst, and marks those between as superseded.
package debounce

import (
	"cmp"
	"container/list"
	"fmt"
	"time"

	"github.com/keelson/keelson/modules/chain"
)

// Config says what a burst is. A zero field means its default.
type Config struct {
	Quiet   time.Duration `help:"how long a key must go without an event for its burst to end"`
	MaxWait time.Duration `help:"how long a burst may last before an event is let through anyway; 0 means ten times quiet"`
	Limit   int           `help:"most bursts, and most events held; beyond it the oldest burst ends early"`
}

// Defaults returns the values that the zero Config stands for.
func Defaults() Config { return Config{Quiet: 100 * time.Millisecond, Limit: 10_000} }

// Validate refuses negative values.
func (c Config) Validate() error {
	if c.Quiet < 0 || c.MaxWait < 0 || c.Limit < 0 {
		return fmt.Errorf("quiet (%v), max-wait (%v) and limit (%d) must not be negative", c.Quiet, c.MaxWait, c.Limit)
	}
	return nil
}

// New returns the plugin "debounce", which has a goroutine.
//
// The first event of a burst passes at once. The latest is held until its key has
// been quiet, and one that it supersedes travels on as dropped. The events of one
// key stay in order. A command ends every burst, so nothing crosses it.
func New[T any, K comparable](config Config, key func(T) K) (chain.Plugin[T], error) {
	if err := config.Validate(); err != nil {
		return chain.Plugin[T]{}, fmt.Errorf("debounce: %w", err)
	}
	config.Quiet, config.Limit = cmp.Or(config.Quiet, Defaults().Quiet), cmp.Or(config.Limit, Defaults().Limit)
	config.MaxWait = cmp.Or(config.MaxWait, 10*config.Quiet)
	return chain.Plugin[T]{Name: "debounce", Run: func(link *chain.Link[T]) error {
		d := &debouncer[T, K]{config: config, key: key, link: link, bursts: map[K]*burst[T, K]{}}
		d.run()
		return nil
	}}, nil
}

// debouncer is one generation of the plugin.
type debouncer[T any, K comparable] struct {
	config Config
	key    func(T) K
	link   *chain.Link[T]

	bursts map[K]*burst[T, K]
	byEnd  list.List // of *burst, the soonest to end first
	held   int
}

type burst[T any, K comparable] struct {
	key         K
	began, ends time.Time
	place       *list.Element
	// held is the latest live event, if that was not the first, and then those of the
	// same key that arrived dropped and must not overtake it.
	held []chain.Event[T]
}

func (d *debouncer[T, K]) run() {
	defer d.endAll() // even if the key function panics
	timer := time.NewTimer(d.config.Quiet)
	defer timer.Stop()
	var due <-chan time.Time
	for {
		select {
		case e := <-d.link.Inbox():
			d.handle(e)
		case <-due:
			due = nil
			d.expire(time.Now())
		case <-d.link.Asked():
			for e := range d.link.Rest() {
				d.handle(e)
			}
			return
		}
		// No burst ends sooner than one that came before it, so a timer is never late.
		if b := d.oldest(); b != nil && due == nil {
			timer.Reset(time.Until(b.ends))
			due = timer.C
		}
	}
}

func (d *debouncer[T, K]) handle(e chain.Event[T]) {
	if e.Command != "" {
		d.endAll()
		d.link.Next(e)
		return
	}
	now, key := time.Now(), d.key(e.Payload)
	d.expire(now)
	b := d.bursts[key]
	switch {
	case e.Live() && b != nil:
		d.extend(b, e, now)
	case e.Live():
		d.link.Next(e)
		b = &burst[T, K]{key: key, began: now, ends: now.Add(d.config.Quiet)}
		b.place, d.bursts[key] = d.byEnd.PushBack(b), b
	case b != nil && len(b.held) > 0:
		d.hold(b, e)
	default:
		d.link.Next(e)
	}
	for d.byEnd.Len() > d.config.Limit || d.held > d.config.Limit {
		d.end(d.oldest())
	}
}

// extend makes e the latest event of its burst.
func (d *debouncer[T, K]) extend(b *burst[T, K], e chain.Event[T], now time.Time) {
	d.release(b, d.link.Drop)
	b.ends = now.Add(d.config.Quiet)
	d.byEnd.MoveToBack(b.place)
	if now.Sub(b.began) < d.config.MaxWait {
		d.hold(b, e)
		return
	}
	b.began = now
	d.link.Next(e)
}

func (d *debouncer[T, K]) hold(b *burst[T, K], e chain.Event[T]) {
	b.held = append(b.held, e)
	d.held++
}

func (d *debouncer[T, K]) release(b *burst[T, K], handOn func(chain.Event[T])) {
	for _, e := range b.held {
		handOn(e)
	}
	d.held -= len(b.held)
	clear(b.held)
	b.held = b.held[:0]
}

func (d *debouncer[T, K]) end(b *burst[T, K]) {
	d.release(b, d.link.Next)
	d.byEnd.Remove(b.place)
	delete(d.bursts, b.key)
}

func (d *debouncer[T, K]) expire(now time.Time) {
	for b := d.oldest(); b != nil && !b.ends.After(now); b = d.oldest() {
		d.end(b)
	}
}

func (d *debouncer[T, K]) endAll() {
	for b := d.oldest(); b != nil; b = d.oldest() {
		d.end(b)
	}
}

func (d *debouncer[T, K]) oldest() *burst[T, K] {
	if front := d.byEnd.Front(); front != nil {
		b, _ := front.Value.(*burst[T, K])
		return b
	}
	return nil
}
