package cases

import (
	"errors"
	"log"
	"net"
	"sync/atomic"

	"go.uber.org/fx"
)

type tcpServer struct {
	ln     net.Listener
	closed atomic.Bool
	quit   chan struct{}
	peers  []net.Conn
}

// next retries one Accept, and so is no server.
func (s *tcpServer) next() (net.Conn, error) {
	for {
		conn, err := s.ln.Accept()
		if timeout, ok := err.(net.Error); ok && timeout.Timeout() {
			continue
		}
		return conn, err
	}
}

func (s *tcpServer) untilFlag() error {
	for !s.closed.Load() {
		conn, err := s.next()
		if err != nil {
			return err
		}
		go conn.Close()
	}
	return nil
}

func (s *tcpServer) untilChannel() error {
	for {
		select {
		case <-s.quit:
			return nil
		default:
		}
		conn, err := s.ln.Accept()
		if errors.Is(err, net.ErrClosed) {
			return nil
		} else if err != nil {
			return err
		}
		go conn.Close()
	}
}

func (s *tcpServer) logsItsError() {
	for {
		conn, err := s.ln.Accept()
		if err != nil {
			log.Print(err)
			return
		}
		go conn.Close()
	}
}

func listenAndNeverFail(address string) error {
	ln, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	for {
		if conn, err := ln.Accept(); err == nil {
			go conn.Close()
		}
	}
}

func (s *tcpServer) awaitPeers(n int) error {
	for len(s.peers) < n {
		conn, err := s.ln.Accept()
		if err != nil {
			return err
		}
		s.peers = append(s.peers, conn)
	}
	return nil
}

func (s *tcpServer) awaitGreeting() error {
	for {
		conn, err := s.ln.Accept()
		if err != nil {
			return err
		}
		if _, err := conn.Read(make([]byte, 1)); err == nil {
			return nil
		}
	}
}

func acceptLoops(lc fx.Lifecycle, s *tcpServer) {
	lc.Append(fx.StartHook(func() {
		go s.untilFlag()    // want `lostserve: the error of an accept loop`
		go s.untilChannel() // want `lostserve: the error of an accept loop`
		go func() {
			for { // want `lostserve: the error of an accept loop`
				conn, err := s.ln.Accept()
				if err != nil {
					return
				}
				go conn.Close()
			}
		}()
		go listenAndNeverFail(":7") // want `lostserve: the error of an accept loop`
		go func() { log.Print(listenAndNeverFail(":7")) }()
		go s.logsItsError()
		s.untilFlag() // want `blockinghook: an accept loop`
		s.next()
		s.awaitPeers(3)
		s.awaitGreeting()
	}))
}
