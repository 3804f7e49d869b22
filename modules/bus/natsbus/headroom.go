package natsbus

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
)

// A message leaves a work queue only after its dead letter is stored, so a queue that filled
// the server's or the account's quota could never drain. A client cannot read the server's
// quota, so the bus keeps room by occupying it: it stores filler before it accepts messages,
// and deletes filler when a dead letter does not fit.
const (
	fillerSize = 32 << 10
	// letterOverhead is about how much larger a dead letter is than its message.
	letterOverhead = 384
	// maxLetterOverhead bounds the room that is kept for the overhead of all waiting messages.
	maxLetterOverhead = 4 << 20
	// publishesPerLook is how many publishes one look at the filler provides for.
	publishesPerLook = 256
	// refusalLasts is how long publishes are refused without another look.
	refusalLasts = 50 * time.Millisecond
)

// headroom is what a process knows of the room that is kept for a work queue's dead letters.
type headroom struct {
	largest   atomic.Int64  // the size of the largest message that is provided for
	publishes atomic.Int64  // how many more are provided for
	turn      chan struct{} // is held while filler is stored or deleted, and guards the rest

	refusal      error
	refusedSize  int64
	refusedUntil time.Time
}

func (h *headroom) provides(size int64) bool {
	return size <= h.largest.Load() && h.publishes.Add(-1) >= 0
}

func (h *headroom) takeTurn(ctx context.Context) error {
	select {
	case h.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return classify(ctx.Err())
	}
}

// atQuota reports whether err says that the server's or the account's quota is used up.
func atQuota(err error) bool {
	answer := apiError(err)
	return answer != nil && (answer.ErrorCode == codeAccountFull || answer.ErrorCode == codeServerFull)
}

// keepHeadroom comes before each publish to a work queue. It fails with [bus.ErrFull] if the
// quota leaves no room for the dead letter that the message may become.
func (s *stream) keepHeadroom(ctx context.Context, size int64) error {
	h := &s.headroom
	if h.provides(size) {
		return nil
	}
	if err := h.takeTurn(ctx); err != nil {
		return err
	}
	defer func() { <-h.turn }()
	if h.provides(size) {
		return nil
	}
	if size >= h.refusedSize && time.Now().Before(h.refusedUntil) {
		return h.refusal
	}
	largest := max(h.largest.Load(), (size/fillerSize+1)*fillerSize)
	publishes, err := s.provideFor(ctx, largest)
	if atQuota(err) {
		h.refusal = fmt.Errorf("the rest of the quota is kept for dead letters: %w", err)
		h.refusedSize, h.refusedUntil = size, time.Now().Add(refusalLasts)
		return h.refusal
	}
	// Any other error is no reason to refuse a publish, which meets an outage by itself.
	h.largest.Store(largest)
	h.publishes.Store(publishes)
	return nil
}

// provideFor makes sure of room for the dead letters of the queue's messages and of some more,
// and returns how many more.
func (s *stream) provideFor(ctx context.Context, largest int64) (publishes int64, err error) {
	var waiting, room, chunk int64
	err = s.conn.withInfo(ctx, s.Name, func(ctx context.Context, l *link, info *jetstream.StreamInfo) (err error) {
		waiting, chunk = int64(info.State.Msgs), min(fillerSize, l.NATS.MaxPayload())
		if s.conn.storedHere(l, info) {
			room, err = s.conn.quotaRoom(ctx, l, info)
		}
		return err
	})
	if err != nil {
		return publishesPerLook, err
	}
	if farFromQuota := (room - quotaMargin) / (2 * largest); farFromQuota > 0 {
		return min(farFromQuota, 16*publishesPerLook), nil
	}
	// A server takes one message past its quota, which may be filler.
	need := largest + fillerSize + min((waiting+publishesPerLook)*letterOverhead, maxLetterOverhead)
	return publishesPerLook, s.storeFiller(ctx, int((need+chunk-1)/chunk), chunk)
}

func (s *stream) fillerSubject(number string) string {
	return triesPrefix + s.Name + fillerToken + number
}

// storeFiller makes the first count pieces exist. If they do not all fit it takes back those
// that it added, which would otherwise keep out smaller messages too.
func (s *stream) storeFiller(ctx context.Context, count int, size int64) error {
	var present map[string]uint64
	err := s.conn.call(ctx, func(ctx context.Context, l *link) error {
		return permitted(ctx, l, "$JS.API.STREAM.INFO."+triesStream, func(ctx context.Context) error {
			tries, err := l.JetStream.Stream(ctx, triesStream)
			if err != nil {
				return err
			}
			info, err := tries.Info(ctx, jetstream.WithSubjectFilter(s.fillerSubject("*")))
			if err == nil {
				present = info.State.Subjects
			}
			return err
		})
	})
	if err != nil {
		return err
	}
	var added []uint64
	for i := range count {
		subject := s.fillerSubject(strconv.Itoa(i))
		if present[subject] > 0 {
			continue
		}
		receipt, err := s.conn.streams[triesStream].appendAlone(ctx, &nats.Msg{Subject: subject, Data: make([]byte, size)})
		if err != nil {
			for _, sequence := range added {
				_ = s.conn.delete(ctx, triesStream, sequence) // a piece that stays still serves as headroom
			}
			return err
		}
		added = append(added, receipt.Sequence)
	}
	return nil
}

// appendInHeadroom stores a dead letter or a record of tries for one of the messages of s. At
// the quota it deletes filler until that fits.
func (s *stream) appendInHeadroom(ctx context.Context, into string, msg *nats.Msg) (bus.Receipt, error) {
	target, h := s.conn.streams[into], &s.headroom
	receipt, err := target.appendAlone(ctx, msg)
	if !s.WorkQueue || !atQuota(err) {
		return receipt, err
	}
	if turnErr := h.takeTurn(ctx); turnErr != nil {
		return receipt, err
	}
	defer func() { <-h.turn }()
	h.publishes.Store(0) // publishes must put the filler back before they take any room
	for {
		receipt, err = target.appendAlone(ctx, msg)
		if !atQuota(err) {
			return receipt, err
		}
		if deleteErr := s.deleteFiller(ctx); errors.Is(deleteErr, jetstream.ErrMsgNotFound) {
			return receipt, err
		} else if deleteErr != nil {
			return receipt, errors.Join(err, deleteErr)
		}
	}
}

func (s *stream) deleteFiller(ctx context.Context) error {
	piece, err := s.conn.readLast(ctx, triesStream, s.fillerSubject("*"))
	if err != nil {
		return err
	}
	return s.conn.delete(ctx, triesStream, piece.Sequence)
}
