package bus

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

// maxDelay keeps due times before the year 2262. A broker counts them in nanoseconds since 1970,
// and takes a later one as past.
const maxDelay = 100 * 365 * 24 * time.Hour

// WithDelay sets [Message.Delay]. The message is stored at once, apart from its stream, and
// enters that when the delay is over. [Bus.CancelDelayed] takes it back by its id.
//
// Where the backend, the broker or the subject cannot delay, the publish fails with
// errors.ErrUnsupported.
func WithDelay(d time.Duration) PublishOption {
	return func(m Message) Message {
		m.Delay = d
		return m
	}
}

// Delayer is a [Store] that can delay messages. It keeps them in a stream of its own, and asks
// through [Setup.Relay] for a subscription to those that are due.
type Delayer interface {
	// AppendLater returns once m, which has an ID and a Delay, is stored for the stream.
	AppendLater(ctx context.Context, stream string, m Message) (Receipt, error)
	// CancelDelayed deletes a message that is not due yet, and reports whether there was one.
	CancelDelayed(ctx context.Context, stream, subject, id string) (found bool, err error)
	// Release is the handler of the relay's subscription, and gets reserved headers too. It
	// stores the message in the stream that it was published to.
	Release(ctx context.Context, stream string, due Message) error
}

// CancelDelayed takes back the message that was published to subject [WithID] and [WithDelay].
// After nil it is never delivered, and its id can be used again. If no such message waits,
// perhaps because it is due already, the error wraps lifecycle.ErrNotFound.
func (b *Bus) CancelDelayed(ctx context.Context, subject, id string) error {
	err := (&Message{Subject: subject, ID: id}).check()
	if err == nil {
		err = b.conn.Use(ctx, func(conn Conn) error {
			delayer, stream, err := b.delayerFor(conn, subject)
			if err != nil {
				return err
			}
			found, err := delayer.CancelDelayed(ctx, stream, subject, id)
			if err == nil && !found {
				return fmt.Errorf("it is not waiting: %w", lifecycle.ErrNotFound)
			}
			return err
		})
	}
	if err != nil {
		return fmt.Errorf("bus: cancelling message %.80q to %.80q: %w", id, subject, err)
	}
	return nil
}

func (b *Bus) delayerFor(conn Conn, subject string) (delayer Delayer, stream string, err error) {
	delayer, ok := conn.(Delayer)
	if !ok {
		return nil, "", fmt.Errorf("a delay needs a backend that stores messages, such as natsbus: %w", errors.ErrUnsupported)
	}
	stream = b.streams.covering(subject)
	if stream == "" {
		return nil, "", fmt.Errorf("a delay needs a stream, declared with bus.Stream, that has the subject: %w", errors.ErrUnsupported)
	}
	return delayer, stream, nil
}

func (b *Bus) appendLater(ctx context.Context, conn Conn, m Message) (Receipt, error) {
	delayer, stream, err := b.delayerFor(conn, m.Subject)
	if err != nil {
		return Receipt{}, err
	}
	if m.ID == "" { // without one, a relay that dies just after storing it would store it twice
		m.ID = rand.Text()
	}
	return delayer.AppendLater(ctx, stream, m)
}

const (
	problemRelay = "relay"
	// relayProblemLasts outlasts the wait between two tries.
	relayProblemLasts = 5 * time.Second
)

// relay is [Setup.Relay]. As an ordinary durable subscription, the relay is shared among the
// replicas, outlasts outages, and shows its lag in the status.
func (b *Bus) relay(stream string, spec Spec) {
	if s := b.table.find(spec.Name); s != nil && !s.gaveUp() {
		return
	}
	spec.Concurrency, spec.AckWait = 256, 5*time.Second
	o := options{
		Spec:    spec,
		retry:   lifecycle.Policy{Initial: 100 * time.Millisecond, Max: time.Second, Limit: -1},
		restart: defaultRestart(), builtIn: true,
	}
	o.setDefaults()
	release := func(ctx context.Context, due Message) error {
		err := b.conn.Use(ctx, func(conn Conn) error {
			delayer, _ := conn.(Delayer) // only a Delayer asks for a relay
			return delayer.Release(ctx, stream, due)
		})
		if err != nil && ctx.Err() == nil && !errors.Is(err, lifecycle.ErrUnavailable) {
			text := "a delayed message is due, and is retried because it cannot be stored: " + errorText(err)
			b.warnings.problems.set(reasonKey{spec.Name, problemRelay}, text, relayProblemLasts)
		}
		return err
	}
	// It can fail only because another call was first, or because the program is stopping.
	_, _ = b.attach(&subscription{options: o, bus: b, handler: HandlerFunc(release), supervised: true})
}
