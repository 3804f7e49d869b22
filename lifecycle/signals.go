package lifecycle

import (
	"fmt"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"
)

// repeatWindow is how soon the same signal counts as one that was delivered twice, as
// happens when a terminal and a wrapper such as `go run` both pass it on.
const repeatWindow = 100 * time.Millisecond

// SignalOption adjusts [Controller.HandleSignals].
type SignalOption func(*signalHandler)

// OnHangup calls f for each SIGHUP, on a goroutine of its own. The signal stops the
// program only if f returns true and SIGHUP was not ignored, as it is under nohup.
func OnHangup(f func() (stop bool)) SignalOption {
	return func(h *signalHandler) { h.onHangup = f }
}

// HandleSignals makes the controller the owner of the process's stop signals until
// release is called. SIGTERM stops it with the drain delay; SIGINT and SIGHUP
// (unless that is ignored, as under nohup) stop it without. A signal that comes
// before Start makes that start stop at once. A second signal exits the process
// with 128 plus its number. SIGPIPE is discarded, so that a log whose reader has
// gone cannot end the process.
//
// Without this call a controller never touches signals.
func (c *Controller) HandleSignals(opts ...SignalOption) (release func()) {
	h := &signalHandler{controller: c, hangupIgnored: signal.Ignored(syscall.SIGHUP)}
	for _, opt := range opts {
		opt(h)
	}
	signals, discarded := make(chan os.Signal, 4), make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT)
	if h.onHangup != nil || !h.hangupIgnored {
		signal.Notify(signals, syscall.SIGHUP)
	}
	// Child processes would inherit the effect of signal.Ignore.
	signal.Notify(discarded, syscall.SIGPIPE)

	var receiver sync.WaitGroup
	receiver.Go(func() {
		for sig := range signals {
			h.receive(sig)
		}
	})
	return sync.OnceFunc(func() {
		signal.Stop(signals)
		signal.Stop(discarded)
		h.controller.mu.Lock()
		h.released = true
		h.controller.mu.Unlock()
		close(signals)
		receiver.Wait()
	})
}

type signalHandler struct {
	controller    *Controller
	onHangup      func() (stop bool)
	hangupIgnored bool

	// The controller's lock guards the rest.
	first    os.Signal
	firstAt  time.Time
	released bool
}

func (h *signalHandler) receive(sig os.Signal) {
	if sig != syscall.SIGHUP || h.onHangup == nil {
		h.stop(sig)
		return
	}
	go func() {
		if h.onHangup() && !h.hangupIgnored {
			h.stop(sig)
		}
	}()
}

func (h *signalHandler) stop(sig os.Signal) {
	c := h.controller
	c.mu.Lock()
	defer c.mu.Unlock()
	if h.released {
		return
	}
	if h.first != nil {
		if sig != h.first || time.Since(h.firstAt) > repeatWindow {
			number, _ := sig.(syscall.Signal)
			os.Exit(128 + int(number)) //nolint:gocritic // the lock no longer matters
		}
		return
	}
	h.first, h.firstAt = sig, time.Now()
	cause := fmt.Errorf("signal: %v", sig)
	switch {
	case !c.state.running():
		c.earlySignal = cause
	case sig == syscall.SIGTERM:
		c.beginStop(cause, c.settings.drainDelay, c.settings.onStop)
	default:
		c.beginStop(cause, 0, c.settings.onStop)
	}
}
