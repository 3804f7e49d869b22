//go:build unix

package serving

import "syscall"

// hasUnread reports whether bytes have arrived that nobody has read yet. It does not wait,
// since Go's sockets never block.
func hasUnread(c syscall.Conn) (unread bool) {
	raw, err := c.SyscallConn()
	if err != nil {
		return false
	}
	_ = raw.Control(func(fd uintptr) { // it fails only on a closed connection
		n, _, err := syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK)
		unread = err == nil && n > 0
	})
	return unread
}
