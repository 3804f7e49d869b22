package bus

import (
	"fmt"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/probes"
)

const (
	warningLasts = 30 * time.Second
	mostWarnings = 10
)

// warnings keeps the bus degraded for a while after a loss. The repair takes
// milliseconds, so that no probe would otherwise see it.
type warnings struct {
	gate *probes.Gate

	mu    sync.Mutex // guards the rest
	named []string
	total int
	clear *time.Timer
}

func (w *warnings) join(registry *probes.Registry) (err error) {
	if w.gate, err = registry.Gate("bus/recreated", probes.Readiness); err == nil {
		w.gate.Open()
	}
	return err
}

func (b *Bus) warn(name, problem string) {
	b.log.Warn(problem, zap.String("name", name))
	w := &b.warnings
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.total++; w.total <= mostWarnings {
		w.named = append(w.named, name+": "+problem)
	}
	reason := strings.Join(w.named, "; ")
	if w.total > mostWarnings {
		reason += fmt.Sprintf("; and %d more", w.total-mostWarnings)
	}
	w.gate.Degrade(reason)
	if w.clear == nil {
		w.clear = time.AfterFunc(warningLasts, w.forget)
	} else {
		w.clear.Reset(warningLasts)
	}
}

func (w *warnings) forget() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.named, w.total = nil, 0
	w.gate.Open()
}
