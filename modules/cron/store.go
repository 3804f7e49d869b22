package cron

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

const (
	streamName     = "KEELSON_JOBS"
	subjectPrefix  = "keelson.jobs."
	requestTimeout = 2 * time.Second
)

// Stream is the stream that holds the slots. [Module] declares it; without fx, give it to the bus.
func Stream() bus.StreamConfig {
	return bus.StreamConfig{Name: streamName, Subjects: []string{subjectPrefix + ">"}}
}

// claim is a message on a job's "claims" subject. The last one is never removed.
type claim struct {
	// Through is the time up to which every slot has been claimed or counted as missed. It never moves back.
	Through time.Time `json:"through"`
	// Slot is zero for a claim that runs nothing, such as a job's first.
	Slot time.Time `json:"slot,omitzero"`
	// Wanted means that the slot runs even if it overlaps: an operator or RunEach asked for it.
	Wanted bool `json:"wanted,omitzero"`
	// Missed counts the slots that never ran for want of a claim, over the job's life.
	Missed int64 `json:"missed,omitzero"`
}

// result is the last message on a job's "result" subject.
type result struct {
	Sequence       uint64    `json:"sequence,omitzero"` // of the latest claim that has run or been skipped
	Slot           time.Time `json:"slot,omitzero"`     // of the latest run that succeeded
	FinishedAt     time.Time `json:"finishedAt,omitzero"`
	Skipped        int64     `json:"skipped,omitzero"` // for overlap, over the job's life
	Error          string    `json:"error,omitzero"`   // of the latest run, if it failed
	FailedAt       time.Time `json:"failedAt,omitzero"`
	FailedSequence uint64    `json:"failedSequence,omitzero"` // of the latest claim whose run has failed
}

// store reads and writes the stream. Each read is answered by the stream's leader.
type store struct {
	nats   *natsclient.Client
	stream atomic.Pointer[openStream]
	clock  atomic.Pointer[clockReading]
}

type openStream struct {
	conn *natsclient.Conn
	jetstream.Stream
}

// clockReading pairs the broker's time with this process's monotonic clock.
type clockReading struct{ broker, local time.Time }

func jobSubject(fleet, job string) string { return subjectPrefix + token(fleet) + "." + token(job) }

// token makes any name one literal token of a subject.
func token(name string) string { return strings.ReplaceAll(url.QueryEscape(name), ".", "%2E") }

func (s *store) use(ctx context.Context, f func(context.Context, *openStream) error) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	needs := natsclient.Needs{Publish: []string{subjectPrefix + ">", "$JS.API.STREAM.*." + streamName, "$JS.API.STREAM.MSG.GET." + streamName}}
	return s.nats.Use(ctx, func(conn *natsclient.Conn) error {
		return conn.WhilePermitted(ctx, needs, func(ctx context.Context) (err error) {
			stream := s.stream.Load()
			if stream == nil || stream.conn != conn {
				stream, err = s.open(ctx, conn)
			}
			if err != nil {
				return err
			}
			return f(ctx, stream)
		})
	})
}

// open also reads the broker's clock, which comes with the stream's description.
func (s *store) open(ctx context.Context, conn *natsclient.Conn) (*openStream, error) {
	stream, err := conn.JetStream.Stream(ctx, streamName)
	if err != nil {
		return nil, fmt.Errorf("stream %s: %w", streamName, err)
	}
	opened := &openStream{conn, stream}
	s.clock.Store(&clockReading{stream.CachedInfo().TimeStamp, time.Now()})
	s.stream.Store(opened)
	return opened, nil
}

// readClock asks the broker for its time.
func (s *store) readClock(ctx context.Context) (time.Time, error) {
	err := s.use(ctx, func(ctx context.Context, stream *openStream) error {
		_, err := s.open(ctx, stream.conn)
		return err
	})
	return s.now(), err
}

// now is the broker's time, going by the latest reading. It is never ahead of the broker.
func (s *store) now() time.Time {
	reading := s.clock.Load()
	if reading == nil {
		return time.Time{}
	}
	return reading.broker.Add(time.Since(reading.local))
}

// last decodes the last message of a subject, and returns its sequence, or 0 if there is none.
func (s *store) last(ctx context.Context, subject string, into any) (sequence uint64, err error) {
	err = s.use(ctx, func(ctx context.Context, stream *openStream) error {
		msg, err := stream.GetLastMsgForSubject(ctx, subject)
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			return nil
		}
		if err != nil {
			return err
		}
		sequence = msg.Sequence
		if err := json.Unmarshal(msg.Data, into); err != nil {
			return fmt.Errorf("message %d of stream %s: %w", sequence, streamName, err)
		}
		return nil
	})
	return sequence, err
}

// appendAfter publishes value only if the subject's last message is still the one at previous.
func (s *store) appendAfter(ctx context.Context, subject string, previous uint64, value any) (sequence uint64, err error) {
	data, err := json.Marshal(value)
	if err != nil {
		return 0, err
	}
	err = s.use(ctx, func(ctx context.Context, stream *openStream) error {
		ack, err := stream.conn.JetStream.Publish(ctx, subject, data, jetstream.WithExpectLastSequencePerSubject(previous))
		if err == nil {
			sequence = ack.Sequence
		}
		return err
	})
	return sequence, err
}

func (s *store) purge(ctx context.Context, subject string, bound jetstream.StreamPurgeOpt) error {
	return s.use(ctx, func(ctx context.Context, stream *openStream) error {
		return stream.Purge(ctx, jetstream.WithPurgeSubject(subject), bound)
	})
}
