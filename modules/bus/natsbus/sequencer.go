package natsbus

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/fleet/lease"
)

const (
	// recallAfter is how long missing messages are awaited before they are first asked for.
	recallAfter = 250 * time.Millisecond
	// maxRecalled is how many sequences are asked for at each end of the unacknowledged range.
	maxRecalled = 2048
	// yieldAfter is how long a replica with no lease waits for messages that another may hold.
	yieldAfter = time.Second
	// missingAfter is how long messages may be missing before health says so.
	missingAfter = 2 * maxOrderedAckWait

	problemMissing = "missing"
)

// sequencer lets a puller's messages into the inbox only while the puller holds every earlier
// message that is not acknowledged. It lasts for one tenure.
//
// The server numbers all deliveries of a consumer, to whomever. As long as those that arrive have
// consecutive numbers, nothing is missing. After a gap, as at the start, messages are staged until
// the server's count of unacknowledged messages equals what is held here, and are then sorted.
type sequencer struct {
	*puller
	lease *lease.Lease // nil while the consumer delivers one message at a time
	// No message begins once begin has ended. run ends when running handlers must stop too.
	begin, run context.Context
	end        context.CancelFunc
	abort      context.CancelCauseFunc

	// The puller's lock guards the rest.
	last     uint64 // the number of the latest delivery
	runStart uint64 // the number from which deliveries have been consecutive
	verified uint64 // every delivery up to this number is accounted for
	released uint64 // the stream's sequence of the latest message that was put in the inbox
	repeated uint64 // the sequence of the latest message that came again after its acknowledgement

	width orderedWindow

	hasGap  bool
	staged  []stagedMessage
	missing int // how many messages may be fetched beyond the window, to find those that are missing

	unconfirmed map[string]chan struct{} // acknowledgements, by the subject of their answer

	active   int           // messages and replays that have begun and are not over
	whenIdle chan struct{} // if set, it is closed when active reaches zero
}

type stagedMessage struct {
	bus.Message
	claim *claim
}

func newSequencer(ctx context.Context, held *lease.Lease) *sequencer {
	s := &sequencer{lease: held, unconfirmed: map[string]chan struct{}{}}
	s.run, s.abort = context.WithCancelCause(context.Background())
	if held == nil {
		s.begin, s.end = context.WithCancel(ctx)
		return s
	}
	// As a child of the lease's context, begin has ended by the time that the lease has.
	s.begin, s.end = context.WithCancel(held.Context())
	unwatch := context.AfterFunc(ctx, s.end)
	go func() {
		defer unwatch()
		select {
		case <-held.Lost():
			s.abort(lease.ErrLost)
		case <-s.run.Done():
		}
	}()
	return s
}

// arrived notes a delivery, and reports whether its message is new here. own is false for
// another version's message, which was handed back. It needs the lock, as do stage and compare.
func (s *sequencer) arrived(c *claim, number uint64, own bool) (isNew bool) {
	if number <= s.last { // the consumer was rewound, or the server has lost its latest state
		s.end()
	}
	if !own || number != s.last+1 && number > s.verified+1 {
		s.hasGap, s.runStart = true, number
		if !own {
			s.runStart++
		}
	}
	s.last, s.missing, c.number = number, max(s.missing-1, 0), number
	if !own || s.held[c.place] != nil {
		return false
	}
	if c.sequence > s.released {
		return true
	}
	// It was sent again just before its acknowledgement. If it keeps coming, it was not that.
	if c.sequence <= s.repeated {
		s.end()
	}
	s.repeated = c.sequence
	return false
}

func (s *sequencer) stage(m bus.Message, c *claim) {
	s.staged = append(s.staged, stagedMessage{m, c})
	switch {
	case !s.hasGap:
		s.releaseStaged()
	case len(s.staged) == 1:
		go s.recover()
	}
}

func (s *sequencer) releaseStaged() {
	if s.begin.Err() != nil || s.stopped {
		return
	}
	for _, m := range s.staged {
		s.released = m.claim.sequence
		s.inbox.Put(m.Message, orderedClaim{m.claim})
	}
	clear(s.staged)
	s.staged = s.staged[:0]
}

