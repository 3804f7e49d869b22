package natstest

import (
	"bufio"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
)

// Filter stands between clients and a server, and loses the messages that a test chooses.
// The connections stay open, so neither side notices.
type Filter struct {
	// URL is where clients connect.
	URL string

	drop    atomic.Pointer[func(Frame) bool]
	rewrite atomic.Pointer[func(Frame) string]
}

// Frame is one message on its way through a [Filter].
type Frame struct {
	ToServer bool
	Subject  string
	Payload  string // the headers and the data
}

// NewFilter forwards to the server at url until the test ends.
func NewFilter(t testing.TB, url string) *Filter {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", Address(0))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	f := &Filter{URL: "nats://" + listener.Addr().String()}
	f.Drop(nil)
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", strings.TrimPrefix(url, "nats://"))
			if err != nil {
				_ = client.Close()
				continue
			}
			go f.forward(server, client, true)
			go f.forward(client, server, false)
		}
	}()
	return f
}

// Drop loses each later message for which match reports true. Nil loses none. match is
// called from several goroutines.
func (f *Filter) Drop(match func(Frame) bool) { f.drop.Store(&match) }

// Rewrite replaces the payload of each later message with what change returns, which must be as long.
func (f *Filter) Rewrite(change func(Frame) string) { f.rewrite.Store(&change) }

func (f *Filter) forward(to, from net.Conn, toServer bool) {
	defer to.Close()
	in := bufio.NewReader(from)
	for {
		frame, err := in.ReadString('\n')
		if err != nil {
			return
		}
		words := strings.Fields(frame)
		if len(words) > 2 && slices.Contains([]string{"PUB", "HPUB", "MSG", "HMSG"}, words[0]) {
			size, _ := strconv.Atoi(words[len(words)-1]) // both sides speak the protocol
			payload := make([]byte, size+len("\r\n"))
			if _, err := io.ReadFull(in, payload); err != nil {
				return
			}
			message := Frame{toServer, words[1], string(payload[:size])}
			if match := *f.drop.Load(); match != nil && match(message) {
				continue
			}
			if change := f.rewrite.Load(); change != nil {
				copy(payload[:size], (*change)(message))
			}
			frame += string(payload)
		}
		if _, err := io.WriteString(to, frame); err != nil {
			return
		}
	}
}
