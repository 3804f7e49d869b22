package store

import (
	"hash/crc32"
	"maps"
	"path/filepath"
	"time"
)

// A consumer's state has no checksum, and one wrong bit in it can skip messages. The server
// replaces the file by a rename, which changes the time of its directory. So for as long as that
// time stays, the inventory can hold the checksum, and it is still good after a kill.

const (
	restingInterval = 250 * time.Millisecond
	// maxResting bounds the consumers of one stream that are followed, since each lengthens
	// the inventory, which is written often.
	maxResting = 1000
)

// restingState is the CRC-32 that a consumer's state had while its directory had a time.
type restingState struct {
	DirTime int64
	Sum     uint32
}

// refreshResting brings the resting states up to date, if it is time to.
func (s *Store) refreshResting() (changed bool) {
	if time.Now().Before(s.restingDue) {
		return false
	}
	pause := restingInterval
	for _, st := range s.inventory.Streams {
		if st.meta.encrypted || st.meta.Replicas > 1 {
			continue
		}
		// After a failure, such as for lack of descriptors, there is only less evidence.
		consumers, _ := subdirectories(s.consumerDir(st.streamName, ""))
		pause += time.Duration(len(consumers)) * perFile
		resting := map[string]restingState{}
		for _, consumer := range consumers[:min(len(consumers), maxResting)] {
			if state, ok := readResting(s.consumerDir(st.streamName, consumer), st.Resting[consumer]); ok {
				resting[consumer] = state
			}
		}
		changed = changed || !maps.Equal(resting, st.Resting)
		st.Resting = resting
	}
	s.restingDue = time.Now().Add(pause)
	return changed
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

// changedAtRest reports whether a consumer's state differs from the inventory, although the
// server has not replaced it.
func (in *inspection) changedAtRest(consumer, dir string, state []byte) bool {
	if in.old == nil {
		return false
	}
	old, recorded := in.old.Resting[consumer]
	return recorded && old.DirTime == modTime(dir) && old.Sum != crc32.ChecksumIEEE(state)
}
