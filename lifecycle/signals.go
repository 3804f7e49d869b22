package lifecycle

import (
	"fmt"
	"os"
	ossignal "os/signal"
	"syscall"
	"time"
)

// echoWindow is how soon the same signal counts as one sent twice, as a terminal
// and a wrapper such as `go run` do between them.
const echoWindow = 100 * time.Millisecond

// HandleSignals makes the controller the owner of the process's stop signals until
// release is called. SIGTERM stops it with the drain delay; SIGINT and SIGHUP
// (unless that is ignored, as under nohup) stop it without. A signal that comes
// before Start makes that start stop at once. A second signal exits the process
// with 128 plus its number.
//
// Without this call a controller never touches signals.
func (c *Controller) HandleSignals() (release func()) {
	wanted := []os.Signal{syscall.SIGTERM, syscall.SIGINT}
	if !ossignal.Ignored(syscall.SIGHUP) {
		wanted = append(wanted, syscall.SIGHUP)
	}
	signals, quit, done := make(chan os.Signal, 4), make(chan struct{}), make(chan struct{})
	ossignal.Notify(signals, wanted...)
	go func() {
		defer close(done)
		var first os.Signal
		var firstAt time.Time
		for {
			select {
			case <-quit:
				return
			case sig := <-signals:
				if first == nil {
					first, firstAt = sig, time.Now()
					c.stopFor(sig)
				} else if number, ok := sig.(syscall.Signal); ok && (sig != first || time.Since(firstAt) > echoWindow) {
					os.Exit(128 + int(number))
				}
			}
		}
	}()
	return func() {
		ossignal.Stop(signals)
		if !closed(quit) {
			close(quit)
		}
		<-done
	}
}

func (c *Controller) stopFor(sig os.Signal) {
	c.mu.Lock()
	defer c.mu.Unlock()
	cause := fmt.Errorf("signal: %v", sig)
	switch {
	case !c.state.running():
		c.signal = cause
	case sig == syscall.SIGTERM:
		c.beginStop(cause, false, c.settings.drainDelay)
	default:
		c.beginStop(cause, false, 0)
	}
}
