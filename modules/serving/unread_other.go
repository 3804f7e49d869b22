//go:build !unix

package serving

import "syscall"

// hasUnread cannot look into a socket here.
func hasUnread(syscall.Conn) bool { return false }
