package kernel

import (
	"errors"
	"fmt"
	"reflect"
	"sync"

	"go.uber.org/fx"

	"github.com/keelson/keelson/lifecycle"
)

// shutdowner is the fx.Shutdowner of a program under Main. fx's own can only be heard
// through a channel that also takes over the signals.
//
// It keeps fx's rules. A call before the program is running lets the start finish, and
// the last exit code that was given by then counts. After that, whatever first asks for
// the stop decides the code.
type shutdowner struct {
	controller *lifecycle.Controller

	mu     sync.Mutex // guards the rest
	called bool       // before the program was running
	code   int        // the last one given by then
}

// shutdownRequest is the cause of a stop that the shutdowner asked for.
type shutdownRequest struct{ code int }

func (shutdownRequest) Error() string { return "fx.Shutdowner was called" }

func (s *shutdowner) of(k *core) fx.Shutdowner {
	s.controller = k.controller
	return s
}

// Shutdown implements [fx.Shutdowner].
func (s *shutdowner) Shutdown(opts ...fx.ShutdownOption) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	code := s.code
	for _, opt := range opts {
		if given, ok := exitCodeIn(opt); ok {
			code = given
		}
	}
	switch s.controller.State() {
	case lifecycle.Pending, lifecycle.Starting:
		s.called, s.code = true, code
	default:
		s.controller.RequestStop(shutdownRequest{code}) // this does nothing if a stop has begun
	}
	return nil
}

// startIsOver acts on a call that came before the program was running.
func (s *shutdowner) startIsOver() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.called {
		s.controller.RequestStop(shutdownRequest{s.code})
	}
}

func (s *shutdowner) exitCode(outcome lifecycle.Outcome) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	code := 0
	if request, ok := errors.AsType[shutdownRequest](outcome.Cause); ok {
		code = request.code
	} else if outcome.Failure == nil {
		code = s.code
	}
	if code != 0 {
		return code
	}
	return outcome.ExitCode()
}

// exitCodeIn returns the code in an option that fx.ExitCode has made. fx has no public
// way to read it, so this relies on the option being an integer.
func exitCodeIn(opt fx.ShutdownOption) (code int, ok bool) {
	v := reflect.ValueOf(opt)
	if !v.CanInt() || v.Type() != reflect.TypeOf(fx.ExitCode(0)) {
		return 0, false
	}
	return int(v.Int()), true
}

// checkExitCodes fails if exitCodeIn does not work with this version of fx, since a
// program that failed would then exit with 0.
func checkExitCodes() error {
	if code, _ := exitCodeIn(fx.ExitCode(7)); code != 7 {
		return fmt.Errorf("kernel.Main cannot read the fx.ExitCode of fx %s (use the version in Keelson's go.mod)", fx.Version)
	}
	return nil
}
