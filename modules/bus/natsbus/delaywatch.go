package natsbus

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

const (
	// stuckAfter is how long after its time a schedule that is still there counts as stuck.
	stuckAfter = 3 * time.Second
	// idleSearchSteps is how many schedules are read on each round when none is suspected.
	idleSearchSteps = 5
	problemStuck    = "stuck schedules"
)

// startRelay has the bus relay a stream's due messages from now on.
func (c *conn) startRelay(stream string) {
	if _, started := c.delays.relaying.LoadOrStore(stream, true); !started {
		c.Relay(stream, bus.Spec{Name: relayPrefix + stream, Stream: delayedStream, Subject: delayedSubject(stream, dueToken)})
	}
}

// keepDelays looks for delayed messages that another process, or an earlier one, has stored.
// A user that may not look at their stream has none.
func (c *conn) keepDelays() {
	searches := map[string]*scheduleSearch{}
	for live := true; live; live = sleep(c.ctx, keepEvery) {
		err := c.try(c.ctx, tryLimit, c.lookAtDelayed)
		if _, forbidden := errors.AsType[*natsclient.Refusal](err); forbidden && !c.delays.exists.Load() {
			return
		}
		if err != nil {
			continue
		}
		suspect := c.delays.quotaSeen.Swap(false)
		for _, s := range c.Streams {
			if !c.hasDelays(s.Name) {
				continue
			}
			c.delays.relaying.Delete(s.Name) // so that a relay that has given up is replaced
			c.startRelay(s.Name)
			if searches[s.Name] == nil {
				searches[s.Name] = &scheduleSearch{conn: c, stream: s.Name}
			}
			searches[s.Name].advance(suspect)
		}
	}
	for _, search := range searches {
		search.report("")
	}
}

// hasDelays reports whether any process has delayed a message for the stream. Other programs in
// the account may have done so only for theirs.
func (c *conn) hasDelays(stream string) bool {
	if _, relaying := c.delays.relaying.Load(stream); relaying {
		return true
	}
	err := c.try(c.ctx, tryLimit, func(ctx context.Context, l *link) error {
		if _, err := consumerInfo(ctx, l, delayedStream, consumerName(relayPrefix+stream)); !gone(err) {
			return err
		}
		// A process that never reached the Workers phase, such as a command, has made no consumer.
		_, err := c.streams[delayedStream].firstFrom(ctx, l, delayedSubject(stream, ">"), 1)
		return err
	})
	return err == nil
}

// scheduleSearch finds the schedules that the server has given up on. One that fires at a quota
// is not tried again until the server restarts, and nothing tells of that. The search reads a few
// schedules on each round, and all of them after a write has met a quota or one was found stuck.
type scheduleSearch struct {
	conn   *conn
	stream string
	next   uint64 // the sequence to go on from
	// fullPasses is how many more times the end must be reached before the search slows down.
	fullPasses int
}

func (s *scheduleSearch) advance(suspect bool) {
	c := s.conn
	if suspect {
		s.fullPasses = 4 // the rest of this one, and enough rounds for stuckAfter to pass
	}
	began := time.Now()
	for step := 0; step < idleSearchSteps || s.fullPasses > 0 && time.Since(began) < keepEvery/2; step++ {
		var schedule *jetstream.RawStreamMsg
		err := c.try(c.ctx, tryLimit, func(ctx context.Context, l *link) (err error) {
			schedule, err = c.streams[delayedStream].firstFrom(ctx, l, delayedSubject(s.stream, waitingToken+"*"), max(s.next, 1))
			return err
		})
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			s.next, s.fullPasses = 0, max(s.fullPasses-1, 0)
			s.report("")
		}
		if err != nil {
			return
		}
		now, _ := c.delays.clock.at(time.Now())
		if now.Sub(dueTime(schedule.Header)) > stuckAfter && now.Sub(schedule.Time) > stuckAfter {
			s.fullPasses = max(s.fullPasses, 2)
			if err := s.storeAgain(schedule); err != nil {
				s.report("a delayed message is due, and waits for room on the broker: " + err.Error())
				return
			}
		}
		s.next = schedule.Sequence + 1
	}
}

// storeAgain has the server take a schedule up again, unless it has fired or been cancelled meanwhile.
func (s *scheduleSearch) storeAgain(schedule *jetstream.RawStreamMsg) error {
	ctx, cancel := context.WithTimeout(s.conn.ctx, tryLimit)
	defer cancel()
	msg := withHeader(&nats.Msg{Subject: schedule.Subject, Data: schedule.Data, Header: schedule.Header},
		jetstream.ExpectedLastSubjSeqHeader, strconv.FormatUint(schedule.Sequence, 10))
	for _, key := range []string{jetstream.MsgIDHeader, "Nats-Batch-Id", "Nats-Batch-Sequence", "Nats-Batch-Commit"} {
		msg.Header.Del(key)
	}
	_, err := s.conn.streams[delayedStream].appendAlone(ctx, msg)
	if errors.Is(err, bus.ErrExists) || temporary(err) {
		return nil
	}
	return err
}

func (s *scheduleSearch) report(problem string) {
	s.conn.Problem("stream "+s.stream, problemStuck, problem)
}
