//go:build unix

package logsink

import (
	"os"
	"os/signal"

	"golang.org/x/sys/unix"
)

// SurviveClosedOutput ignores SIGPIPE from now on if the reader of stdout or stderr has
// gone, since the next write there would otherwise kill the process. It leaves the
// signal alone while both have readers, because the signals of a program that runs
// without kernel.Main are not the kernel's to take.
func SurviveClosedOutput() {
	outputs := []unix.PollFd{{Fd: 1, Events: unix.POLLOUT}, {Fd: 2, Events: unix.POLLOUT}}
	if _, err := unix.Poll(outputs, 0); err != nil {
		return
	}
	if (outputs[0].Revents|outputs[1].Revents)&(unix.POLLERR|unix.POLLHUP) != 0 {
		signal.Ignore(unix.SIGPIPE)
	}
}

// DiscardSIGPIPE keeps a write to stdout or stderr from killing the process until release
// is called, even if their reader goes away meanwhile.
func DiscardSIGPIPE() (release func()) {
	discarded := make(chan os.Signal, 1)
	signal.Notify(discarded, unix.SIGPIPE)
	return func() {
		signal.Stop(discarded)
		SurviveClosedOutput()
	}
}
