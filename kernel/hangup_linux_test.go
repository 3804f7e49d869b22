package kernel_test

import (
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// onTerminal starts a program on a terminal of its own. Closing the result hangs that up.
func onTerminal(t *testing.T, args ...string) (*process, *os.File) {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	if err != nil {
		t.Skipf("no terminals here: %v", err)
	}
	t.Cleanup(func() { master.Close() })
	expect(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0), nil)
	number, err := unix.IoctlGetInt(int(master.Fd()), unix.TIOCGPTN)
	expect(t, err, nil)
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|syscall.O_NOCTTY, 0)
	expect(t, err, nil)
	defer terminal.Close()
	// If the tests run under nohup, the program would ignore the signal too. It does not inherit a handler.
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	defer signal.Stop(hangups)
	return launchWith(t, func(cmd *exec.Cmd) {
		cmd.ExtraFiles = []*os.File{terminal}
		cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true, Ctty: 3}
	}, "reloading", args...).await(started), master
}

func TestSIGHUPStopsTheProgramOnlyWhenItsTerminalHasGone(t *testing.T) {
	p, terminal := onTerminal(t, "--stop.drain-delay=1h", "--stop.timeout=2h")
	p.signal(syscall.SIGHUP).await("reload 1")
	terminal.Close()
	p.ends(0, "+a -a", "signal: hangup")

	p, terminal = onTerminal(t, "nohup")
	terminal.Close()
	p.signal(syscall.SIGHUP).await("reload 1").signal(syscall.SIGTERM).ends(0, "+a -a", "signal: terminated")
}
