package store

import (
	"encoding/json"
	"hash/crc32"
	"io"
	"path/filepath"
	"slices"
	"time"
)

const (
	inventoryFile   = "keelson.inventory"
	inventoryFormat = 1
)

// inventory is what the store held at one moment.
type inventory struct {
	Format int
	Taken  time.Time
	// Exact says that the server had stopped, so that nothing can rightly have changed since.
	Exact bool
	// LockTime and DirTime are the modification times of the lock and of NATS's directory.
	// Each start of a server changes the second, and only a copy of the store changes both.
	LockTime, DirTime int64
	Streams           []*stream
}

// stream is what the inventory knows of one stream.
type stream struct {
	streamName
	// Created tells a stream from an earlier one of the same name.
	Created time.Time
	Blocks  []block
	// Consumers holds the CRC-32 of each durable consumer's state, in an exact inventory.
	Consumers map[string]uint32 `json:",omitempty"`
	// Settled says that Blocks shows whatever the writes in them have made the server remove.
	Settled bool `json:",omitempty"`

	meta       meta
	unloadable bool  // its settings are damaged, so the entry is kept as it was
	quiet      bool  // it had not changed when it was last looked at
	dirTime    int64 // of the blocks' directory, when it was last listed
}

// highest is the last sequence that the stream had given out.
func (s *stream) highest() uint64 {
	var highest uint64
	for _, b := range s.Blocks {
		highest = max(highest, b.Last, b.Tombstone)
	}
	return highest
}

func (s *stream) highestTombstone() uint64 {
	var highest uint64
	for _, b := range s.Blocks {
		highest = max(highest, b.Tombstone)
	}
	return highest
}

// mayBeRemoving reports whether, at time t, a write that the entry shows may have had removals still to come.
func (s *stream) mayBeRemoving(t time.Time) bool {
	return !s.Settled && slices.ContainsFunc(s.Blocks, func(b block) bool { return t.Sub(time.Unix(0, b.ModTime)) < settleTime })
}

func (inv *inventory) byName() map[streamName]*stream {
	streams := make(map[streamName]*stream, len(inv.Streams))
	for _, s := range inv.Streams {
		streams[s.streamName] = s
	}
	return streams
}

// load returns false if there is no inventory that says anything about today's files.
func (s *Store) load() (inventory, bool, error) {
	data, err := io.ReadAll(s.file)
	if err != nil {
		return inventory{}, false, err
	}
	var inv inventory
	readable := decodeDocument(data, &inv) && inv.Format == inventoryFormat
	// A server that keeps no inventory, such as an older release, has run here since.
	lockTime, dirTime := s.times()
	outdated := lockTime == inv.LockTime && dirTime != inv.DirTime && !s.lostAnAccount(inv)
	if !readable || outdated {
		return inventory{}, false, nil
	}
	return inv, true, nil
}

// lostAnAccount reports whether the directory of an account that had messages is gone. That
// changes the time of NATS's directory too, and must not pass for the work of another server.
func (s *Store) lostAnAccount(inv inventory) bool {
	return slices.ContainsFunc(inv.Streams, func(st *stream) bool {
		return st.highest() > 0 && modTime(filepath.Join(s.dir, "jetstream", st.Account)) == 0
	})
}

func (s *Store) times() (lock, dir int64) {
	return modTime(filepath.Join(s.dir, lockFile)), modTime(filepath.Join(s.dir, "jetstream"))
}

// save writes the inventory in place, which needs no new descriptor and does not make
// the file system commit as a rename would. If it fails, as on a full disk, it empties
// the file: an inventory that has fallen behind would report losses that are none.
func (s *Store) save() {
	inv := &s.inventory
	inv.Format, inv.Taken = inventoryFormat, time.Now()
	inv.LockTime, inv.DirTime = s.times()
	if _, err := s.file.WriteAt(encodeDocument(inv), 0); err != nil {
		_ = s.file.Truncate(0)
	}
}

// encodeDocument returns the length and the CRC-32 of v's JSON, in four bytes each, and then the JSON.
func encodeDocument(v any) []byte {
	document, _ := json.Marshal(v) // the types here always can be; an empty document cannot be decoded
	head := le.AppendUint32(le.AppendUint32(nil, uint32(len(document))), crc32.ChecksumIEEE(document))
	return append(head, document...)
}

func decodeDocument(data []byte, v any) bool {
	if len(data) < 8 {
		return false
	}
	length, sum, document := le.Uint32(data), le.Uint32(data[4:]), data[8:]
	return int64(length) <= int64(len(document)) && crc32.ChecksumIEEE(document[:length]) == sum && json.Unmarshal(document[:length], v) == nil
}

// sync ignores a failure, after which a power cut leaves an earlier inventory.
func (s *Store) sync() { _ = s.file.Sync() }
