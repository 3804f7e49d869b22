package store

import (
	"bytes"
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"

	"github.com/nats-io/nats-server/v2/server/avl"
)

// NATS writes an index of each stream at a stop, every few minutes, and before it answers a purge.

func (s *Store) indexPath(name streamName) string {
	return filepath.Join(s.streamDir(name), "msgs", "index.db")
}

// readIndex returns nil unless the index is intact. converts says that NATS will give the stream another key.
func (s *Store) readIndex(name streamName) (index []byte, converts bool) {
	data, err := os.ReadFile(s.indexPath(name))
	end := len(data) - checksumSize
	if err != nil || end < checksumSize || !bytes.Equal(checksum(newHash(name.Stream), data[:end]), data[end:]) {
		return nil, false
	}
	key, err := s.readKey(filepath.Join(s.streamDir(name), keyFile), name.Account, name.Stream)
	if err != nil {
		return nil, false
	}
	index, _ = key.open(data[:end])
	return index, key.outdated
}

// indexIsCurrent reports whether NATS will trust its index of the stream. It then reads
// no block as it starts, and so cuts none off.
func (s *Store) indexIsCurrent(name streamName, last block) bool {
	index, converts := s.readIndex(name)
	if converts || last.Size < checksumSize {
		return false
	}
	lastChecksum, err := s.readPart(blockName{name, last.Index}, last.Size-checksumSize, last.Size)
	return err == nil && len(lastChecksum) == checksumSize && bytes.HasSuffix(index, lastChecksum)
}

// indexed is what a stream held when its index was written. The zero value tells nothing.
type indexed struct {
	last   uint64
	blocks []sequences
}

// lacks reports whether the server had by then removed all of these messages.
func (x indexed) lacks(missing sequences) bool {
	return missing.last <= x.last && !slices.ContainsFunc(x.blocks, func(b sequences) bool {
		return max(b.first, missing.first) <= min(b.last, missing.last)
	})
}

func parseIndex(index []byte) indexed {
	const magic, version = 11, 4
	rest, ok := bytes.CutPrefix(index, []byte{magic, version})
	skip := func(n uint64) {
		ok = ok && n <= uint64(len(rest))
		rest = rest[min(n, uint64(len(rest))):]
	}
	numbers := func(count int) (read [9]uint64) {
		for i := range count {
			number, n := binary.Uvarint(rest)
			read[i], rest, ok = number, rest[max(n, 0):], ok && n > 0
		}
		return read
	}
	head := numbers(7) // messages, bytes, first sequence and time, last sequence and time, subjects
	x := indexed{last: head[4]}
	for n := head[6]; n > 0 && ok; n-- {
		skip(numbers(1)[0]) // the subject
		numbers(3)
	}
	for n := numbers(1)[0]; n > 0 && ok; n-- {
		b := numbers(9) // index, bytes, first sequence and time, last sequence and time, deleted, and two counts
		if b[1] > 0 {
			x.blocks = append(x.blocks, sequences{b[2], b[4]})
		}
		if b[6] > 0 {
			_, size, err := avl.Decode(rest)
			ok = ok && err == nil
			skip(uint64(size))
		}
	}
	if !ok {
		return indexed{}
	}
	return x
}
