package natsbus

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
)

// errUnreadable is for a message that a stream lists and does not return. The server answers
// "no message found" whenever a read fails, as it does while it has no file descriptors.
// Its index is in memory, so asking that tells the two cases apart.
var errUnreadable = fmt.Errorf("the server has the message and cannot read it, so it is %w", lifecycle.ErrUnavailable)

// maxMismatches is how often a read and the index must disagree. Once proves nothing, since a
// message may be stored or deleted between the two requests.
const maxMismatches = 3

// read returns the message with this sequence. Its error is [jetstream.ErrMsgNotFound] only
// if the stream has none.
func (c *conn) read(ctx context.Context, stream string, sequence uint64) (*jetstream.RawStreamMsg, error) {
	get := func(ctx context.Context, s jetstream.Stream) (*jetstream.RawStreamMsg, error) {
		return s.GetMsg(ctx, sequence)
	}
	return c.readListed(ctx, stream, get, jetstream.WithDeletedDetails(true), func(state jetstream.StreamState) bool {
		return state.FirstSeq <= sequence && sequence <= state.LastSeq && !slices.Contains(state.Deleted, sequence)
	})
}

// readLast is read for the last message of a subject.
func (c *conn) readLast(ctx context.Context, stream, subject string) (*jetstream.RawStreamMsg, error) {
	get := func(ctx context.Context, s jetstream.Stream) (*jetstream.RawStreamMsg, error) {
		return s.GetLastMsgForSubject(ctx, subject)
	}
	return c.readSubject(ctx, stream, subject, get)
}

// readSubject calls get, which looks for one of a subject's messages.
func (c *conn) readSubject(ctx context.Context, stream, subject string, get getter) (*jetstream.RawStreamMsg, error) {
	return c.readListed(ctx, stream, get, jetstream.WithSubjectFilter(subject), func(state jetstream.StreamState) bool {
		return len(state.Subjects) > 0
	})
}

// readNext is read for the first message that matches filter and whose sequence is at least from.
func (c *conn) readNext(ctx context.Context, stream, filter string, from uint64) (*jetstream.RawStreamMsg, error) {
	for range maxMismatches {
		var next *jetstream.RawStreamMsg
		err := c.callToRead(ctx, stream, func(ctx context.Context, l *link) (err error) {
			next, err = c.streams[stream].firstFrom(ctx, l, filter, from)
			return err
		})
		if !errors.Is(err, jetstream.ErrMsgNotFound) {
			return next, err
		}
		last, err := c.readLast(ctx, stream, filter)
		if err != nil {
			return nil, err
		}
		if last.Sequence < from {
			return nil, jetstream.ErrMsgNotFound
		}
	}
	return nil, errUnreadable
}

// firstFrom is one unchecked try of readNext, which is enough for a check that is repeated.
func (s *stream) firstFrom(ctx context.Context, l *link, filter string, from uint64) (*jetstream.RawStreamMsg, error) {
	return s.get(ctx, l, func(ctx context.Context, handle jetstream.Stream) (*jetstream.RawStreamMsg, error) {
		return handle.GetMsg(ctx, from, jetstream.WithGetMsgSubject(filter))
	})
}

// firstOfAny is firstFrom for several filters. It returns nil if none has a message.
func (s *stream) firstOfAny(ctx context.Context, l *link, filters []string, from uint64) (first *jetstream.RawStreamMsg, err error) {
	for _, filter := range filters {
		msg, err := s.firstFrom(ctx, l, filter, from)
		if err != nil && !errors.Is(err, jetstream.ErrMsgNotFound) {
			return nil, err
		}
		if err == nil && (first == nil || msg.Sequence < first.Sequence) {
			first = msg
		}
	}
	return first, nil
}

