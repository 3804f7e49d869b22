package serving

import (
	"context"
	"errors"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// listenBeside binds an address that overlaps those of our own open sockets. Linux allows
// that while all of them have SO_REUSEPORT, so they have it for just that long.
func listenBeside(open []syscall.Conn, address string) (net.Listener, error) {
	for _, s := range open {
		raw, err := s.SyscallConn()
		if err != nil {
			return nil, err
		}
		if err := setReusePort(raw, 1); err != nil {
			return nil, err
		}
		defer setReusePort(raw, 0) //nolint:errcheck // setting it has just succeeded
	}
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error { return setReusePort(raw, 1) }}
	l, err := config.Listen(context.Background(), "tcp", address)
	if err != nil {
		return nil, err
	}
	raw, err := l.(*net.TCPListener).SyscallConn()
	if err == nil {
		err = setReusePort(raw, 0)
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

func setReusePort(raw syscall.RawConn, value int) error {
	var setErr error
	err := raw.Control(func(fd uintptr) { setErr = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, value) })
	return errors.Join(err, setErr)
}
