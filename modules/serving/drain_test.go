package serving

import (
	"context"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
)

// deaf is a connection whose peer never speaks or leaves.
type deaf struct{ stream }

func (deaf) RemoteAddr() net.Addr { return &net.TCPAddr{} }
func (deaf) Close() error         { return nil }

// The exact times need a clock that sockets do not allow, so this reaches inside.
func TestAConnectionWithNoCallInFlightDelaysADrainByAtMostTheAllowance(t *testing.T) {
	for _, use := range []usage{unused, serial, multiplexed} {
		for _, age := range []time.Duration{0, 100 * time.Millisecond, time.Minute} {
			synctest.Test(t, func(t *testing.T) {
				g := &Generation{draining: make(chan struct{}), began: time.Now(), cancel: func() {}}
				c := g.track(deaf{})
				c.usage.Store(use)
				time.Sleep(age)
				began, wantAsked := time.Now(), max(Allowance-age, 0)
				if use == multiplexed {
					wantAsked = 0
				}
				err := g.drain(context.Background(), 0, Server{Close: func() {}, Shutdown: func() {
					if asked := time.Since(began); asked != wantAsked {
						t.Errorf("use %d, age %v: shut down after %v, want %v", use, age, asked, wantAsked)
					}
				}}, zap.NewNop())
				if took := time.Since(began); err != nil || took > Allowance {
					t.Errorf("use %d, age %v: took %v, %v", use, age, took, err)
				}
			})
		}
	}
}
