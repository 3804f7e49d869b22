package kvsource

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/natsclient"
)

const (
	// A watch that has been quiet for checkEvery asks the broker whether it still
	// exists, and is lost unless it is told so within checkTimeout.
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
	feed     *chain.Feed[Entry]
	swept    bool
	received uint64
	sent     uint64 // by the broker, as of the latest check
}

// watch is one sweep and what follows it. It returns nil when another is wanted.
func (s *Source) watch(ctx context.Context, conn *natsclient.Conn, feed *chain.Feed[Entry]) error {
	stream := "KV_" + s.config.Bucket
	consumer, err := conn.JetStream.CreateConsumer(ctx, stream, jetstream.ConsumerConfig{
		FilterSubject:     "$KV.*." + s.config.Keys, // a mirror has its origin's subjects
		DeliverPolicy:     jetstream.DeliverLastPerSubjectPolicy,
		AckPolicy:         jetstream.AckNonePolicy,
		MemoryStorage:     true,
		Replicas:          1,
		InactiveThreshold: time.Minute,
	})
	if err != nil {
		return err
	}
	w := &watch{consumer: consumer, feed: feed}
	err = w.follow(ctx, max(prefetchBytes, 2*int(conn.NATS.MaxPayload())))

	// A consumer that is left behind expires. That of a lost watch is, since to wait for
	// a broker that may be gone would delay the news.
	if err == nil || errors.Is(err, context.Canceled) && !errors.Is(context.Cause(ctx), natsclient.ErrDisconnected) {
		tidy, cancel := context.WithTimeout(lifecycle.StopContext(ctx), checkEvery)
		defer cancel()
		_ = conn.JetStream.DeleteConsumer(tidy, stream, consumer.CachedInfo().Name)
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
	// Not Messages, whose buffer has no room for the broker's statuses beside a full batch.
	consuming, err := w.consumer.Consume(deliver, jetstream.PullMaxMessagesWithBytesLimit(prefetch, fetchBytes),
		jetstream.ConsumeErrHandler(func(_ jetstream.ConsumeContext, err error) { end(fmt.Errorf("%w: %w", errEnded, err)) }))
	if err != nil {
		return err
	}
	defer consuming.Stop()

	cooled := w.feed.Cooled()
	w.feed.Raise(chain.Connected)
	w.note(w.consumer.CachedInfo().NumPending)
	quiet := time.NewTimer(checkEvery)
	defer quiet.Stop()
	for {
		var err error
		select {
		case m := <-arrived:
			err = w.emit(ctx, m)
		case <-quiet.C:
			err = w.check(ctx)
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
		quiet.Reset(checkEvery)
	}
}

func (w *watch) emit(ctx context.Context, m jetstream.Msg) error {
	meta, err := m.Metadata()
	if err != nil {
		return err
	}
	if w.received++; meta.Sequence.Consumer != w.received {
		return errGap
	}
	_, key, _ := strings.Cut(strings.TrimPrefix(m.Subject(), "$KV."), ".")
	operation := m.Headers().Get("KV-Operation")
	err = w.feed.Emit(ctx, Entry{
		Key: key, Value: m.Data(), Revision: meta.Sequence.Stream, Time: meta.Timestamp,
		Deleted: operation == "DEL" || operation == "PURGE" || m.Headers().Get(jetstream.MarkerReasonHeader) != "",
	})
	if err == nil {
		w.note(meta.NumPending)
	}
	return err
}

// check finds what silence can hide: a watch that is gone, entries that were lost
// with none behind them, and a sweep whose last entries expired before they were read.
func (w *watch) check(ctx context.Context) error {
	if w.received < w.sent {
		return errGap
	}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	info, err := w.consumer.Info(ctx)
	if err != nil {
		return fmt.Errorf("checking the watch: %w", err)
	}
	if w.sent = info.Delivered.Consumer; w.sent == w.received {
		w.note(info.NumPending)
	}
	return nil
}

// note ends the sweep once nothing is pending. To count the entries that there were at
// the start would not do, since one that is overwritten meanwhile moves to the end.
func (w *watch) note(pending uint64) {
	if pending == 0 && !w.swept {
		w.swept = true
		w.feed.Raise(chain.Swept)
	}
}
