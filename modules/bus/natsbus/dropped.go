package natsbus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus/internal/subjects"
)

// A consumer has one position for all its subjects, so it skips the messages of a subject for
// as long as it does not have it. This file reports those: the ones that were waiting when the
// subject was dropped, and the later ones when a version comes back for them.

const (
	// maxDropped bounds the subjects that a consumer remembers having had.
	maxDropped = 8
	// maxSearched bounds the messages that are read in search of a skipped one.
	maxSearched = 32
)

// droppedSubject is a subject that a consumer lost after it had come to a sequence.
type droppedSubject struct {
	Subject string `json:"subject"`
	After   uint64 `json:"after"`
}

func droppedFrom(config jetstream.ConsumerConfig) (dropped []droppedSubject) {
	_ = json.Unmarshal([]byte(config.Metadata[metadataDropped]), &dropped) // none, if it never lost one
	return dropped
}

// noteDropped returns the consumer's configuration, with a record of the subjects that it has
// had and that filter lacks.
func noteDropped(info *jetstream.ConsumerInfo, filter []string) jetstream.ConsumerConfig {
	config, dropped := info.Config, droppedFrom(info.Config)
	for _, subject := range filterOf(config) {
		dropped = append(dropped, droppedSubject{subject, info.AckFloor.Stream})
	}
	dropped = slices.DeleteFunc(dropped, func(d droppedSubject) bool { return covered(filter, d.Subject) })
	config.Metadata = map[string]string{}
	maps.Copy(config.Metadata, info.Config.Metadata)
	delete(config.Metadata, metadataDropped)
	if len(dropped) > 0 {
		config.Metadata[metadataDropped] = asJSON(dropped[max(len(dropped)-maxDropped, 0):])
	}
	return config
}

// reportPassedOver tells of the messages that were waiting when their subject was dropped. The
// version that wanted them may have stopped before this replica started, so not having seen one
// does not show that they are unwanted.
func (m *consumer) reportPassedOver() {
	if n := m.passedOver.Swap(0); n > 0 {
		m.conn.Missed(m.spec.Name, 0, fmt.Sprintf("%d messages were passed over, because the version that subscribed to their subjects has gone; they stay in stream %s", n, m.spec.Stream))
	}
}

// reportSkippedWhileDropped follows the addition of this replica's subject, which the consumer
// may have had before.
func (m *consumer) reportSkippedWhileDropped(ctx context.Context, l *link, before, after *jetstream.ConsumerInfo) {
	for _, d := range droppedFrom(before.Config) {
		first, last := d.After+1, after.Delivered.Stream
		if subjects.Overlap(d.Subject, m.spec.Subject) && m.mayHaveSkipped(ctx, l, filterOf(before.Config), first, last) {
			m.conn.Missed(m.spec.Name, 0, fmt.Sprintf("no replica subscribed to %s for a while, so its messages from %d to %d may have been skipped; they stay in stream %s",
				d.Subject, first, last, m.spec.Stream))
			return
		}
	}
}

// mayHaveSkipped reports false only if filter is known to match every message of this replica's
// subject from first to last.
func (m *consumer) mayHaveSkipped(ctx context.Context, l *link, filter []string, first, last uint64) bool {
	for range maxSearched {
		if first > last {
			return false
		}
		msg, err := m.stream.firstFrom(ctx, l, m.spec.Subject, first)
		if err != nil {
			return !errors.Is(err, jetstream.ErrMsgNotFound)
		}
		if msg.Sequence <= last && !matches(filter, msg.Subject) {
			return true
		}
		first = msg.Sequence + 1
	}
	return true
}
