package natsbus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/keelson/keelson/modules/bus"
)

const (
	// maxConsumers replaces the server's default of 1,000 a stream, which is too few for
	// one a tenant.
	maxConsumers = 100_000
	// growthSample is how long a stream is watched before a size limit is lowered.
	growthSample = 100 * time.Millisecond
)

// stream is a declared stream, or one of the bus's own.
type stream struct {
	bus.StreamConfig
	conn      *conn
	headroom  headroom
	positions positionStore
	repairing atomic.Bool
	commits   committer // of atomic batches
	bursts    committer
	handle    atomic.Pointer[streamHandle]
	latest    atomic.Pointer[jetstream.StreamInfo]

	askRouteAt atomic.Pointer[time.Time] // see mayAskRoute

	// These are learned from the server's refusals.
	maxAckPending                   atomic.Int64
	noAtomicPublish, fewerConsumers atomic.Bool

	// Open sets these, and then only keepStreams uses them.
	seen         map[streamLimits]time.Time // when another replica was last seen to declare these
	agreedWith   string                     // describes the roster and the stream when they were last found to agree
	disagreement string
}

func (s *stream) isOwn() bool { return s.Name == deadStream || s.Name == triesStream }

// isWorkQueue and maxAge describe the stream on the server, which may be someone else's.
func (s *stream) isWorkQueue() bool {
	return s.latest.Load().Config.Retention == jetstream.WorkQueuePolicy
}
func (s *stream) maxAge() time.Duration { return s.latest.Load().Config.MaxAge }

func (s *stream) wanted() jetstream.StreamConfig {
	config := jetstream.StreamConfig{
		Name: s.Name, Subjects: s.Subjects, Storage: jetstream.FileStorage, Replicas: s.conn.client.Replicas(),
		Discard: jetstream.DiscardNew, MaxBytes: s.MaxBytes, MaxMsgs: s.MaxMessages, MaxAge: s.MaxAge,
		MaxConsumers: maxConsumers, Duplicates: s.DuplicateWindow,
		AllowAtomicPublish: s.conn.config.Current().GroupCommit && !s.isOwn() && !s.noAtomicPublish.Load(),
	}
	if s.fewerConsumers.Load() {
		config.MaxConsumers = -1
	}
	if s.DuplicateWindow > 0 {
		setMetadata(&config, metadataDuplicateWindow, s.DuplicateWindow.String())
	}
	if s.Name == triesStream {
		config.MaxMsgsPerSubject = 1
	}
	if s.Name == delayedStream {
		config.AllowMsgSchedules, config.AllowRollup, config.Discard = true, true, jetstream.DiscardOld
	}
	if s.WorkQueue {
		config.Retention = jetstream.WorkQueuePolicy
	}
	return config
}

// establish makes the stream exist, and checks what no update could mend.
func (s *stream) establish(ctx context.Context, l *link) error {
	if _, err := s.findOrCreate(ctx, l); err != nil {
		return err
	}
	have, want := s.latest.Load().Config, s.wanted()
	if s.External {
		stored := storedSubjects(have)
		for _, subject := range s.Subjects {
			if !covered(stored, subject) {
				return fmt.Errorf("it is External, and its subjects %q do not cover %q", stored, subject)
			}
		}
	} else if have.Storage != want.Storage || have.Retention != want.Retention {
		return fmt.Errorf("it exists with %v storage and %v retention, not %v and %v, which only deleting it can change: declare it as it is, as External, or under another name",
			have.Storage, have.Retention, want.Storage, want.Retention)
	}
	return nil
}

// storedSubjects returns patterns that cover whatever a stream may store, including what it
// copies from other streams. Those may be out of this user's reach, so they are not looked up.
func storedSubjects(config jetstream.StreamConfig) []string {
	all := slices.Clone(config.Subjects)
	for _, origin := range append([]*jetstream.StreamSource{config.Mirror}, config.Sources...) {
		if origin != nil {
			all = append(all, cmp.Or(origin.FilterSubject, ">"))
		}
	}
	if config.SubjectTransform != nil {
		all = append(all, ">")
	}
	return all
}

func (s *stream) lookUp(ctx context.Context, l *link) (*jetstream.StreamInfo, error) {
	found, err := lookUpStream(ctx, l, s.Name)
	if err != nil {
		return nil, err
	}
	return s.note(found), nil
}

func (s *stream) note(found jetstream.Stream) *jetstream.StreamInfo {
	info := found.CachedInfo()
	s.latest.Store(info)
	s.noteSettings(info)
	return info
}

func (s *stream) findOrCreate(ctx context.Context, l *link) (created bool, err error) {
	_, err = s.lookUp(ctx, l)
	if s.External || !errors.Is(err, jetstream.ErrStreamNotFound) {
		return false, err
	}
	err = s.put(ctx, l, createStream, s.wanted())
	if hasCode(err, codeMaxBytesRequired) {
		err = s.createWithSize(ctx, l)
	}
	if apiError(err) != nil {
		// Another replica may have been first. The account's limits then count its stream against this one.
		if _, lookErr := s.lookUp(ctx, l); lookErr == nil {
			return false, nil
		}
	}
	if errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
		return false, errBeingCreated
	}
	return err == nil, err
}

