package kernel

import (
	"errors"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

// terminalGrace is how long after SIGHUP a terminal may still seem to be there. A shell
// that is exiting sends the signal first, and lets go of the terminal afterwards.
const terminalGrace = 100 * time.Millisecond

// onHangup returns what Main does on SIGHUP. The signal has two meanings: an operator or
// systemd sends it to ask for a reload, and the system sends it when the program's terminal
// has gone. Only the second stops the program.
func (k *core) onHangup() lifecycle.SignalOption {
	followsTerminal := hasTerminal() && !signal.Ignored(syscall.SIGHUP) // nohup ignores it
	return lifecycle.OnHangup(func() (stop bool) {
		if followsTerminal && terminalGoes() {
			// It may come more than once, and a second stop signal would cut the stop short.
			return k.controller.State() != lifecycle.Stopping
		}
		k.reloader.Request()
		return false
	})
}

func terminalGoes() bool {
	if !hasTerminal() {
		return true
	}
	time.Sleep(terminalGrace)
	return !hasTerminal()
}

// hasTerminal reports whether the process has a controlling terminal.
func hasTerminal() bool {
	terminal, err := os.Open("/dev/tty")
	if err != nil {
		// A process that has run out of descriptors has not lost its terminal.
		return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
	}
	terminal.Close()
	return true
}
