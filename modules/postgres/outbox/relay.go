package outbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
)

const (
	maxRows  = 1000
	maxBytes = 4 << 20
	// A round begins at least minRoundGap after the one before, or busyRoundGap if that had busyRows.
	// Commits then share rounds and batches, so the relay takes little of the database from the writers.
	minRoundGap  = 5 * time.Millisecond
	busyRoundGap = 15 * time.Millisecond
	busyRows     = 8
	// publishLimit is how long a round may publish for. It keeps what was stored by then.
	publishLimit = 5 * time.Second
	// roundLimit also covers the wait for other replicas' rounds.
	roundLimit = time.Minute
	// flushLimit is how long a stop goes on relaying. Other replicas, or the next start, do the rest.
	flushLimit = 2 * time.Second
	// logEvery spaces the warnings, since a full stream that is being read pauses the relay many times a second.
	logEvery = 10 * time.Second
)

var pauseBackoff = lifecycle.Policy{Initial: 50 * time.Millisecond, Max: time.Second}

// beginRound takes the lock, which belongs to the transaction, and so works through a pooler.
//   - The server ends the session of a relay that has frozen while it holds the lock.
//   - The commit need not wait for the disk: a delete that is lost only sends a duplicate.
//   - The table's statistics say that it is empty, so after an outage the planner would sort the
//     whole backlog in each round.
const beginRound = `BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL idle_in_transaction_session_timeout = '15s';
SET LOCAL synchronous_commit = off;
SET LOCAL enable_seqscan = off;
SELECT pg_advisory_xact_lock(1801807212, 'keelson_outbox'::regclass::oid::int)`

// readOldest reads up to $1 rows, and stops once it has $2 bytes of data. It gives what is left
// of each delay, and puts the delayed rows last, so that they do not split the batch of the others.
const readOldest = `SELECT position, id, subject, header, data,
	CASE WHEN delay > '0' THEN greatest(created_at + delay - clock_timestamp(), '1 ms') ELSE '0' END
FROM (
	SELECT *, sum(octet_length(data)) OVER (ORDER BY position ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before
	FROM (SELECT * FROM keelson_outbox ORDER BY position LIMIT $1) AS oldest
) AS sized WHERE coalesce(before, 0) < $2 ORDER BY delay > '0', position`

const moveAside = `WITH moved AS (DELETE FROM keelson_outbox WHERE position = $1 RETURNING *)
INSERT INTO keelson_outbox_set_aside (position, created_at, id, subject, header, data, delay, reason)
SELECT position, created_at, id, subject, header, data, delay, $2 FROM moved`

// relay is one generation of the service "outbox".
type relay struct {
	*Outbox
	failures      int // rounds in a row
	pauseLoggedAt time.Time
	pauseLogged   bool // the log's latest word is that the relay has paused

	// undeclared is the row, if any, that has been refused since that time for having no stream.
	undeclared      int64
	undeclaredSince time.Time
}

// Run is the service "outbox". It is up at once, and an outage of the database or the broker
// only pauses it. Its stop relays what is left, for a short while.
func (o *Outbox) Run(ctx context.Context, ready func()) error {
	work, endWork := context.WithCancel(lifecycle.StopContext(ctx))
	defer endWork()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(flushLimit, endWork) })()
	ready()

	r := &relay{Outbox: o}
	for {
		stopping, began, before := ctx.Err() != nil, time.Now(), o.relayed.Load()
		more, err := r.round(work)
		if stopping && !more || ctx.Err() != nil && err != nil {
			return nil
		}
		r.noteResult(err)
		switch {
		case err != nil:
			wait(ctx, pauseBackoff.Delay(r.failures), nil)
		case !more:
			wait(ctx, o.config.Current().PollInterval, o.committed)
			gap := minRoundGap
			if o.relayed.Load()-before >= busyRows {
				gap = busyRoundGap
			}
			wait(ctx, gap-time.Since(began), nil)
		}
	}
}

// wait returns after d, or sooner if ctx ends or wake delivers.
func wait(ctx context.Context, d time.Duration, wake <-chan struct{}) {
	select {
	case <-time.After(d):
	case <-wake:
	case <-ctx.Done():
	}
}

