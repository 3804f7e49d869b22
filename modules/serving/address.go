package serving

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// SplitAddress turns "host:port" or "unix:PATH" into the arguments of [net.Dial].
func SplitAddress(listen string) (network, address string) {
	if path, isUnix := strings.CutPrefix(listen, "unix:"); isUnix {
		return "unix", strings.TrimPrefix(path, "//")
	}
	return "tcp", listen
}

// ValidateAddress reports what is wrong with the value of a key that holds
// "host:port", "unix:PATH" or nothing.
func ValidateAddress(key, listen string) error {
	network, address := SplitAddress(listen)
	if network == "unix" {
		if most := len(syscall.RawSockaddrUnix{}.Path) - 1; address == "" || len(address) > most {
			return fmt.Errorf("%s needs a path of 1 to %d bytes after \"unix:\", and is %q", key, most, listen)
		}
		return nil
	}
	if listen == "" {
		return nil
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil || strings.ContainsAny(host, "/ \t") || strings.HasPrefix(port, "/") {
		return fmt.Errorf("%s must be host:port, :port or unix:PATH, and is %q", key, listen)
	}
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return fmt.Errorf("%s needs a port from 0 to 65535, and is %q", key, listen)
	}
	return nil
}

// Positive reports a key whose duration is not.
func Positive(key string, d time.Duration) error {
	if d <= 0 {
		return fmt.Errorf("%s must be positive, and is %v", key, d)
	}
	return nil
}

// formatAddress is the inverse of SplitAddress.
func formatAddress(addr net.Addr) string {
	if addr.Network() == "unix" {
		return "unix:" + addr.String()
	}
	return addr.String()
}

// socket is a TCP or Unix listener. A deadline interrupts Accept without closing it.
type socket interface {
	net.Listener
	SetDeadline(time.Time) error
}

func bind(listen string) (socket, error) {
	network, address := SplitAddress(listen)
	l, err := net.Listen(network, address)
	if network == "unix" && errors.Is(err, syscall.EADDRINUSE) && isStale(address) {
		if err = os.Remove(address); err == nil {
			l, err = net.Listen(network, address)
		}
	}
	if op, is := errors.AsType[*net.OpError](err); is { // its text repeats the address
		err = op.Err
	}
	if call, is := errors.AsType[*os.SyscallError](err); is {
		err = call.Err
	}
	s, _ := l.(socket)
	return s, err
}

// isStale reports whether path is a socket file that a dead process left behind.
func isStale(path string) bool {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != os.ModeSocket {
		return false
	}
	conn, err := net.DialTimeout("unix", path, time.Second)
	if err == nil {
		conn.Close()
	}
	return errors.Is(err, syscall.ECONNREFUSED)
}
