package bus

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus/internal/subjects"
)

// DeadLetter is a durable message on which a subscription gave up.
type DeadLetter struct {
	Message             // as it was last delivered
	Number       uint64 // its place among the dead letters
	Subscription string
	Cause        string // the text of the handler's last error
	Time         time.Time
}

// DeadLetters lists the dead letters of a subscription, attached or not, oldest first.
// With an empty name it lists those of every subscription. An error ends the list.
func (b *Bus) DeadLetters(ctx context.Context, subscription string) iter.Seq2[DeadLetter, error] {
	return b.deadLettersFrom(ctx, subscription, 1)
}

func (b *Bus) deadLettersFrom(ctx context.Context, subscription string, from uint64) iter.Seq2[DeadLetter, error] {
	return func(yield func(DeadLetter, error) bool) {
		// The caller's loop may be slow, so it must not hold a lease, which would delay the bus's stop.
		var store Store
		if err := b.withStore(ctx, func(s Store) error { store = s; return nil }); err != nil {
			yield(DeadLetter{}, fmt.Errorf("bus: listing dead letters: %w", err))
			return
		}
		if len(b.streams) == 0 {
			return
		}
		for letter, err := range store.DeadLetters(ctx, subscription, from) {
			if err != nil {
				yield(DeadLetter{}, fmt.Errorf("bus: listing dead letters: %w", err))
				return
			}
			letter.hideReserved()
			if !yield(letter, nil) {
				return
			}
		}
	}
}

// Replay gives a dead letter to the handler of its subscription, and to no other. That
// must be open in this process. If the handler succeeds the letter is deleted; if not,
// it stays, and Replay returns the handler's error.
//
// With InOrder or OrderBy, it first waits until no other process is running a handler of the
// subscription, within ctx or else bus.timeout.
//
// Nothing runs for a letter that is gone, because it was replayed or dropped already, and the
// error wraps lifecycle.ErrNotFound. For one that this process is replaying at the moment, it
// wraps lifecycle.ErrDuplicate.
func (b *Bus) Replay(ctx context.Context, letter DeadLetter) error {
	failure := func(err error) error {
		return withName(letter.Subscription, fmt.Errorf("replaying dead letter %d: %w", letter.Number, err))
	}
	if _, busy := b.replaying.LoadOrStore(letter.Number, true); busy {
		return failure(errBeingReplayed)
	}
	defer b.replaying.Delete(letter.Number)
	if _, err := b.stillStored(ctx, letter); err != nil {
		return failure(err)
	}
	if err := b.handleAgain(ctx, letter); err != nil {
		return failure(err)
	}
	return b.DropDeadLetter(ctx, letter)
}

type replayKey struct{}

// IsReplay reports whether ctx is that of a handler that was given a dead letter by [Bus.Replay].
// A handler that drops messages older than its latest can so tell one that an operator asked for.
func IsReplay(ctx context.Context) bool { return ctx.Value(replayKey{}) != nil }

var (
	errLetterGone    = fmt.Errorf("it was replayed or dropped already: %w", lifecycle.ErrNotFound)
	errBeingReplayed = fmt.Errorf("it is being replayed already: %w", lifecycle.ErrDuplicate)
)

// storedLetter reads the letter with this number, or fails with errLetterGone.
func (b *Bus) storedLetter(ctx context.Context, number uint64) (letter DeadLetter, err error) {
	err = b.withStore(ctx, func(s Store) (err error) {
		found := false
		if len(b.streams) > 0 {
			letter, found, err = s.DeadLetter(ctx, number)
		}
		if err == nil && !found {
			return errLetterGone
		}
		return err
	})
	letter.hideReserved()
	return letter, err
}

// stillStored is storedLetter for a letter that was read earlier. Numbers begin again if the
// stream of dead letters is deleted, so it compares the time too.
func (b *Bus) stillStored(ctx context.Context, letter DeadLetter) (DeadLetter, error) {
	stored, err := b.storedLetter(ctx, letter.Number)
	if err == nil && !letter.Time.IsZero() && !letter.Time.Equal(stored.Time) {
		return stored, errLetterGone
	}
	return stored, err
}

func (b *Bus) handleAgain(ctx context.Context, letter DeadLetter) error {
	s := b.table.find(letter.Subscription)
	if s == nil {
		return errNoSubscription
	}
	// During a rollout, another version may have made the letter under a wider subject.
	if !subjects.Covers(s.Subject, letter.Subject) {
		return invalid("subject", letter.Subject, fmt.Errorf("this process subscribes only to %q", s.Subject))
	}
	g := s.current.Load()
	if g == nil {
		return fmt.Errorf("it is not open: %w", lifecycle.ErrUnavailable)
	}
	if generationOf(ctx) == g {
		return errors.New("a handler cannot wait for its own subscription")
	}
	m, waiting := letter.Message, &replay{caller: ctx, result: make(chan error, 1)}
	m.Attempt++
	m.Data, m.Header = bytes.Clone(m.Data), m.Header.Clone()
	endExclusion := func() {}
	if feed, ok := g.feed.(ExclusiveFeed); ok {
		var err error
		endExclusion, err = feed.Exclude(ctx)
		if err != nil {
			return err
		}
	}
	g.inbox.enqueue(&delivery{Message: m, replay: waiting})
	// The other processes stay excluded until the handler returns, even if the caller does not wait.
	result := make(chan error, 1)
	go func() {
		err := waiting.await(g)
		endExclusion()
		result <- err
	}()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// DropDeadLetter deletes a dead letter without handling it. One that is gone already is no error.
func (b *Bus) DropDeadLetter(ctx context.Context, letter DeadLetter) error {
	stored, err := b.stillStored(ctx, letter)
	if errors.Is(err, errLetterGone) {
		return nil
	}
	if err == nil {
		err = b.withStore(ctx, func(s Store) error { return s.DropDeadLetter(ctx, letter.Number) })
	}
	if err != nil {
		return fmt.Errorf("bus: deleting dead letter %d: %w", letter.Number, err)
	}
	b.countLetter(stored.Subscription, -1)
	return nil
}

// withStore waits for the bus to be up within ctx, or else bus.timeout.
func (b *Bus) withStore(ctx context.Context, f func(Store) error) error {
	ctx, cancel := b.bounded(ctx)
	defer cancel()
	return b.conn.Use(ctx, func(conn Conn) error {
		store, ok := conn.(Store)
		if !ok {
			return fmt.Errorf("the backend stores nothing: %w", errors.ErrUnsupported)
		}
		return f(store)
	})
}

// replay is a call of Replay that waits for its handler.
type replay struct {
	caller context.Context
	result chan error
}

var errReplayStopped = fmt.Errorf("it has %w", lifecycle.ErrStopped)

func (r *replay) await(g *generation) error {
	select {
	case err := <-r.result:
		return err
	case <-g.handlerCtx.Done():
		if len(r.result) > 0 {
			return <-r.result
		}
		return errReplayStopped
	}
}
