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
	onInterrupt      func(error) // is told when the broker goes out of reach
	spares           *sync.Pool  // of *batch, so that an idle inbox holds none
	wake             chan struct{}

	interrupted, failed atomic.Bool

	mu       sync.Mutex // guards the rest
	queue    *batch
	sleeping bool
	err      error
	put      load // the at-most-once messages that have ever been queued
	seenLeft load // the last value of left that Put read; it reads again only when the inbox seems full

	// The receiver writes these for each message, so padding keeps them off the sender's cache lines.
	_               [64]byte
	left, leftBytes atomic.Int64
	_               [64]byte
}

type load struct{ messages, bytes int64 }

// delivery is a message in an inbox. It is at most once unless it has a claim or a replay.
type delivery struct {
	Message
	claim  Claim
	replay *replay
	size   int64
	// shared says that Data and Header are also in other inboxes, and must be copied.
	shared bool
}

type batch struct{ items []delivery }

// yieldEvery is how far a sender gets ahead before it offers its CPU to the receiver.
const yieldEvery = 1024

func (b *Bus) newInbox(o *options, onDiscard func(), onInterrupt func(error)) *Inbox {
	return &Inbox{
		limit: int64(o.buffer), byteLimit: o.bufferBytes, onDiscard: onDiscard, onInterrupt: onInterrupt,
		spares: &b.spares, wake: make(chan struct{}, 1),
	}
}

// Put queues a message, whose Data and Header become the inbox's. With no claim it is
// an at-most-once message, which is discarded and counted if there is no room.
func (in *Inbox) Put(m Message, claim Claim) { in.enqueue(&delivery{Message: m, claim: claim}) }

// PutShared is Put for an at-most-once message that also goes to other inboxes. Nobody may
// change its Data or Header afterwards. Each handler gets a copy as it begins.
func (in *Inbox) PutShared(m Message) { in.enqueue(&delivery{Message: m, shared: true}) }

func (in *Inbox) enqueue(d *delivery) {
	size := int64(len(d.Subject) + d.Size())
	d.size = size
	atMostOnce := d.claim == nil && d.replay == nil
	in.mu.Lock()
	if atMostOnce {
		if !in.fits(size) {
			in.seenLeft = load{in.left.Load(), in.leftBytes.Load()}
		}
		if in.err != nil || !in.fits(size) {
			in.mu.Unlock()
			in.onDiscard()
			return
		}
		in.put = load{in.put.messages + 1, in.put.bytes + size}
	}
	if in.queue == nil {
		in.queue, _ = in.spares.Get().(*batch)
	}
	in.queue.items = append(in.queue.items, *d)
	ahead := len(in.queue.items)
	in.unlockAndWake()
	if atMostOnce && ahead%yieldEvery == 0 {
		runtime.Gosched()
	}
}

// fits lets one message of any size wait.
func (in *Inbox) fits(size int64) bool {
	waiting := in.put.messages - in.seenLeft.messages
	return waiting == 0 || waiting < in.limit && in.put.bytes-in.seenLeft.bytes+size <= in.byteLimit
}

// waiting is the number of at-most-once messages that have not begun.
func (in *Inbox) waiting() int64 {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.put.messages - in.left.Load()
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
		in.onInterrupt(fmt.Errorf("the broker is %w", lifecycle.ErrUnavailable))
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
// caller waits on wake. done is nil, or the batch taken before with its items zeroed,
// which a busy inbox fills next.
func (in *Inbox) take(done *batch) (*batch, error) {
	if done != nil {
		done.items = done.items[:0]
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	if taken := in.queue; taken != nil && len(taken.items) > 0 {
		in.queue = done
		return taken, nil
	}
	for _, spare := range [...]*batch{done, in.queue} {
		if spare != nil {
			in.spares.Put(spare)
		}
	}
	in.queue, in.sleeping = nil, true
	return nil, in.err
}

// leave frees the room of an at-most-once message.
func (in *Inbox) leave(d *delivery) {
	in.leftBytes.Add(d.size)
	in.left.Add(1)
}
