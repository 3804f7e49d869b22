package bus

import (
	"cmp"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/keelson/keelson/lifecycle"
)

// Inbox is the bounded queue into which a backend puts a subscription's messages.
// Its methods never block.
type Inbox struct {
	limit, byteLimit int64
	onDiscard        func()
	onGap            func(error) // the owner's answer to an interruption
	spares           *sync.Pool  // of *batch, so that an idle inbox holds none
	wake             chan struct{}

	count, bytes        atomic.Int64 // of the at-most-once messages that have not begun
	interrupted, failed atomic.Bool

	mu       sync.Mutex // guards the rest
	queue    *batch
	sleeping bool
	err      error
}

type delivery struct {
	Message
	claim Claim
	size  int64
}

type batch struct{ items []delivery }

// yieldEvery is how far a sender gets ahead before it offers its CPU to the receiver.
const yieldEvery = 1024

func (b *Bus) newInbox(o *options, onDiscard func(), onGap func(error)) *Inbox {
	return &Inbox{
		limit: int64(o.buffer), byteLimit: o.bufferBytes, onDiscard: onDiscard, onGap: onGap,
		spares: &b.spares, wake: make(chan struct{}, 1),
	}
}

// Put queues a message, whose Data and Header become the inbox's. With no claim it is
// an at-most-once message, which is discarded and counted if there is no room.
func (in *Inbox) Put(m Message, claim Claim) {
	size := int64(len(m.Subject) + m.Size())
	var waiting int64
	in.mu.Lock()
	if claim == nil {
		waiting = in.count.Load()
		if in.err != nil || waiting >= in.limit || waiting > 0 && in.bytes.Load()+size > in.byteLimit {
			in.mu.Unlock()
			in.onDiscard()
			return
		}
		in.count.Add(1)
		in.bytes.Add(size)
	}
	if in.queue == nil {
		in.queue, _ = in.spares.Get().(*batch)
	}
	in.queue.items = append(in.queue.items, delivery{m, claim, size})
	in.unlockAndWake()
	if waiting%yieldEvery == yieldEvery-1 {
		runtime.Gosched()
	}
}

// Fail says that the feed is lost for good. The at-most-once messages that are queued
// are still handled, and the others are left for the feed to hand back.
func (in *Inbox) Fail(err error) {
	in.failed.Store(true)
	in.mu.Lock()
	in.err = cmp.Or(in.err, err)
	in.unlockAndWake()
}

// Interrupt says that the broker is out of reach, and that the feed will go on by
// itself and call Resume.
func (in *Inbox) Interrupt() {
	if !in.interrupted.Swap(true) {
		in.onGap(fmt.Errorf("the broker is %w", lifecycle.ErrUnavailable))
	}
}

// Resume ends an interruption.
func (in *Inbox) Resume() { in.interrupted.Store(false) }

func (in *Inbox) unlockAndWake() {
	sleeping := in.sleeping
	in.sleeping = false
	in.mu.Unlock()
	if sleeping {
		select {
		case in.wake <- struct{}{}:
		default:
		}
	}
}

// take returns all that is queued, or else the inbox's failure. With neither, the
// caller waits on wake.
func (in *Inbox) take() (*batch, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if taken := in.queue; taken != nil {
		in.queue = nil
		return taken, nil
	}
	in.sleeping = true
	return nil, in.err
}

// leave frees the room of an at-most-once message.
func (in *Inbox) leave(d *delivery) {
	in.count.Add(-1)
	in.bytes.Add(-d.size)
}

// recycle takes back a batch whose items have been zeroed.
func (in *Inbox) recycle(done *batch) {
	done.items = done.items[:0]
	in.spares.Put(done)
}
