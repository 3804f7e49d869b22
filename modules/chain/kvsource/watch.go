package kvsource

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/natsclient"
)

const (
	// A watch that has been quiet for checkEvery asks the broker whether it still
	// exists, and is lost unless it is told so within checkTimeout. Quiet or not, it
	// looks that often for keys that have vanished.
	checkEvery   = time.Second
	checkTimeout = 3 * time.Second

	prefetch      = 256
	prefetchBytes = 8 << 20
)

var (
	errEnded = errors.New("the watch ended")
	errGap   = errors.New("the broker sent entries that did not arrive")
)

// watch reads the bucket through a consumer of its own. The client library's watcher
// cannot serve: it hides the loss of its consumer, and resumes a bucket that has been
// made anew at the old one's revision.
type watch struct {
	consumer jetstream.Consumer
	keys     *keys
	feed     *chain.Feed[Entry]
	swept    bool
	received uint64
	sent     uint64 // by the broker, as of the latest check
}

// watch is one sweep and what follows it. It returns nil when another is wanted.
func (s *Source) watch(ctx context.Context, conn *natsclient.Conn, feed *chain.Feed[Entry]) error {
	stream, err := conn.JetStream.Stream(ctx, s.streamName())
	if err != nil {
		return err
	}
	// The filter leaves the bucket's name open, because a mirror has its origin's subjects.
	known := &keys{stream: stream, filter: "$KV.*." + s.config.Keys, all: s.config.Keys == ">", seen: map[string]bool{}}
	expiry := cmp.Or(stream.CachedInfo().Config.ConsumerLimits.InactiveThreshold, time.Minute)
	known.awaited, err = known.list(ctx)
	if err != nil {
		return err
	}
	consumer, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
		FilterSubject:     known.filter,
		DeliverPolicy:     jetstream.DeliverLastPerSubjectPolicy,
		AckPolicy:         jetstream.AckNonePolicy,
		MemoryStorage:     true,
		Replicas:          1,
		InactiveThreshold: min(expiry, time.Minute),
	})
	if err != nil {
		return err
	}
	w := &watch{consumer: consumer, keys: known, feed: feed}
	err = w.follow(ctx, max(prefetchBytes, 2*int(conn.NATS.MaxPayload())))

	// The consumer of a watch that failed is left to expire, because waiting for a broker
	// that may be gone would delay the report of the failure.
	if err == nil || errors.Is(err, context.Canceled) && !errors.Is(context.Cause(ctx), natsclient.ErrDisconnected) {
		cleanUp, cancel := context.WithTimeout(lifecycle.StopContext(ctx), checkEvery)
		defer cancel()
		_ = stream.DeleteConsumer(cleanUp, consumer.CachedInfo().Name)
	}
	return err
}

func (w *watch) follow(ctx context.Context, fetchBytes int) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	arrived := make(chan jetstream.Msg)
	deliver := func(m jetstream.Msg) {
		select {
		case arrived <- m:
		case <-ctx.Done(): // the next sweep has it
		}
	}
	batch := min(cmp.Or(w.consumer.CachedInfo().Config.MaxRequestBatch, prefetch), prefetch) // the broker may set a limit
	// Not Messages, whose buffer has no room for the broker's statuses beside a full batch.
	consuming, err := w.consumer.Consume(deliver, jetstream.PullMaxMessagesWithBytesLimit(batch, fetchBytes),
		jetstream.ConsumeErrHandler(func(_ jetstream.ConsumeContext, err error) { end(fmt.Errorf("%w: %w", errEnded, err)) }))
	if err != nil {
		return err
	}
	defer consuming.Stop()

	cooled := w.feed.Cooled()
	w.feed.Raise(chain.Connected)
	if err := w.notePending(ctx, w.consumer.CachedInfo().NumPending); err != nil {
		return err
	}
	compare := time.NewTicker(checkEvery)
	defer compare.Stop()
	quiet := time.NewTimer(checkEvery)
	defer quiet.Stop()
	for {
		var err error
		select {
		case m := <-arrived:
			err = w.emit(ctx, m)
			quiet.Reset(checkEvery)
		case <-quiet.C:
			err = w.check(ctx)
			quiet.Reset(checkEvery)
		case <-compare.C:
			err = w.emitVanished(ctx)
		case <-cooled:
			return nil
		case <-ctx.Done():
		}
		if cause := context.Cause(ctx); errors.Is(cause, errEnded) {
			return cause
		}
		if err := cmp.Or(ctx.Err(), err); err != nil {
			return err
		}
	}
}

func (w *watch) emit(ctx context.Context, m jetstream.Msg) error {
	meta, err := m.Metadata()
	if err != nil {
		return err
	}
	w.received++
	if meta.Sequence.Consumer != w.received {
		return errGap
	}
	operation := m.Headers().Get("KV-Operation")
	entry := Entry{
		Key: keyOf(m.Subject()), Value: m.Data(), Revision: meta.Sequence.Stream, Time: meta.Timestamp,
		Deleted: operation == "DEL" || operation == "PURGE" || m.Headers().Get(jetstream.MarkerReasonHeader) != "",
	}
	w.keys.note(m.Subject(), entry)
	if err := w.feed.Emit(ctx, entry); err != nil {
		return err
	}
	return w.notePending(ctx, meta.NumPending)
}

func (w *watch) emitVanished(ctx context.Context) error {
	entries, err := w.keys.vanished(ctx)
	for _, entry := range entries {
		if err := w.feed.Emit(ctx, entry); err != nil {
			return err
		}
	}
	return err
}

// check finds what silence can hide: a watch that is gone, entries that were lost
// with none behind them, and a sweep whose last entries expired before they were read.
func (w *watch) check(ctx context.Context) error {
	if w.received < w.sent {
		return errGap
	}
	brief, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	info, err := w.consumer.Info(brief)
	if err != nil {
		return fmt.Errorf("checking the watch: %w", err)
	}
	w.sent = info.Delivered.Consumer
	if w.sent != w.received {
		return nil
	}
	return w.notePending(ctx, info.NumPending)
}

// notePending ends the sweep once nothing is pending. To count the entries that there were at
// the start would not do, since one that is overwritten meanwhile moves to the end.
func (w *watch) notePending(ctx context.Context, pending uint64) error {
	if pending > 0 || w.swept {
		return nil
	}
	if err := w.keys.checkSweep(ctx); err != nil {
		return err
	}
	w.swept = true
	w.feed.Raise(chain.Swept)
	return nil
}