func (r *relay) noteResult(err error) {
	wasPaused := r.failures > 0
	if err == nil {
		r.failures = 0
		r.paused.Store(nil)
	} else {
		r.failures++
		r.paused.Store(&err)
	}
	if wasPaused == (err != nil) {
		return
	}
	notify(r.recheck)
	switch {
	case err != nil && time.Since(r.pauseLoggedAt) >= logEvery:
		r.log.Warn("the relay has paused", zap.Error(err))
		r.pauseLoggedAt, r.pauseLogged = time.Now(), true
	case err == nil && r.pauseLogged:
		r.log.Info("the relay has resumed")
		r.pauseLogged = false
	}
}

// round publishes the oldest rows, and reports whether the next round should follow at once.
func (r *relay) round(ctx context.Context) (more bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, roundLimit)
	defer cancel()
	limit := maxRows
	if r.failures > 0 { // one row is enough to learn whether the trouble is over
		limit = 1
	}
	var refusal error
	var stored int
	err = r.db.TxWith(ctx, pgx.TxOptions{BeginQuery: beginRound}, func(tx pgx.Tx) error {
		positions, messages, err := read(ctx, tx, limit)
		if err != nil || len(messages) == 0 {
			return err
		}
		publishing, cancel := context.WithTimeout(ctx, publishLimit)
		defer cancel()
		stored, refusal = r.bus.PublishPrepared(publishing, messages)
		more = len(messages) == limit || dataSize(messages) >= maxBytes
		if stored > 0 {
			if _, err := tx.Exec(ctx, "DELETE FROM keelson_outbox WHERE position = ANY($1)", positions[:stored]); err != nil {
				return err
			}
		}
		switch {
		case refusal == nil:
		case r.isFinal(positions[stored], refusal):
			err = r.setAside(ctx, tx, positions[stored], messages[stored], refusal)
			more, refusal = true, nil
		case stored > 0 && publishing.Err() != nil: // the broker is only slow
			more, refusal = true, nil
		default:
			refusal = fmt.Errorf("message %q: %w", messages[stored].ID, refusal)
		}
		return err
	})
	if err != nil {
		return false, err
	}
	r.relayed.Add(int64(stored))
	return more && refusal == nil, refusal
}

func read(ctx context.Context, tx pgx.Tx, limit int) (positions []int64, messages []bus.Message, err error) {
	var position int64
	var m bus.Message
	var header []byte
	rows, _ := tx.Query(ctx, readOldest, limit, maxBytes) // the rows report its error
	_, err = pgx.ForEachRow(rows, []any{&position, &m.ID, &m.Subject, &header, &m.Data, &m.Delay}, func() error {
		if err := json.Unmarshal(header, &m.Header); err != nil {
			return fmt.Errorf("the header of row %d of keelson_outbox: %w", position, err)
		}
		positions, messages = append(positions, position), append(messages, m)
		m = bus.Message{}
		return nil
	})
	return positions, messages, err
}

func dataSize(messages []bus.Message) (size int) {
	for _, m := range messages {
		size += m.Size()
	}
	return size
}

// isFinal reports whether no later try could store the row. A row that has no stream here may
// come from another program or a newer version, whose own relay is given time to send it.
func (r *relay) isFinal(position int64, refusal error) bool {
	if !errors.Is(refusal, bus.ErrNoStream) {
		r.undeclared = 0
		return errors.Is(refusal, bus.ErrTooLarge) || errors.Is(refusal, bus.ErrInvalid) || errors.Is(refusal, errors.ErrUnsupported)
	}
	if r.undeclared != position {
		r.undeclared, r.undeclaredSince = position, time.Now()
	}
	return time.Since(r.undeclaredSince) >= r.config.Current().SetAsideAfter
}

func (r *relay) setAside(ctx context.Context, tx pgx.Tx, position int64, m bus.Message, refusal error) error {
	if _, err := tx.Exec(ctx, moveAside, position, strings.ToValidUTF8(refusal.Error(), "?")); err != nil {
		return err
	}
	r.log.Error("set a message aside", zap.String("id", m.ID), zap.String("subject", m.Subject), zap.Error(refusal))
	return nil
}

func notify(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}
