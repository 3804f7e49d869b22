package kvsource

import (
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

var errGap = errors.New("the broker sent entries that did not arrive")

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
	info := consumer.CachedInfo()
	linked := s.client.State()
	defer func() {
		if linked.Err == nil && s.client.State() == linked {
			tidy, cancel := context.WithTimeout(lifecycle.StopContext(ctx), checkEvery)
			defer cancel()
			_ = conn.JetStream.DeleteConsumer(tidy, stream, info.Name) // else it expires
		}
	}()
	messages, err := consumer.Messages(jetstream.PullMaxMessagesWithBytesLimit(prefetch, max(prefetchBytes, 2*int(conn.NATS.MaxPayload()))))
	if err != nil {
		return err
	}
	defer messages.Stop()

	w := &watch{consumer: consumer, feed: feed}
	cooled := feed.Cooled()
	feed.Raise(chain.Connected)
	w.note(info.NumPending)
	return w.follow(ctx, messages, cooled)
}

func (w *watch) follow(ctx context.Context, messages jetstream.MessagesContext, cooled <-chan struct{}) error {
	ctx, cancel := context.WithCancel(ctx)
	arrived := make(chan jetstream.Msg)
	ended := lifecycle.Go(func() error {
		defer close(arrived)
		for {
			m, err := messages.Next(jetstream.NextContext(ctx))
			if err != nil {
				return err
			}
			arrived <- m
		}
	})
	defer func() {
		cancel()
		for m := range arrived {
			_ = m // the next sweep has it
		}
	}()

	quiet := time.NewTimer(checkEvery)
	defer quiet.Stop()
	for {
		var err error
		select {
		case m, ok := <-arrived:
			if !ok {
				return fmt.Errorf("the watch ended: %w", <-ended)
			}
			err = w.emit(ctx, m)
		case <-quiet.C:
			err = w.check(ctx)
		case <-cooled:
			return nil
		}
		if err != nil {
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