// recover waits until nothing is missing, and then releases what is staged.
func (s *sequencer) recover() {
	defer s.conn.Problem(s.spec.Name, problemMissing, "")
	began, recallAt := time.Now(), recallAfter
	for n := 1; s.begin.Err() == nil; n++ {
		var info *jetstream.ConsumerInfo
		err := s.conn.try(s.begin, tryLimit, func(ctx context.Context, l *link) (err error) {
			info, err = consumerInfo(ctx, l, s.spec.Stream, s.consumer.name)
			return err
		})
		if gone(err) {
			s.inbox.Fail(errDeleted)
		}
		if err == nil {
			missing, recovered := s.compare(info)
			if recovered {
				return
			}
			waited := time.Since(began)
			switch {
			case missing < 0, s.lease == nil && waited > yieldAfter: // some that it holds are no longer due, or another replica has the rest
				s.end()
			case missing > 0 && waited >= recallAt:
				recallAt = min(2*waited, waited+time.Minute)
				s.recall(info, missing)
			}
			if waited > missingAfter {
				s.conn.Problem(s.spec.Name, problemMissing, fmt.Sprintf("it cannot keep the order until %d earlier messages come again, which another process holds or which await a retry", missing))
			}
		}
		sleep(s.begin, lifecycle.Policy{Initial: 2 * time.Millisecond, Max: 500 * time.Millisecond}.Delay(n))
	}
}

// compare ends the recovery if every message that info counts as unacknowledged is held here.
func (s *sequencer) compare(info *jetstream.ConsumerInfo) (missing int, recovered bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	missing = info.NumAckPending
	for _, c := range s.held {
		// One whose acknowledgement is on its way may or may not be in the count, so the next try decides.
		if c.number <= info.Delivered.Consumer && !c.acknowledging {
			missing--
		}
	}
	if missing != 0 || s.runStart > info.Delivered.Consumer+1 {
		return missing, false
	}
	s.hasGap, s.verified, s.missing = false, info.Delivered.Consumer, 0
	slices.SortFunc(s.staged, func(a, b stagedMessage) int { return cmp.Compare(a.Sequence, b.Sequence) })
	s.releaseStaged()
	return 0, true
}

// recall asks for the missing messages, and makes room for them. The server does not say which they
// are, but it ignores the hand-back of any message that it is not waiting for. This only saves
// time: they come again after AckWait in any case.
func (s *sequencer) recall(info *jetstream.ConsumerInfo, missing int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// While the consumer delivers one at a time, another replica may be handling them.
	if s.lease != nil && info.Config.MaxAckPending != 1 {
		held := map[uint64]bool{}
		for place := range s.held {
			held[place.sequence] = true
		}
		first, last := info.AckFloor.Stream+1, info.Delivered.Stream
		for sequence := first; sequence <= last; sequence++ {
			if sequence == first+maxRecalled && last-sequence > maxRecalled {
				sequence = last - maxRecalled
			}
			if !held[sequence] {
				subject := fmt.Sprintf("$JS.ACK.%s.%s.1.%d.%d.0.0", s.spec.Stream, s.consumer.name, sequence, info.Delivered.Consumer)
				_ = s.nc.Publish(subject, []byte("-NAK")) // see above
			}
		}
	}
	s.missing = missing
	s.refill()
}

// enter reports whether a message or a replay may begin. If so, leave must follow. Both need the lock.
func (s *sequencer) enter() bool {
	if s.stopped || s.begin.Err() != nil || s.lease != nil && !s.lease.Valid() {
		return false
	}
	s.active++
	return true
}

func (s *sequencer) leave() {
	s.active--
	if s.active == 0 && s.whenIdle != nil {
		close(s.whenIdle)
	}
}

// idle returns a channel that is closed when all that has begun is over. Nothing may begin any more.
func (s *sequencer) idle() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.whenIdle = make(chan struct{})
	if s.active == 0 {
		close(s.whenIdle)
	}
	return s.whenIdle
}
