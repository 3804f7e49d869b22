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
	controller   *lifecycle.Controller
	beforeAppend func()

	mu          sync.Mutex         // guards the rest
	callers     map[uintptr]string // the names of functions, by program counter
	uses        map[string]int     // how many hooks have each name
	byName      map[string]*hook   // by the name of its service
	appended    int
	constructor string         // see Attribute
	late        []func() error // registrations that the running controller refused
	run         run
}

var _ fx.Lifecycle = (*Lifecycle)(nil)

// New returns a Lifecycle whose hooks are in the Core phase of c.
func New(c *lifecycle.Controller) *Lifecycle {
	h := &hooks{
		controller: c, beforeAppend: func() {},
		callers: map[uintptr]string{}, uses: map[string]int{}, byName: map[string]*hook{},
		run: run{startContext: context.Background(), stopContext: context.Background()},
	}
	return (&Lifecycle{hooks: h}).InPhase(lifecycle.Core)
}

// InPhase returns a view of l whose hooks are in the given phase.
func (l *Lifecycle) InPhase(phase lifecycle.Phase) *Lifecycle {
	return &Lifecycle{l.hooks, []lifecycle.Option{lifecycle.InPhase(phase), lifecycle.AfterEarlier(), lifecycle.NoRestart()}}
}

// BeforeAppend has f called just before each hook is appended. Call it before the first.
func (l *Lifecycle) BeforeAppend(f func()) { l.beforeAppend = f }

// Appended returns how many hooks have been appended.
func (l *Lifecycle) Appended() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.appended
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
func (l *Lifecycle) Append(appended fx.Hook) {
	var caller [1]uintptr
	runtime.Callers(2, caller[:])
	l.beforeAppend()
	h, name := l.newHook(appended, caller[0])
	register := func() error {
		for {
			err := l.controller.Register(l.uniqueName(name, h), h.service(), l.options...)
			if !errors.Is(err, lifecycle.ErrDuplicate) {
				return err
			}
		}
	}
	if err := register(); err != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.late = append(l.late, register)
	}
}

// newHook also returns the name for the hook's service, which may not be unique.
func (h *hooks) newHook(appended fx.Hook, caller uintptr) (*hook, string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	function, known := h.callers[caller]
	if !known {
		frame, _ := runtime.CallersFrames([]uintptr{caller}).Next()
		function = unescape(frame.Function)
		h.callers[caller] = function
	}
	name := path.Base(function)
	if strings.HasPrefix(function, "go.uber.org/fx.") {
		name = cmp.Or(h.constructor, "fx.Annotate")
	}
	h.appended++
	return &hook{Hook: appended, owner: h, caller: function, index: h.appended - 1}, name
}

// uniqueName numbers a name that other hooks have, and records whose it is.
func (h *hooks) uniqueName(name string, of *hook) string {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.uses[name]++
	if n := h.uses[name]; n > 1 {
		name += "#" + strconv.Itoa(n)
	}
	h.byName[name] = of
	return name
}
