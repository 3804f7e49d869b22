package serving

import (
	"context"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/keelson/keelson/kernel/config"
)

// silentConn is a connection whose peer never speaks or leaves.
type silentConn struct{ stream }

func (silentConn) RemoteAddr() net.Addr { return &net.TCPAddr{} }
func (silentConn) Close() error         { return nil }

// The exact times need a clock that sockets do not allow, so this reaches inside.
func TestAConnectionWithNoCallInFlightDelaysADrainByAtMostTheAllowance(t *testing.T) {
	for _, use := range []usage{unused, serial, multiplexed} {
		for _, age := range []time.Duration{0, 100 * time.Millisecond, time.Minute} {
			synctest.Test(t, func(t *testing.T) {
				stopped, stop := context.WithCancel(t.Context())
				stop()
				listener, err := NewListener(config.Fixed(DefaultConfig("test")), Options{})
				if err != nil {
					t.Fatal(err)
				}
				g := &Generation{listener: listener, service: stopped, draining: make(chan struct{}), cancel: func() {}}
				c := g.track(silentConn{})
				c.usage.Store(use)
				time.Sleep(age)
				began, wantAsked := time.Now(), max(allowance-age, 0)
				if use == multiplexed {
					wantAsked = 0
				}
				g.server = Server{Shutdown: func() {
					if asked := time.Since(began); asked != wantAsked {
						t.Errorf("use %d, age %v: shut down after %v, want %v", use, age, asked, wantAsked)
					}
				}}
				g.beginDrain(time.Time{}, 0)
				err = g.drain(context.Background())
				if took := time.Since(began); err != nil || took > allowance {
					t.Errorf("use %d, age %v: took %v, %v", use, age, took, err)
				}
			})
		}
	}
}
