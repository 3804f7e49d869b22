package natsbus

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/keelson/keelson/modules/natsclient"
)

const (
	// stuckAfter is how long after its time a schedule that is still there counts as stuck.
	stuckAfter = 2 * time.Second
	// searchAllEvery is how often the search begins again from the earliest time. That finds a
	// schedule that was stored after the search had passed its time, by a process that has ended since.
	searchAllEvery = 5 * time.Minute
	// storeAgainAtOnce is how many stuck schedules are read and stored at a time.
	storeAgainAtOnce = 16

	problemStuck = "stuck schedules"
)

// stuckSearch finds the schedules that the server has given up on. One that fires at a quota is
// not tried again until the server restarts, and nothing tells of that. So each round asks
// whether any schedule is left of the ticks that have passed since the last.
type stuckSearch struct {
	conn    *conn
	stream  string
	from    int64 // no schedule is left of an earlier tick
	beganAt time.Time
}

// advance makes one round, and says in health if the broker refuses what it finds.
func (s *stuckSearch) advance() {
	switch err := s.search(); {
	case err == nil:
		s.report("")
	case !temporary(err) && s.conn.ctx.Err() == nil:
		s.report("a delayed message is due, and waits for room on the broker: " + err.Error())
	}
}

func (s *stuckSearch) search() error {
	info := s.conn.streams[delayedStream].latest.Load()
	until := tickOf(info.TimeStamp.Add(-stuckAfter))
	late := s.conn.delays.storedLate.Load()
	if time.Since(s.beganAt) > searchAllEvery || late != nil && late.After(s.beganAt) {
		s.from, s.beganAt = 0, time.Now()
	}
	if info.State.Msgs == 0 {
		s.from = until
	}
	found := false
	for period, end := range periods(s.from, until) {
		last, err := s.last(periodFilter(s.stream, "*", period))
		if err != nil {
			return err
		}
		if last == nil {
			if !found {
				s.from = end
			}
			continue
		}
		// The server fires schedules in turn, and may only be behind. Once it has fired one that
		// was stored just now, it has given up on all that are left.
		if !found {
			found = true
			if fired, err := s.fireAgain(last); !fired {
				return err
			}
		}
		if err := s.storeAllAgain(period); err != nil {
			return err
		}
	}
	return nil
}

// last returns nil if no schedule matches. A read that fails in that way is repeated by a later search.
func (s *stuckSearch) last(filter string) (schedule *jetstream.RawStreamMsg, err error) {
	err = s.conn.callToRead(s.conn.ctx, delayedStream, func(ctx context.Context, l *link) (err error) {
		schedule, err = s.conn.streams[delayedStream].get(ctx, l, func(ctx context.Context, handle jetstream.Stream) (*jetstream.RawStreamMsg, error) {
			return handle.GetLastMsgForSubject(ctx, filter)
		})
		return err
	})
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return nil, nil
	}
	return schedule, err
}

// fireAgain stores a schedule again, and reports whether the server soon fires it.
func (s *stuckSearch) fireAgain(schedule *jetstream.RawStreamMsg) (fired bool, err error) {
	err = s.storeAgain(schedule)
	for began := time.Now(); err == nil && schedule != nil && time.Since(began) < keepEvery && sleep(s.conn.ctx, scheduleLead); {
		schedule, err = s.last(schedule.Subject)
	}
	return err == nil && schedule == nil, err
}

// storeAllAgain lists a period's schedules in parts, so that no answer is large.
func (s *stuckSearch) storeAllAgain(period string) error {
	for part := range digestParts {
		var state jetstream.StreamState
		err := s.conn.call(s.conn.ctx, func(ctx context.Context, l *link) (err error) {
			filter := periodFilter(s.stream, fmt.Sprintf("%02x", part), period)
			state, err = s.conn.streams[delayedStream].state(ctx, l, jetstream.WithSubjectFilter(filter))
			return err
		})
		if err != nil {
			return err
		}
		stores, ctx := errgroup.WithContext(s.conn.ctx)
		stores.SetLimit(storeAgainAtOnce)
		for subject := range state.Subjects {
			if ctx.Err() != nil {
				break
			}
			stores.Go(func() error {
				schedule, err := s.last(subject)
				if err != nil || schedule == nil {
					return err
				}
				return s.storeAgain(schedule)
			})
		}
		if err := stores.Wait(); err != nil {
			return err
		}
	}
	return nil
}

// storeAgain has the server take a schedule up again, unless it has fired, or another replica has just done so.
func (s *stuckSearch) storeAgain(schedule *jetstream.RawStreamMsg) error {
	if _, now := s.conn.delays.clock.at(time.Now()); now.Sub(schedule.Time) < stuckAfter {
		return nil
	}
	msg := withHeader(&nats.Msg{Subject: schedule.Subject, Data: schedule.Data, Header: schedule.Header},
		jetstream.ExpectedLastSubjSeqHeader, strconv.FormatUint(schedule.Sequence, 10))
	for _, key := range []string{jetstream.MsgIDHeader, "Nats-Batch-Id", "Nats-Batch-Sequence", "Nats-Batch-Commit"} {
		msg.Header.Del(key)
	}
	_, _, err := s.conn.streams[delayedStream].tryAppend(s.conn.ctx, publishAlone, msg, false, tryLimit)
	if natsclient.IsSequenceConflict(err) {
		return nil
	}
	return err
}

func (s *stuckSearch) report(problem string) {
	s.conn.Problem("stream "+s.stream, problemStuck, problem)
}
