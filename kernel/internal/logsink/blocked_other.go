//go:build !linux

package logsink

import "os"

// DiscardWhenBlocked returns false, since it takes Linux to release a write that is waiting.
func DiscardWhenBlocked(*os.File) bool { return false }
