// Package bridge runs fx hooks as services: on a controller through [Lifecycle],
// and as one restartable service, such as a supervisor's child, through [Service].
package bridge

import (
	"cmp"
	"context"
	"errors"
	"path"
	"runtime"
	"strconv"
	"strings"
	"sync"

	"go.uber.org/fx"

	"github.com/keelson/keelson/lifecycle"
)

// Lifecycle is an [fx.Lifecycle] that registers each hook with a controller, under
// the name of the function that appended it.
//
// Hooks keep fx's contract: they start in order and one at a time, stop in reverse,
// get no OnStop after a failed OnStart, and are never restarted. Each starts after
// everything registered before it in its phase. One that is appended while the
// program runs waits for the next start.
type Lifecycle struct {
	*hooks
	options []lifecycle.Option
}

// hooks is what the phases of one Lifecycle share.
type hooks struct {
	controller *lifecycle.Controller

	mu          sync.Mutex // guards the rest
	callers     map[uintptr]string
	uses        map[string]int // of each name
	constructor string         // see Attribute
	late        []func() error // registrations that the controller refused
	start, stop context.Context
}

var _ fx.Lifecycle = (*Lifecycle)(nil)

// New returns a Lifecycle whose hooks are in the Core phase of c.
func New(c *lifecycle.Controller) *Lifecycle {
	h := &hooks{controller: c, callers: map[uintptr]string{}, uses: map[string]int{}}
	h.start, h.stop = context.Background(), context.Background()
	return (&Lifecycle{hooks: h}).InPhase(lifecycle.Core)
}

// InPhase returns a view of l whose hooks are in the given phase.
func (l *Lifecycle) InPhase(phase lifecycle.Phase) *Lifecycle {
	return &Lifecycle{l.hooks, []lifecycle.Option{lifecycle.InPhase(phase), lifecycle.AfterEarlier(), lifecycle.NoRestart()}}
}

// Attribute names the constructor that fx is about to run. Hooks from fx.OnStart
// and fx.OnStop annotations, whose only caller is fx, are then named after it.
func (l *Lifecycle) Attribute(constructor string) {
	constructor, _, _ = strings.Cut(strings.TrimPrefix(constructor, "fx.Annotate("), "()")
	l.mu.Lock()
	defer l.mu.Unlock()
	l.constructor = path.Base(constructor)
}

// Append registers a hook.
func (l *Lifecycle) Append(hook fx.Hook) {
	var caller [1]uintptr
	runtime.Callers(2, caller[:])
	name, svc := l.name(caller[0]), lifecycle.Hooks(l.onStart(hook.OnStart), l.onStop(hook.OnStop))
	register := func() error {
		for {
			if err := l.controller.Register(l.unique(name), svc, l.options...); !errors.Is(err, lifecycle.ErrDuplicate) {
				return err
			}
		}
	}
	if register() != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.late = append(l.late, register)
	}
}

// Start starts the controller. OnStart hooks get the deadline of ctx, as they do
// from fx.
func (l *Lifecycle) Start(ctx context.Context) error {
	l.mu.Lock()
	late := l.late
	l.late, l.start, l.stop = nil, ctx, context.Background()
	l.mu.Unlock()
	for _, register := range late {
		if err := register(); err != nil {
			return err
		}
	}
	return l.controller.Start(ctx)
}

// Stop stops the controller. OnStop hooks get the values of ctx, as they do from fx.
func (l *Lifecycle) Stop(ctx context.Context) error {
	l.mu.Lock()
	l.stop = context.WithoutCancel(ctx)
	l.mu.Unlock()
	return l.controller.Stop(ctx)
}

func (h *hooks) name(caller uintptr) string {
	h.mu.Lock()
	defer h.mu.Unlock()
	name, known := h.callers[caller]
	if !known {
		frame, _ := runtime.CallersFrames([]uintptr{caller}).Next()
		if !strings.HasPrefix(frame.Function, "go.uber.org/fx.") {
			name = path.Base(frame.Function)
		}
		h.callers[caller] = name
	}
	return cmp.Or(name, h.constructor, "fx.Annotate")
}

func (h *hooks) unique(name string) string {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.uses[name]++
	if n := h.uses[name]; n > 1 {
		return name + "#" + strconv.Itoa(n)
	}
	return name
}

type hookFunc = func(context.Context) error

func (h *hooks) onStart(start hookFunc) hookFunc {
	if start == nil {
		return nil
	}
	return func(ctx context.Context) error {
		h.mu.Lock()
		deadline, limited := h.start.Deadline()
		h.mu.Unlock()
		if limited {
			ctx = &withDeadline{Context: ctx, deadline: deadline}
		}
		return start(ctx)
	}
}

func (h *hooks) onStop(stop hookFunc) hookFunc {
	if stop == nil {
		return nil
	}
	return func(ctx context.Context) error {
		h.mu.Lock()
		values := h.stop
		h.mu.Unlock()
		return stop(withValues{ctx, values})
	}
}
