package bus

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/keelson/keelson/modules/bus/internal/subjects"
)

// StreamConfig declares a stream: the subjects whose messages are stored.
//
// An update never removes a message. It adds subjects and raises limits; where the
// stream that exists allows more than is declared, it is left so, with a warning.
type StreamConfig struct {
	Name     string // letters, digits, "-" and "_"
	Subjects []string

	// A stream that has reached MaxBytes or MaxMessages refuses publishes with
	// [ErrFull]. With zero, only the server's quota limits it.
	MaxBytes    int64
	MaxMessages int64
	// MaxAge removes older messages, handled or not. Zero keeps them.
	MaxAge time.Duration
	// WorkQueue removes each message once it is handled. No two of the stream's
	// durable subscriptions may then overlap.
	WorkQueue bool
	// DuplicateWindow is how long a message id is remembered. Zero is two minutes.
	DuplicateWindow time.Duration

	// External says that someone else owns the stream, so it is never created or
	// changed. Only Name and Subjects apply.
	External bool
}

var streamName = regexp.MustCompile(`^[\w-]{1,200}$`)

func (s StreamConfig) check() error {
	switch {
	case !streamName.MatchString(s.Name):
		return errors.New(`a name is 1 to 200 letters, digits, "-" and "_"`)
	case len(s.Subjects) == 0:
		return errors.New("it has no subjects")
	case min(s.MaxBytes, s.MaxMessages, int64(s.MaxAge), int64(s.DuplicateWindow)) < 0:
		return errors.New("a limit is negative")
	case s.MaxAge > 0 && s.DuplicateWindow > s.MaxAge:
		return errors.New("DuplicateWindow exceeds MaxAge")
	case s.External && (s.WorkQueue || max(s.MaxBytes, s.MaxMessages, int64(s.MaxAge), int64(s.DuplicateWindow)) > 0):
		return errors.New("an External stream takes only Name and Subjects")
	}
	for _, subject := range s.Subjects {
		if err := subjects.Check(subject, true); err != nil {
			return fmt.Errorf("subject %q: %w", subject, err)
		}
	}
	return nil
}

// streams is the declared streams, by name. No two share a subject.
type streams []StreamConfig

func newStreams(declared []StreamConfig) (streams, error) {
	declared = slices.SortedFunc(slices.Values(declared), func(a, b StreamConfig) int { return cmp.Compare(a.Name, b.Name) })
	var all streams
	for _, s := range declared {
		if err := s.check(); err != nil {
			return nil, invalid("stream", s.Name, err)
		}
		if len(all) > 0 && all[len(all)-1].Name == s.Name {
			return nil, invalid("stream", s.Name, errors.New("it is declared twice"))
		}
		own := s.Subjects
		s.Subjects = nil
		all = append(all, s)
		for _, subject := range own {
			if other := all.find(subject, subjects.Overlap); other != "" {
				return nil, invalid("stream", s.Name, fmt.Errorf("subject %q overlaps one of stream %s", subject, other))
			}
			last := &all[len(all)-1]
			last.Subjects = append(last.Subjects, subject)
		}
	}
	return all, nil
}

// covering returns the name of the stream that stores all of pattern, or "".
func (all streams) covering(pattern string) string { return all.find(pattern, subjects.Covers) }

func (all streams) find(pattern string, related func(own, pattern string) bool) string {
	for i := range all {
		for _, own := range all[i].Subjects {
			if related(own, pattern) {
				return all[i].Name
			}
		}
	}
	return ""
}
