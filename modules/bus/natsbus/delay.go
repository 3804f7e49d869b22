package natsbus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"

	"github.com/keelson/keelson/modules/bus"
)

// A delayed message is a schedule of the server's. A schedule can only publish to its own stream,
// which must be one that discards old messages, so all of them are kept in delayedStream, which
// has no limits. When one fires, the server moves it to the subject of due messages there. The
// bus's relay subscribes to that, and calls Release.
//
// The stream is created by the first delayed publish. delaywatch.go finds it from other replicas.
const (
	// scheduleLead is how early a schedule is set. The server looks at them only every 250 ms,
	// and Release waits out whatever is left.
	scheduleLead = 100 * time.Millisecond
	// firingRoom is more than the server adds to the headers of a schedule that fires.
	firingRoom = 512
	// schedulesAPILevel is that of nats-server 2.12.
	schedulesAPILevel = 2
)

// delays is what a process knows about delayed messages.
type delays struct {
	clock    brokerClock
	exists   atomic.Bool  // the stream has been seen
	relaying sync.Map     // the names of the declared streams that have a relay
	underWay atomic.Int64 // the bytes of the delayed publishes in progress
	// storedLate is when a publish last ended so late that a [stuckSearch] may have passed its time.
	storedLate atomic.Pointer[time.Time]
	storedIDs  sync.Map // a *storedIDs for each subject that has overdue messages
}

func dueTime(header nats.Header) time.Time {
	due, _ := time.Parse(time.RFC3339Nano, header.Get(headerDue)) // without one it is due at once
	return due
}

func (c *conn) AppendLater(ctx context.Context, stream string, m bus.Message) (bus.Receipt, error) {
	called := time.Now()
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	if err := c.needDelayed(ctx); err != nil {
		return bus.Receipt{}, err
	}
	c.startRelay(stream)

	_, now := c.delays.clock.at(called)
	due := now.Add(m.Delay).UTC()
	name := nameSchedule(stream, m.Subject, m.ID)
	msg := withHeader(&nats.Msg{Subject: name.subject(due), Data: m.Data, Header: nats.Header(m.Header)},
		headerSubject, m.Subject, headerID, m.ID, headerDue, due.Format(time.RFC3339Nano),
		"Nats-Schedule", "@at "+due.Add(-scheduleLead).Format(time.RFC3339Nano), "Nats-Schedule-Target", delayedSubject(stream, dueToken),
		// The condition finds a duplicate for as long as the first waits, and not after it is cancelled.
		jetstream.ExpectedLastSubjSeqHeader, "0", jetstream.ExpectedLastSubjSeqSubjHeader, name.filter(), jetstream.MsgIDHeader, nuid.Next())
	size := payloadSize(msg)
	underWay := c.delays.underWay.Add(size + firingRoom)
	defer c.delays.underWay.Add(-size - firingRoom)
	if err := cmp.Or(c.checkFitsWhenDue(stream, m, size), c.checkNothingIsDiscarded(ctx, underWay)); err != nil {
		return bus.Receipt{}, err
	}
	receipt, err := c.streams[delayedStream].append(ctx, msg, size)
	if time.Since(called) > m.Delay+stuckAfter/2 {
		c.delays.storedLate.Store(new(time.Now()))
	}
	switch {
	case errors.Is(err, bus.ErrExists):
		return bus.Receipt{Stream: stream, Duplicate: true}, nil
	case err != nil:
		return bus.Receipt{}, err
	}
	return bus.Receipt{Stream: stream, Duplicate: receipt.Duplicate}, nil
}

// needDelayed makes the stream exist, or says why this broker cannot delay.
func (c *conn) needDelayed(ctx context.Context) error {
	if c.delays.exists.Load() {
		return nil
	}
	return classify(c.call(ctx, c.establishDelayed))
}

func (c *conn) establishDelayed(ctx context.Context, l *link) error {
	account, err := accountInfo(ctx, l)
	if err != nil {
		return err
	}
	if account.API.Level < schedulesAPILevel {
		return fmt.Errorf("a delay needs nats-server 2.12, and this is %s: %w", l.NATS.ConnectedServerVersion(), errors.ErrUnsupported)
	}
	if _, err := c.streams[delayedStream].findOrCreate(ctx, l); err != nil {
		return fmt.Errorf("stream %s: %w", delayedStream, err)
	}
	return c.lookAtDelayed(ctx, l)
}

