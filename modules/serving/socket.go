package serving

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"
)

// netListener is a TCP or Unix listener. A deadline interrupts Accept without closing it.
type netListener interface {
	net.Listener
	syscall.Conn
	SetDeadline(time.Time) error
}

// socket is a listening socket that a [Listener] keeps.
type socket struct {
	netListener
	listen string      // the value of the key that it was opened for
	tls    TLS         // of the last generation whose own address it was
	broken atomic.Bool // Accept has failed for good
}

// isFor reports whether a value of the listen key means this socket.
func (s *socket) isFor(listen string) bool {
	if s.listen == listen {
		return true
	}
	network, address := SplitAddress(listen)
	if network == "unix" {
		return s.Addr().Network() == network && s.Addr().String() == address
	}
	own, wanted := s.onSamePort(listen)
	return own != nil && (own.IP.Equal(wanted.IP) || isWildcard(own) && isWildcard(wanted))
}

// isCoveredBy reports whether listen is every address of this socket's port.
func (s *socket) isCoveredBy(listen string) bool {
	own, wanted := s.onSamePort(listen)
	return own != nil && isWildcard(wanted)
}

// blocks reports whether this socket keeps another address from being bound, as
// 127.0.0.1:80 does :80.
func (s *socket) blocks(listen string) bool {
	own, wanted := s.onSamePort(listen)
	return own != nil && (isWildcard(own) || isWildcard(wanted))
}

// onSamePort returns the socket's address and that of listen, or nil if their ports differ.
func (s *socket) onSamePort(listen string) (own, wanted *net.TCPAddr) {
	own, isTCP := s.Addr().(*net.TCPAddr)
	network, address := SplitAddress(listen)
	if !isTCP || network != "tcp" {
		return nil, nil
	}
	wanted, err := net.ResolveTCPAddr(network, address)
	if err != nil || wanted.Port != own.Port {
		return nil, nil
	}
	return own, wanted
}

func isWildcard(addr *net.TCPAddr) bool { return addr.IP == nil || addr.IP.IsUnspecified() }

// bind opens the sockets of an address, without closing any that are open. Only systemd
// can give more than one.
func bind(listen string, open []*socket) ([]net.Listener, error) {
	network, address := SplitAddress(listen)
	if network == SystemdNetwork {
		return SystemdSockets(address)
	}
	var blocking []syscall.Conn
	for _, s := range open {
		if s.blocks(listen) {
			blocking = append(blocking, s)
		}
	}
	var l net.Listener
	var err error
	if len(blocking) > 0 {
		l, err = listenBeside(blocking, address)
	} else {
		l, err = net.Listen(network, address)
	}
	if network == "unix" && errors.Is(err, syscall.EADDRINUSE) && isStale(address) {
		err = os.Remove(address)
		if err == nil {
			l, err = net.Listen(network, address)
		}
	}
	if err != nil {
		return nil, rootCause(err)
	}
	return []net.Listener{l}, nil
}

// rootCause drops the parts of an error's text that repeat the address and the operation.
func rootCause(err error) error {
	if op, is := errors.AsType[*net.OpError](err); is {
		err = op.Err
	}
	if call, is := errors.AsType[*os.SyscallError](err); is {
		err = call.Err
	}
	return err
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