// callToRead is call for requests whose answers hold a message of the stream. Those can be
// large, so they wait for room in the budget. A try that took too long is followed by a longer
// one, since asking again would only put another copy in the way.
func (c *conn) callToRead(ctx context.Context, stream string, f func(context.Context, *link) error) error {
	if stream == triesStream { // its messages are small, or few are read at once
		return c.call(ctx, f)
	}
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	var maxPayload int64
	if l := c.client.State().Conn; l != nil {
		maxPayload = l.NATS.MaxPayload()
	}
	done, err := c.budget.awaitRead(ctx, maxPayload)
	if err != nil {
		return classify(err)
	}
	defer done()
	limit := tryLimit
	return c.repeat(ctx, func(ctx context.Context) error {
		err := c.try(ctx, limit, f)
		if errors.Is(err, context.DeadlineExceeded) {
			limit += tryLimit
		}
		return err
	})
}

type getter func(context.Context, jetstream.Stream) (*jetstream.RawStreamMsg, error)

// readListed calls get. If that finds nothing, it asks for the stream's state with the given
// details, and lists says whether the message should have been there.
func (c *conn) readListed(ctx context.Context, stream string, get getter, details jetstream.StreamInfoOpt, lists func(jetstream.StreamState) bool) (*jetstream.RawStreamMsg, error) {
	s := c.streams[stream]
	var msg *jetstream.RawStreamMsg
	err := c.callToRead(ctx, stream, func(ctx context.Context, l *link) error {
		for range maxMismatches {
			var err error
			msg, err = s.get(ctx, l, get)
			if !errors.Is(err, jetstream.ErrMsgNotFound) {
				return err
			}
			state, err := s.state(ctx, l, details)
			if err != nil {
				return err
			}
			if !lists(state) {
				return jetstream.ErrMsgNotFound
			}
		}
		return errUnreadable
	})
	return msg, err
}

// get is one unchecked read.
func (s *stream) get(ctx context.Context, l *link, get getter) (*jetstream.RawStreamMsg, error) {
	handle, err := s.handleOn(ctx, l)
	if err != nil {
		return nil, err
	}
	return request(ctx, l, func(ctx context.Context) (*jetstream.RawStreamMsg, error) {
		return get(ctx, handle)
	}, "STREAM.MSG.GET."+s.Name, "DIRECT.GET."+s.Name, "DIRECT.GET."+s.Name+".>")
}

func (s *stream) state(ctx context.Context, l *link, details jetstream.StreamInfoOpt) (jetstream.StreamState, error) {
	handle, err := s.handleOn(ctx, l)
	if err != nil {
		return jetstream.StreamState{}, err
	}
	info, err := request(ctx, l, func(ctx context.Context) (*jetstream.StreamInfo, error) {
		return handle.Info(ctx, details)
	}, "STREAM.INFO."+s.Name)
	if err != nil {
		return jetstream.StreamState{}, err
	}
	return info.State, nil
}

func (c *conn) delete(ctx context.Context, stream string, sequence uint64) error {
	return c.call(ctx, func(ctx context.Context, l *link) error {
		handle, err := c.streams[stream].handleOn(ctx, l)
		if err != nil {
			return err
		}
		_, err = request(ctx, l, func(ctx context.Context) (struct{}, error) {
			return struct{}{}, handle.DeleteMsg(ctx, sequence)
		}, "STREAM.MSG.DELETE."+stream)
		return err
	})
}

// ensureDeleted is delete, except that it also succeeds if another process was first.
func (c *conn) ensureDeleted(ctx context.Context, stream string, sequence uint64) error {
	err := c.delete(ctx, stream, sequence)
	if err == nil {
		return nil
	}
	if _, readErr := c.read(ctx, stream, sequence); errors.Is(readErr, jetstream.ErrMsgNotFound) {
		return nil
	}
	return err
}

// streamHandle spares each request about a stream the look-up that nats.go makes first.
type streamHandle struct {
	jetstream.Stream
	link *link
}

func (s *stream) handleOn(ctx context.Context, l *link) (jetstream.Stream, error) {
	if kept := s.handle.Load(); kept != nil && kept.link == l {
		return kept.Stream, nil
	}
	found, err := lookUpStream(ctx, l, s.Name)
	if err != nil {
		return nil, err
	}
	s.handle.Store(&streamHandle{found, l})
	return found, nil
}