// lookAtDelayed reads the stream's state, and with it the broker's time.
func (c *conn) lookAtDelayed(ctx context.Context, l *link) error {
	asked := time.Now()
	info, err := c.streams[delayedStream].lookUp(ctx, l)
	if err != nil {
		return err
	}
	c.delays.clock.note(info.TimeStamp, asked, time.Now())
	c.delays.exists.Store(true)
	return nil
}

// checkFitsWhenDue refuses now what would be refused for its size when nobody is left to tell.
func (c *conn) checkFitsWhenDue(stream string, m bus.Message, scheduleSize int64) error {
	limit := int64(c.streams[stream].latest.Load().Config.MaxMsgSize)
	if size := payloadSize(encode(m)); limit > 0 && size > limit {
		return fmt.Errorf("%w: %d bytes with its headers, and stream %s takes %d", bus.ErrTooLarge, size, stream, limit)
	}
	if headers := scheduleSize - int64(len(m.Data)); headers+firingRoom > math.MaxUint16 {
		return fmt.Errorf("%w: its headers leave no room for those of a delay", bus.ErrTooLarge)
	}
	return nil
}

// checkNothingIsDiscarded does for the stream what its discard policy cannot. An account may
// require it to have a size, at which the server would drop the oldest delayed messages.
func (c *conn) checkNothingIsDiscarded(ctx context.Context, underWay int64) error {
	s := c.streams[delayedStream]
	config := s.latest.Load().Config
	if !config.AllowMsgSchedules || config.MaxAge > 0 || config.MaxMsgs > 0 {
		return fmt.Errorf("stream %s must allow schedules, and have no limit on age or messages: %w", delayedStream, errors.ErrUnsupported)
	}
	if config.MaxBytes <= 0 {
		return nil
	}
	if err := c.call(ctx, c.lookAtDelayed); err != nil {
		return classify(err)
	}
	// The other half is for what other replicas are storing at this moment.
	if int64(s.latest.Load().State.Bytes)+underWay > config.MaxBytes/2 {
		return fmt.Errorf("stream %s is %w: delayed messages may take half of its %d bytes", delayedStream, bus.ErrFull, config.MaxBytes)
	}
	return nil
}

func (c *conn) CancelDelayed(ctx context.Context, stream, subject, id string) (found bool, err error) {
	if !c.delays.exists.Load() {
		if err := c.call(ctx, c.lookAtDelayed); gone(err) {
			return false, nil
		} else if err != nil {
			return false, classify(err)
		}
	}
	schedule, err := c.readLast(ctx, delayedStream, nameSchedule(stream, subject, id).filter())
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return false, nil
	} else if err != nil {
		return false, classify(err)
	}
	mayHaveFired := func() bool {
		_, now := c.delays.clock.at(time.Now())
		return !now.Before(dueTime(schedule.Header).Add(-scheduleLead))
	}
	if mayHaveFired() {
		return false, nil
	}
	if err := c.ensureDeleted(ctx, delayedStream, schedule.Sequence); err != nil {
		return false, classify(err)
	}
	if mayHaveFired() {
		return false, errors.New("it came due while it was being cancelled, and may or may not be delivered")
	}
	return true, nil
}

func (c *conn) Release(ctx context.Context, stream string, due bus.Message) error {
	now, _ := c.delays.clock.at(time.Now())
	dueAt := dueTime(nats.Header(due.Header))
	if early := dueAt.Sub(now); early > 0 && !sleep(ctx, early) {
		return ctx.Err()
	}
	m := bus.Message{Subject: due.Header.Get(headerSubject), ID: due.Header.Get(headerID), Data: due.Data, Header: due.Header}
	if !covered(c.streams[stream].Subjects, m.Subject) {
		return fmt.Errorf("this version does not declare its subject %q", m.Subject)
	}
	// Where the broker refuses the search, a second copy is better than none.
	if stored, err := c.isStoredAlready(ctx, stream, m, dueAt); stored || temporary(err) || errors.Is(err, errUnreadable) {
		return classify(err)
	}
	maps.DeleteFunc(m.Header, func(key string, _ []string) bool { return bus.Reserved(key) })
	_, err := c.Append(ctx, stream, m)
	return err
}
