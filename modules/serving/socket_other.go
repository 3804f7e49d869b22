//go:build !linux

package serving

import (
	"net"
	"syscall"
)

// listenBeside binds an address that overlaps those of our own open sockets, which the
// BSDs allow with the options that Go sets anyway.
func listenBeside(_ []syscall.Conn, address string) (net.Listener, error) {
	return net.Listen("tcp", address)
}
