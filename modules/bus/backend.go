package bus

import (
	"context"
	"iter"
	"time"

	"go.uber.org/zap"
)

// Backend carries messages for a [Bus]. The bus checks what it is given, and runs the
// handlers; a backend only moves and stores.
type Backend interface {
	// Durable reports whether Open returns a [Store].
	Durable() bool
	// Open begins one generation of the service "bus", and returns once the streams
	// exist. ctx ends when that generation is asked to stop.
	Open(ctx context.Context, setup Setup) (Conn, error)
}

// Setup is what a bus gives its backend.
type Setup struct {
	Streams []StreamConfig
	// Timeout returns the bound on any wait whose context has no deadline. A reload may change it.
	Timeout func() time.Duration
	Log     *zap.Logger
	// Warn logs that something, by name, was lost and has been made again, and keeps
	// the bus degraded for a while so that it is seen.
	Warn func(name, problem string)
	// Problem keeps the bus degraded with "name: text" until it is called again with the
	// same name and kind and no text.
	Problem func(name, kind, text string)
	// Missed says why stored messages will not reach a subscription's handler, and keeps
	// the bus degraded for a while. expired is how many of them MaxAge removed.
	Missed func(subscription string, expired int64, why string)
	// Disagree shows in the status how a subscription on the broker differs from what
	// this process declares, or a stream if subscription is empty. No text ends that.
	Disagree func(stream, subscription, text string)
	// Relay is for a [Delayer]. Unless it is attached already, it attaches the subscription
	// that gives a stream's due messages to Release. spec needs Name, Stream and Subject.
	Relay func(stream string, spec Spec)
}

// Conn is an open backend. It is safe for concurrent use, and keeps no reference to
// a message that it is given once the call has returned.
type Conn interface {
	// Publish sends m at most once.
	Publish(ctx context.Context, m Message) error
	// Request sends m with a ReplyTo, and returns the first answer.
	Request(ctx context.Context, m Message) (Message, error)
	// Subscribe returns once whatever is published next will be put in the inbox.
	// ctx bounds that, and has the values of the subscriber's generation.
	Subscribe(ctx context.Context, spec Spec, inbox *Inbox) (Feed, error)
	// Close fails the inboxes of the feeds still open.
	Close(ctx context.Context) error
}

// Store is the [Conn] of a durable backend.
type Store interface {
	Conn
	// Append returns once m is stored in the stream. It fails with [ErrExists] if m.IfFirst is
	// set and the subject has a message.
	Append(ctx context.Context, stream string, m Message) (Receipt, error)
	// DeadLetters lists a subscription's dead letters from a number on, oldest first. With an
	// empty name it lists those of all subscriptions to the declared streams.
	DeadLetters(ctx context.Context, subscription string, from uint64) iter.Seq2[DeadLetter, error]
	// CountDeadLetters counts them by subscription. It is called every few seconds, and may
	// be that far behind the work of other processes. The map becomes the caller's.
	CountDeadLetters(ctx context.Context) (map[string]int64, error)
	// DeadLetter reads one by its number.
	DeadLetter(ctx context.Context, number uint64) (letter DeadLetter, found bool, err error)
	// DropDeadLetter deletes one.
	DropDeadLetter(ctx context.Context, number uint64) error
	// SetPaused stops or resumes a subscription's deliveries to every process, and reports
	// whether the stream has that subscription.
	SetPaused(ctx context.Context, stream, subscription string, paused bool) (found bool, err error)
	// Forget deletes a subscription's position, if it has one.
	Forget(ctx context.Context, stream, subscription string) error
}

// Spec is a subscription, as its backend sees it.
type Spec struct {
	Name    string
	Subject string
	Group   string

	// Stream is set for a durable subscription, and the rest apply only then.
	Stream      string
	Concurrency int
	Prefetch    int
	AckWait     time.Duration
	InOrder     bool
	// OrderBy asks for an [OrderedFeed]. It is not set with InOrder, which implies it.
	OrderBy bool
	// Reopened says that this process has had the subscription open before, so its
	// position should exist.
	Reopened bool
}

// Feed is the backend's end of an open subscription. The bus calls Stop and then
// Close, once each.
type Feed interface {
	// Lag is the number of a durable subscription's messages that are yet to be
	// handled, as last known. It only reads memory.
	Lag() int64
	// Paused reports whether the broker has paused it, as last known. It only reads memory.
	Paused() bool
	// Stop returns when nothing more will be put in the inbox, and every [Claim] that
	// has not begun is handed back. Handlers may still be running.
	Stop(ctx context.Context)
	// Close follows the last handler, and confirms the acknowledgements.
	Close(ctx context.Context) error
}

// Claim is a feed's hold on a durable message, which it keeps from redelivery. After
// Begin, the bus ends it with Ack or Retry.
type Claim interface {
	// Begin reports whether the handler may run: not if the message was handed back.
	Begin() bool
	// Tries returns what was last recorded for the message, by any process.
	Tries(ctx context.Context) (Tries, error)
	// Record stores the tries, for the message's later deliveries.
	Record(ctx context.Context, tries Tries) error
	// Ack marks the message as handled, and drops its record.
	Ack(ctx context.Context) error
	// Retry has the message delivered again after the delay.
	Retry(ctx context.Context, delay time.Duration) error
	// StoreDeadLetter stores the message, as it was received, as a dead letter.
	StoreDeadLetter(ctx context.Context, cause string) error
	// Backlog counts, as last known, the subscription's messages that the broker could
	// deliver for the first time, and those that it has delivered and are not acknowledged.
	Backlog() (undelivered, unacknowledged int)
}

// Tries is the record that decides when a durable message becomes a dead letter. A count of
// its deliveries would also include the stops, outages and crashes that were not its fault.
type Tries struct {
	Failed     int // calls of the handler that failed, outside any outage or stop
	Unfinished int // the latest calls, in a row, that were not seen to return
	// Lasted is the longest that a process can have lived after it took up the message,
	// among those that died with it. It is zero if that was never measured.
	Lasted time.Duration
}
