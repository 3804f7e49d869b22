package main

import (
	"context"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// fault is one way to harm one process.
type fault struct {
	kind   string
	target int // which app or broker
	begin  func() (end func())
}

// injectFaults picks one of the rounds, and begins one fault of each of its lists. It ends
// them after 1 to 7 s, waits 1 to 3 s, and picks again. The seed alone decides the sequence.
func injectFaults(t *testing.T, random *rand.Rand, length time.Duration, rounds [][][]fault) map[string]int {
	counts := map[string]int{}
	seconds := func(least, most float64) time.Duration {
		return time.Duration((least + random.Float64()*(most-least)) * float64(time.Second))
	}
	for planned := time.Duration(0); planned < length; {
		pause, duration := seconds(1, 3), seconds(1, 7)
		planned += pause + duration
		time.Sleep(pause)
		var ends []func()
		for _, faults := range rounds[random.IntN(len(rounds))] {
			// The kinds take turns, so that even a short run has each of them.
			fewest := slices.MinFunc(faults, func(a, b fault) int { return counts[a.kind] - counts[b.kind] })
			due := slices.DeleteFunc(slices.Clone(faults), func(f fault) bool { return counts[f.kind] > counts[fewest.kind] })
			f := due[random.IntN(len(due))]
			t.Logf("%s: number %d, for %v", f.kind, f.target, duration.Round(time.Millisecond))
			counts[f.kind]++
			ends = append(ends, f.begin())
		}
		time.Sleep(duration)
		for _, end := range slices.Backward(ends) {
			end()
		}
	}
	return counts
}

// signalFaults kill, stop and pause a process.
func signalFaults(p *process, number int) []fault {
	send := func(signal syscall.Signal) {
		select {
		case <-p.exited:
			p.t.Fatalf("%s %d ended by itself: %v", p.program, number, p.cmd.ProcessState)
		default:
		}
		must(p.t, p.cmd.Process.Signal(signal))
	}
	return []fault{
		{p.program + " SIGKILL", number, func() func() {
			send(syscall.SIGKILL)
			return func() { <-p.exited; p.start() }
		}},
		{p.program + " SIGTERM", number, func() func() {
			send(syscall.SIGTERM)
			return func() {
				<-p.exited
				// A stop with no broker in reach may rightly fail, which is exit code 3.
				if code := p.cmd.ProcessState.ExitCode(); code != 0 && code != 3 {
					p.t.Errorf("%s %d: SIGTERM gave %v", p.program, number, p.cmd.ProcessState)
				}
				p.start()
			}
		}},
		{p.program + " SIGSTOP", number, func() func() {
			send(syscall.SIGSTOP)
			return func() { send(syscall.SIGCONT) }
		}},
	}
}

// network carries one app's connections to the brokers, and can cut them.
type network struct {
	url string
	// up ends with the next cut.
	up  atomic.Pointer[context.Context]
	cut context.CancelFunc
}

func newNetwork(t *testing.T, brokers string) *network {
	n := &network{}
	n.restore()
	t.Cleanup(func() { n.cut() })
	var urls []string
	for broker := range strings.SplitSeq(brokers, ",") {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		t.Cleanup(func() { listener.Close() })
		urls = append(urls, "nats://"+listener.Addr().String())
		go func() {
			for app, err := listener.Accept(); err == nil; app, err = listener.Accept() {
				go forward(*n.up.Load(), app, strings.TrimPrefix(broker, "nats://"))
			}
		}()
	}
	n.url = strings.Join(urls, ",")
	return n
}

func (n *network) restore() {
	up, cut := context.WithCancel(context.Background())
	n.cut = cut
	n.up.Store(&up)
}

func forward(up context.Context, app net.Conn, address string) {
	defer app.Close()
	broker, err := new(net.Dialer).DialContext(up, "tcp", address)
	if err != nil {
		return
	}
	defer broker.Close()
	ended := make(chan struct{}, 2)
	for _, pair := range [][2]net.Conn{{app, broker}, {broker, app}} {
		go func() {
			_, _ = io.Copy(pair[0], pair[1]) // either side may leave
			ended <- struct{}{}
		}()
	}
	select {
	case <-ended:
	case <-up.Done():
	}
}

// fault cuts the connections again and again, with whatever is on its way in them.
func (n *network) fault(number int) fault {
	return fault{"connections cut", number, func() func() {
		stop, stopped := make(chan struct{}), make(chan struct{})
		go func() {
			defer close(stopped)
			for {
				n.cut()
				time.Sleep(100 * time.Millisecond)
				n.restore()
				select {
				case <-time.After(500 * time.Millisecond):
				case <-stop:
					return
				}
			}
		}()
		return func() { close(stop); <-stopped }
	}}
}
