package natsbus

import (
	"context"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go/jetstream"
)

// checkRemoved reports undelivered messages that have left the stream since the last check,
// though they were too young to expire. A purge does that, and so do the limits of an External
// stream that discards old messages.
func (m *consumer) checkRemoved(ctx context.Context, l *link, info *jetstream.ConsumerInfo, now position) error {
	last, beforeOpen := m.expiry.last, m.expiry.discarded
	m.expiry.discarded = 0
	// With other subjects in the stream, nothing tells whose messages those were.
	if beforeOpen > 0 && m.stream.maxAge() == 0 && m.getsWholeStream() && slices.Equal(filterOf(m.expiry.opened.Config), now.filter) {
		m.reportRemoved(beforeOpen)
	}
	if !slices.Equal(last.filter, now.filter) || m.stream.latest.Load().Config.Retention != jetstream.LimitsPolicy {
		return nil
	}
	// More have stopped waiting, or have been passed, than were delivered.
	moved := int64(last.undelivered) - int64(now.undelivered)
	if m.getsWholeStream() {
		moved = max(moved, int64(info.Delivered.Stream)-int64(last.Sequence))
	}
	removed := moved - now.firstDeliveriesSince(last)
	if removed <= 0 {
		return nil
	}
	// A cluster's counts may lag each other, so the stream must confirm it.
	stream, err := m.stream.lookUp(ctx, l)
	if err == nil && stream.State.FirstSeq > last.Sequence+1 {
		m.reportRemoved(removed)
	}
	return err
}

func (m *consumer) reportRemoved(removed int64) {
	m.conn.Missed(m.spec.Name, 0, fmt.Sprintf("a purge or a limit of stream %s removed about %d messages before they were handled", m.spec.Stream, removed))
}