// put creates or updates the stream. It does without the optional settings that the server refuses.
func (s *stream) put(ctx context.Context, l *link, put func(context.Context, *link, jetstream.StreamConfig) (jetstream.Stream, error), config jetstream.StreamConfig) error {
	made, err := put(ctx, l, config)
	if config.AllowAtomicPublish && hasCode(err, codeInvalidJSON) { // a server before 2.12 may refuse a field that it does not know
		s.noAtomicPublish.Store(true)
		config.AllowAtomicPublish = false
		made, err = put(ctx, l, config)
	}
	if config.MaxConsumers == maxConsumers && hasCode(err, jetstream.JSErrCodeMaximumConsumersLimit, codeInvalidStreamConfig) {
		config.MaxConsumers = -1 // the account may allow fewer, and an older server cannot change it
		made, err = put(ctx, l, config)
		s.fewerConsumers.Store(err == nil)
	}
	if err == nil {
		s.note(made)
	}
	return err
}

// reconcile brings the stream as near to its declaration as the other replicas and its
// messages allow, and shows what difference remains.
func (s *stream) reconcile(ctx context.Context, view *rosterView) error {
	others := fmt.Sprint(asJSON(s.otherLimits(view)), view.steadySince, s.latest.Load().Created, s.wanted().AllowAtomicPublish) // a reload can change the last
	if s.External || s.agreedWith == others {
		return nil // so an operator's change lasts until a replica starts
	}
	s.agreedWith = "" // the roster may return to what it was, while the stream does not
	// This reading comes after the view, so it shows the work of any replica that had the lock before.
	earlier := s.latest.Load()
	var info *jetstream.StreamInfo
	err := s.conn.try(ctx, tryLimit, func(ctx context.Context, l *link) (err error) {
		info, err = s.lookUp(ctx, l)
		return err
	})
	if err != nil {
		return err
	}
	config, differences := s.plan(earlier, info, view)
	if view.locked || !reflect.DeepEqual(config, info.Config) {
		if looser(info.Config.MaxBytes, config.MaxBytes) || looser(info.Config.MaxMsgs, config.MaxMsgs) {
			sleep(ctx, growthSample)
		}
		differences, err = s.update(ctx, info)
	}
	if err == nil && len(differences) == 0 {
		s.agreedWith = others
	}
	if !temporary(err) {
		s.showDisagreement(strings.Join(differences, "; "))
	}
	return err
}

func (s *stream) update(ctx context.Context, earlier *jetstream.StreamInfo) (differences []string, err error) {
	err = s.conn.lock.change(ctx, func(ctx context.Context, l *link, view *rosterView) error {
		info, err := s.lookUp(ctx, l)
		if err != nil {
			return err
		}
		apply := func() error {
			var config jetstream.StreamConfig
			config, differences = s.plan(earlier, info, view)
			if reflect.DeepEqual(config, info.Config) {
				return nil
			}
			return s.put(ctx, l, updateStream, config)
		}
		err = apply()
		if err != nil && !temporary(err) {
			// The replica can work with limits that stay too loose, so try again without lowering any.
			view = &rosterView{err: err, others: view.others}
			err = apply()
		}
		return err
	})
	return differences, err
}

// plan returns the configuration that the stream should have, and how that or another
// replica's declaration differs from this one's. It never takes away a subject or a copy,
// which may be an operator's or another program's.
func (s *stream) plan(earlier, info *jetstream.StreamInfo, view *rosterView) (config jetstream.StreamConfig, differences []string) {
	config = info.Config
	want := s.wanted()
	config.Subjects = addSubjects(config.Subjects, want.Subjects)
	config.Replicas = max(config.Replicas, want.Replicas)
	config.Discard = want.Discard
	config.AllowAtomicPublish = config.AllowAtomicPublish || want.AllowAtomicPublish && config.PersistMode != jetstream.AsyncPersistMode
	if config.MaxConsumers <= 0 {
		config.MaxConsumers = want.MaxConsumers
	}
	limits := limitsPlan{own: declaredLimits(s.StreamConfig), others: s.otherLimits(view), unknown: view.err, now: info, before: earlier}
	limits.apply(&config)
	return config, limits.differences
}

// otherLimits returns what other replicas declare for the stream, or did within restartGrace.
func (s *stream) otherLimits(view *rosterView) []streamLimits {
	for _, limits := range view.limitsFor(s.Name) {
		s.seen[limits] = time.Now()
	}
	maps.DeleteFunc(s.seen, func(_ streamLimits, at time.Time) bool { return time.Since(at) > restartGrace })
	return slices.SortedFunc(maps.Keys(s.seen), func(a, b streamLimits) int { return cmp.Compare(asJSON(a), asJSON(b)) })
}

func (s *stream) showDisagreement(text string) {
	if text != "" && text != s.disagreement {
		s.conn.Log.Warn("the stream is not as this process declares it", zap.String("stream", s.Name), zap.String("why", text))
	}
	s.disagreement = text
	s.conn.Disagree(s.Name, "", text)
}

// repair makes the stream again if it has been deleted. Whoever needs it tries again,
// so errors are not returned.
func (s *stream) repair(ctx context.Context) {
	if s.repairing.Swap(true) {
		return
	}
	defer s.repairing.Store(false)
	_ = s.conn.try(ctx, tryLimit, func(ctx context.Context, l *link) error {
		created, err := s.findOrCreate(ctx, l)
		switch {
		case created:
			s.conn.Warn("stream "+s.Name, "it was deleted on the server with its messages, and has been recreated")
		case errors.Is(err, jetstream.ErrStreamNotFound):
			s.conn.Warn("stream "+s.Name, "it is missing, and is External, so it is not recreated")
		case err != nil && !temporary(err):
			s.conn.Warn("stream "+s.Name, "it cannot be found or recreated: "+err.Error())
		}
		return err
	})
}
