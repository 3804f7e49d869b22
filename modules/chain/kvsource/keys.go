package kvsource

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// pageSize is how many subjects the broker lists in one answer.
const pageSize = 100_000

// keys compares the keys that a watch has seen with those that the bucket has. A watch
// alone can be wrong both ways: a TTL or a purge removes keys without an entry that says
// so, and the broker leaves out of a sweep an entry that it fails to read. It lists keys
// from memory, so that answer is right in both cases.
type keys struct {
	stream jetstream.Stream
	filter string
	all    bool // the filter matches every key

	// seen holds the subjects that the bucket had an entry for, and whether that was a value.
	seen     map[string]bool
	revision uint64          // of the latest entry
	awaited  map[string]bool // the subjects that the sweep has yet to bring

	// An entry up to this revision may have been on its way during the last comparison,
	// with its key already gone.
	comparedAt uint64
	removals   uint64    // how many entries the bucket had ever lost, when last compared
	nextList   time.Time // keeps the listing of a large bucket to a small share of the time
}

func keyOf(subject string) string {
	_, key, _ := strings.Cut(strings.TrimPrefix(subject, "$KV."), ".")
	return key
}

// list returns the subjects that have an entry now.
func (k *keys) list(ctx context.Context) (map[string]bool, error) {
	began := time.Now()
	subjects := map[string]bool{}
	// A removal between two pages makes a listing skip a subject, so a long one is made twice.
	for round := 0; round == 0 || round == 1 && len(subjects) >= pageSize; round++ {
		info, err := k.stream.Info(ctx, jetstream.WithSubjectFilter(k.filter))
		if err != nil {
			return nil, fmt.Errorf("listing the keys: %w", err)
		}
		for subject := range info.State.Subjects {
			subjects[subject] = true
		}
	}
	k.nextList = time.Now().Add(min(20*time.Since(began), time.Minute))
	return subjects, nil
}

func (k *keys) note(subject string, e Entry) {
	k.seen[subject], k.revision = !e.Deleted, e.Revision
	delete(k.awaited, subject)
	if e.Revision <= k.comparedAt {
		k.removals = 0 // makes the next comparison list the keys
	}
}

// checkSweep fails if a key that was there before the sweep is still there, and never came.
func (k *keys) checkSweep(ctx context.Context) error {
	awaited := k.awaited
	k.awaited = nil
	if len(awaited) == 0 {
		return nil
	}
	present, err := k.list(ctx)
	for subject := range awaited {
		if present[subject] {
			return fmt.Errorf("the broker has the key %s, and could not read it", keyOf(subject))
		}
	}
	return err
}

// vanished returns the keys with a value that have left the bucket without an entry.
func (k *keys) vanished(ctx context.Context) ([]Entry, error) {
	if len(k.seen) == 0 || time.Now().Before(k.nextList) {
		return nil, nil
	}
	brief, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	info, err := k.stream.Info(brief)
	if err != nil {
		return nil, fmt.Errorf("checking the bucket: %w", err)
	}
	state := info.State
	if state.LastSeq < k.revision || info.Cluster != nil && info.Cluster.RaftGroup != "" && info.Cluster.Leader == "" {
		return nil, nil // the answer is from a replica that may be behind
	}
	// Overwriting a key removes an entry too, so the count of keys is a second opinion.
	removals := state.LastSeq - state.Msgs
	sameKeys := k.all && state.LastSeq == k.revision && state.NumSubjects == uint64(len(k.seen))
	if removals == k.removals || sameKeys {
		return nil, nil
	}
	present, err := k.list(ctx)
	if err != nil {
		return nil, err
	}
	k.removals, k.comparedAt = removals, state.LastSeq
	var gone []Entry
	maps.DeleteFunc(k.seen, func(subject string, hadValue bool) bool {
		if hadValue && !present[subject] {
			gone = append(gone, Entry{Key: keyOf(subject), Revision: k.revision, Time: info.TimeStamp, Deleted: true})
		}
		return !present[subject]
	})
	slices.SortFunc(gone, func(a, b Entry) int { return strings.Compare(a.Key, b.Key) })
	return gone, nil
}
