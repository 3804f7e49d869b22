//go:build unix

package serving_test

import (
	"context"
	"io"
	"net"
	"testing"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/overload"
	"github.com/keelson/keelson/modules/serving"
)

func TestAConnectionWhoseRequestIsStillUnreadDoesNotGiveWay(t *testing.T) {
	l, accepted := newListener(webConfig("127.0.0.1:0"), serving.Options{}), make(chan net.Conn, 1)
	start(t, lifecycle.Func(func(ctx context.Context, ready func()) error {
		return l.Run(ctx, ready, func(*serving.Generation) (serving.Server, error) {
			return serving.Server{Shutdown: func() {}, Close: func() {}, Serve: func(accepting net.Listener) error {
				for {
					conn, err := accepting.Accept()
					if err != nil {
						return err
					}
					accepted <- conn
				}
			}}, nil
		})
	}))
	_, err := connect(t, l.Addr()).Write([]byte("ab"))
	check(t, err)
	conn := <-accepted
	idle, _ := conn.(overload.Conn)
	for _, wantClosed := range []bool{false, true} {
		_, err = io.ReadFull(conn, make([]byte, 1))
		check(t, err)
		if closed := idle.CloseIfIdle(); closed != wantClosed {
			t.Fatalf("closed is %v, want %v", closed, wantClosed)
		}
	}
}
