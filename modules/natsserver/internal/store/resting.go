package store

import (
	"context"
	"errors"
	"hash/crc32"
	"maps"
	"os"
	"path/filepath"
	"time"
)

// A consumer's state has no checksum, and one wrong bit in it can skip messages. The server
// replaces the file by a rename, which changes the time of its directory. So for as long as that
// time stays, a checksum of the state is still good after a kill.

const (
	// restingFile is apart from the inventory, which is written far more often.
	restingFile     = "keelson.consumers"
	restingInterval = 250 * time.Millisecond
)

// restingStates holds the states that the server had not just replaced, by restingKey.
type restingStates map[string]restingState

func restingKey(name streamName, consumer string) string {
	return name.Account + "/" + name.Stream + "/" + consumer
}

// restingState is the CRC-32 that a consumer's state had while its directory had a time.
type restingState struct {
	DirTime int64
	Sum     uint32
}

func (s *Store) loadResting() {
	data, _ := os.ReadFile(filepath.Join(s.dir, restingFile))
	decodeDocument(data, &s.resting)
}

// followResting keeps the file of resting states current until ctx ends. An entry that has fallen
// behind names a time that its directory no longer has, so after a failure, such as for lack of
// descriptors, there is only less evidence.
func (s *Store) followResting(ctx context.Context) {
	for pause := time.Duration(0); ; {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
		resting := restingStates{}
		pause = restingInterval
		names, _ := s.streamNames()
		for _, name := range names {
			consumers, _ := subdirectories(s.consumerDir(name, ""))
			pause += time.Duration(1+len(consumers)) * perFile
			for _, consumer := range consumers {
				key := restingKey(name, consumer)
				if state, ok := readResting(s.consumerDir(name, consumer), s.resting[key]); ok {
					resting[key] = state
				}
			}
		}
		if !maps.Equal(resting, s.resting) && s.saveResting(resting) == nil {
			s.resting = resting
		}
	}
}

// saveResting writes in place, for the same reasons as save.
func (s *Store) saveResting(resting restingStates) error {
	f, err := os.OpenFile(filepath.Join(s.dir, restingFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(encodeDocument(resting))
	return errors.Join(err, f.Close())
}

// readResting returns false for a state that is missing, or too new for its time to be trusted.
func readResting(dir string, old restingState) (restingState, bool) {
	dirTime := modTime(dir)
	tick := clockTick
	if dirTime%int64(time.Second) == 0 { // the file system keeps whole seconds
		tick = 3 * time.Second
	}
	if dirTime == 0 || time.Since(time.Unix(0, dirTime)) <= tick {
		return old, false
	}
	if dirTime == old.DirTime {
		return old, true
	}
	state, err := readIfExists(filepath.Join(dir, stateFile))
	return restingState{dirTime, crc32.ChecksumIEEE(state)}, err == nil && state != nil && modTime(dir) == dirTime
}

// changedAtRest reports whether a consumer's state differs from its checksum, although the
// server has not replaced it.
func (in *inspection) changedAtRest(consumer, dir string, state []byte) bool {
	old, recorded := in.store.resting[restingKey(in.now.streamName, consumer)]
	return recorded && old.DirTime == modTime(dir) && old.Sum != crc32.ChecksumIEEE(state)
}
