package natsbus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/internal/subjects"
)

// mostConsumers replaces the server's default of 1,000 a stream, which is too few for
// one a tenant.
const mostConsumers = 100_000

// stream is a declared stream, or one of the bus's own.
type stream struct {
	bus.StreamConfig
	conn      *conn
	headroom  headroom
	repairing atomic.Bool
	commits   committer
	handle    atomic.Pointer[streamHandle]
}

// streamHandle spares each request about a stream the look-up that nats.go makes first.
type streamHandle struct {
	jetstream.Stream
	link *link
}

func (s *stream) wanted() jetstream.StreamConfig {
	config := jetstream.StreamConfig{
		Name: s.Name, Subjects: s.Subjects, Storage: jetstream.FileStorage, Replicas: s.conn.client.Replicas(),
		Discard: jetstream.DiscardNew, MaxBytes: s.MaxBytes, MaxMsgs: s.MaxMessages, MaxAge: s.MaxAge,
		MaxConsumers: mostConsumers, Duplicates: s.DuplicateWindow, AllowAtomicPublish: s.conn.groupCommit && s.Name != deadStream && s.Name != triesStream,
	}
	if s.Name == triesStream {
		config.MaxMsgsPerSubject = 1
	}
	if s.WorkQueue {
		config.Retention = jetstream.WorkQueuePolicy
	}
	return config
}

// declare makes the stream exist as declared, as far as that removes nothing.
func (s *stream) declare(ctx context.Context, js jetstream.JetStream) error {
	found, _, err := s.findOrCreate(ctx, js)
	if err != nil {
		return err
	}
	if s.External {
		return s.checkCovered(found)
	}
	config, kept, err := merge(found, s.wanted())
	if err != nil {
		return err
	}
	if len(kept) > 0 {
		s.conn.Log.Warn("the stream allows more than is declared, and is left so", zap.String("stream", s.Name), zap.Strings("settings", kept))
	}
	if reflect.DeepEqual(config, found) {
		return nil
	}
	_, err = s.put(ctx, js.UpdateStream, config)
	return err
}

func (s *stream) checkCovered(found jetstream.StreamConfig) error {
	for _, subject := range s.Subjects {
		if !covered(found.Subjects, subject) {
			return fmt.Errorf("it is External, and its subjects %q do not cover %q", found.Subjects, subject)
		}
	}
	return nil
}

func (s *stream) findOrCreate(ctx context.Context, js jetstream.JetStream) (config jetstream.StreamConfig, created bool, err error) {
	found, err := js.Stream(ctx, s.Name)
	if errors.Is(err, jetstream.ErrStreamNotFound) && !s.External {
		if config, err = s.put(ctx, js.CreateStream, s.wanted()); !errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
			return config, err == nil, err
		}
		found, err = js.Stream(ctx, s.Name) // another process was first
	}
	if err != nil {
		return config, false, err
	}
	return s.note(found), false, nil
}

func (s *stream) put(ctx context.Context, call func(context.Context, jetstream.StreamConfig) (jetstream.Stream, error), config jetstream.StreamConfig) (jetstream.StreamConfig, error) {
	made, err := call(ctx, config)
	if config.AllowAtomicPublish && errors.Is(err, &jetstream.APIError{ErrorCode: codeInvalidJSON}) {
		config.AllowAtomicPublish = false // a server before 2.12 may refuse a field that it does not know
		made, err = call(ctx, config)
	}
	if config.MaxConsumers == mostConsumers && refusal(err) != nil && !temporary(err) {
		config.MaxConsumers = -1 // the account may allow fewer, and an older server cannot change it
		made, err = call(ctx, config)
	}
	if err != nil {
		return config, err
	}
	return s.note(made), nil
}

func (s *stream) note(found jetstream.Stream) jetstream.StreamConfig {
	config := found.CachedInfo().Config
	s.commits.noteSettings(found.CachedInfo())
	return config
}

// repair makes the stream again if it has been deleted. Whoever needs it tries again,
// so errors are not returned.
func (s *stream) repair(ctx context.Context) {
	if s.repairing.Swap(true) {
		return
	}
	defer s.repairing.Store(false)
	_ = s.conn.try(ctx, tryLimit, func(ctx context.Context, l *link) error {
		_, created, err := s.findOrCreate(ctx, l.JetStream)
		if created {
			s.conn.Warn("stream "+s.Name, "it was deleted on the server with its messages, and has been recreated")
		} else if refusal(err) != nil && !temporary(err) {
			s.conn.Warn("stream "+s.Name, "it is missing, and cannot be recreated: "+err.Error())
		}
		return err
	})
}

// merge returns the update that takes a stream from have toward want without removing
// a message, and names the settings that it leaves looser than is wanted.
func merge(have, want jetstream.StreamConfig) (config jetstream.StreamConfig, kept []string, err error) {
	if have.Storage != want.Storage || have.Retention != want.Retention {
		return config, nil, fmt.Errorf("it exists with %v storage and %v retention, not %v and %v, which only deleting it can change: declare it as it is, as External, or under another name",
			have.Storage, have.Retention, want.Storage, want.Retention)
	}
	config = have
	for _, subject := range want.Subjects {
		if !covered(config.Subjects, subject) {
			others := slices.DeleteFunc(slices.Clone(config.Subjects), func(old string) bool { return subjects.Covers(subject, old) })
			config.Subjects = slices.Concat(others, []string{subject})
		}
	}
	config.MaxBytes = looser("MaxBytes", have.MaxBytes, want.MaxBytes, &kept)
	config.MaxMsgs = looser("MaxMessages", have.MaxMsgs, want.MaxMsgs, &kept)
	config.MaxAge = looser("MaxAge", have.MaxAge, want.MaxAge, &kept)
	if want.MaxAge == 0 { // an age that nobody declared would drop messages that are not yet handled
		config.MaxAge = 0
	}
	if have.MaxConsumers <= 0 {
		config.MaxConsumers = want.MaxConsumers
	}
	config.Duplicates = cmp.Or(want.Duplicates, have.Duplicates)
	config.Replicas = max(have.Replicas, want.Replicas)
	config.Discard = want.Discard
	config.AllowAtomicPublish = have.AllowAtomicPublish || want.AllowAtomicPublish && have.PersistMode != jetstream.AsyncPersistMode
	return config, kept, nil
}

func covered(patterns []string, subject string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { return subjects.Covers(pattern, subject) })
}

// looser picks between two limits, where zero or less is none. One that is not declared
// is an operator's to set.
func looser[T int64 | time.Duration](name string, have, want T, kept *[]string) T {
	if want <= 0 {
		return have
	}
	if have <= 0 || have > want {
		*kept = append(*kept, name)
		return have
	}
	return want
}
