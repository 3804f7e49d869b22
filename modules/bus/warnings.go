package bus

import (
	"container/list"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/probes"
)

const (
	// warningLasts is how long the bus stays degraded after a loss. A repair takes
	// milliseconds, so no probe would otherwise see it.
	warningLasts = 30 * time.Second
	// maxReasons is how many reasons one check spells out. It counts the rest.
	maxReasons = 10
)

// warnings holds the checks through which the bus degrades the program.
type warnings struct {
	recreated reasons // streams and consumers that were deleted on the server
	missed    reasons // stored messages that will not reach a handler
	problems  reasons // faults that last until they are cleared
}

func (w *warnings) join(registry *probes.Registry) error {
	return errors.Join(
		w.recreated.join(registry, "bus/recreated"),
		w.missed.join(registry, "bus/missed"),
		w.problems.join(registry, "bus/problems"),
	)
}

// warn is [Setup.Warn].
func (b *Bus) warn(name, problem string) {
	b.log.Warn(problem, zap.String("name", name))
	b.warnings.recreated.set(reasonKey{name: name}, problem, warningLasts)
}

// noteMissed is [Setup.Missed].
func (b *Bus) noteMissed(name string, expired int64, why string) {
	if s := b.table.find(name); s != nil {
		if expired > 0 {
			s.count(expiredUnhandled, expired)
		}
		s.noteError(why)
	}
	// A subscription that is too slow misses messages all the time, and is logged once.
	if b.warnings.missed.set(reasonKey{name: name}, why, warningLasts) {
		b.log.Warn(why, zap.String("subscription", name))
	}
}

// setProblem degrades the program with "name: text" until it is called again with the
// same name and kind and no text. It logs the start of a problem.
func (b *Bus) setProblem(name, kind, text string) {
	key := reasonKey{name, kind}
	if text == "" {
		b.warnings.problems.clear(key)
	} else if b.warnings.problems.set(key, text, 0) {
		b.log.Warn(text, zap.String("name", name))
	}
}

// reasons is a readiness check that is degraded while it has any reason to be.
type reasons struct {
	gate *probes.Gate

	mu    sync.Mutex // guards the rest
	byKey map[reasonKey]*list.Element
	order list.List // of *reason, oldest first
}

type reasonKey struct{ name, kind string }

type reason struct {
	reasonKey
	text  string
	timer *time.Timer // nil if it lasts until it is cleared
}

func (r *reasons) join(registry *probes.Registry, name string) error {
	gate, err := registry.Gate(name, probes.Readiness)
	if err != nil {
		return err
	}
	gate.Open()
	r.gate, r.byKey = gate, map[reasonKey]*list.Element{}
	return nil
}

// set adds or replaces a reason, and reports whether it is new. Unless lasts is zero, the
// reason is cleared after that long.
func (r *reasons) set(key reasonKey, text string, lasts time.Duration) (added bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	element := r.byKey[key]
	if element == nil {
		element, added = r.order.PushBack(&reason{reasonKey: key}), true
		r.byKey[key] = element
	}
	current, _ := element.Value.(*reason)
	current.text = text
	if current.timer != nil {
		current.timer.Reset(lasts)
	} else if lasts > 0 {
		current.timer = time.AfterFunc(lasts, func() { r.clear(key) })
	}
	r.updateGate()
	return added
}

func (r *reasons) clear(key reasonKey) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if element := r.byKey[key]; element != nil {
		r.order.Remove(element)
		delete(r.byKey, key)
		r.updateGate()
	}
}

func (r *reasons) updateGate() {
	var texts []string
	for element := r.order.Front(); element != nil && len(texts) < maxReasons; element = element.Next() {
		current, _ := element.Value.(*reason)
		texts = append(texts, current.name+": "+current.text)
	}
	if more := r.order.Len() - len(texts); more > 0 {
		texts = append(texts, fmt.Sprintf("and %d more", more))
	}
	if len(texts) == 0 {
		r.gate.Open()
		return
	}
	r.gate.Degrade(strings.Join(texts, "; "))
}
