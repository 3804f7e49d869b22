package logsink

import (
	"errors"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// blockedAfter is how long a file must have no room before it counts as blocked.
const blockedAfter = time.Second

// DiscardWhenBlocked watches file, which is stdout or stderr. It returns true once the file
// has been blocked for a second and has been replaced by /dev/null. That releases whoever is
// writing to it, including code of the program's that the kernel knows nothing about. It
// returns false if the file cannot be watched or replaced, and otherwise not at all.
func DiscardWhenBlocked(file *os.File) bool {
	fd := int(file.Fd())
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, int(blockedAfter.Milliseconds()))
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return false
		case ready == 0:
			return discard(fd) == nil
		default:
			time.Sleep(blockedAfter / 10)
		}
	}
}

func discard(fd int) error {
	null, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	if err := unix.Dup3(int(null.Fd()), fd, 0); err != nil {
		return err
	}
	// A write that is already waiting still has the old file. A signal makes the system begin
	// that write again, with the new one. The Go runtime ignores a SIGURG that it did not send.
	threads, _ := os.ReadDir("/proc/self/task") // without /proc, only later writes are released
	for _, thread := range threads {
		if id, err := strconv.Atoi(thread.Name()); err == nil {
			_ = unix.Tgkill(os.Getpid(), id, unix.SIGURG) // the thread may have ended
		}
	}
	return nil
}
