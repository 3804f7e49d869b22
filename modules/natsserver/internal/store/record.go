package store

import (
	"crypto/sha256"
	"encoding/binary"
	"hash"

	"github.com/minio/highwayhash"
)

// A block file is a row of records, each of which is, with numbers in little endian:
//
//	length(4) sequence(8) time(8) subject length(2) subject [header length(4) header] data checksum(8)
//
// The checksum covers everything but the three lengths.
const (
	headSize     = 22
	checksumSize = 8
	emptySize    = headSize + checksumSize

	hasHeaderBit = 1 << 31 // in the length
	erasedBit    = 1 << 63 // in the sequence: the record only holds that sequence's place
	tombstoneBit = 1 << 62 // in the sequence: the record deletes an earlier message
)

var le = binary.LittleEndian

type record struct {
	size      int
	sequence  uint64
	time      int64
	tombstone bool
}

// newHash returns NATS's checksum for the file that key stands for.
func newHash(key string) hash.Hash64 {
	sum := sha256.Sum256([]byte(key))
	h, _ := highwayhash.New64(sum[:]) // only a key of another length is refused
	return h
}

func checksum(h hash.Hash64, data []byte) []byte {
	h.Reset()
	h.Write(data)
	return h.Sum(nil)
}

// declaredSize is the length that the record at the start of data gives itself.
func declaredSize(data []byte) int {
	if len(data) < 4 {
		return 0
	}
	return int(le.Uint32(data) &^ hasHeaderBit)
}

// readRecord reads the record at the start of data, if that is intact.
func readRecord(h hash.Hash64, data []byte) (record, bool) {
	return readRecordOfSize(h, data, declaredSize(data))
}

func readRecordOfSize(h hash.Hash64, data []byte, size int) (record, bool) {
	if size < emptySize || size > len(data) {
		return record{}, false
	}
	subjectEnd, end := headSize+int(le.Uint16(data[20:])), size-checksumSize
	rest := subjectEnd
	if le.Uint32(data)&hasHeaderBit != 0 {
		rest += 4
		if rest > end || int64(le.Uint32(data[subjectEnd:])) > int64(end-rest) {
			return record{}, false
		}
	}
	if rest > end {
		return record{}, false
	}
	h.Reset()
	h.Write(data[4:20])
	h.Write(data[headSize:subjectEnd])
	h.Write(data[rest:end])
	if h.Sum64() != le.Uint64(data[end:]) {
		return record{}, false
	}
	sequence := le.Uint64(data[4:])
	return record{
		size: size, time: int64(le.Uint64(data[12:])),
		sequence: sequence &^ (erasedBit | tombstoneBit), tombstone: sequence&tombstoneBit != 0,
	}, true
}

// skipDamage returns the offset of the next intact record in data, which begins with a
// damaged one, or else the length of data.
func skipDamage(h hash.Hash64, data []byte) int {
	if size := declaredSize(data); size >= emptySize && size < len(data) {
		if _, ok := readRecord(h, data[size:]); ok {
			return size
		}
	}
	// Data that looks like the heads of many long records must not take quadratic time.
	allowance := 64 * len(data)
	for offset := 1; offset+emptySize <= len(data) && allowance > 0; offset++ {
		rest := data[offset:]
		size, sequence := declaredSize(rest), le.Uint64(rest[4:])&^(erasedBit|tombstoneBit)
		if size < emptySize || size > len(rest) || sequence == 0 {
			continue
		}
		next := rest[size:]
		if len(next) >= 4 && declaredSize(next) < emptySize {
			continue
		}
		if _, ok := readRecord(h, rest); ok {
			return offset
		}
		allowance -= size
	}
	return len(data)
}

// isTorn reports whether tail, which ends the stream and is no intact record, is what an
// unfinished write leaves. A kill leaves the record short, and a power cut may leave
// zeros for the sectors that were not written. raw is tail before any decryption.
func isTorn(h hash.Hash64, tail, raw []byte) bool {
	if _, whole := readRecordOfSize(h, tail, len(tail)); whole {
		return false // only its length is damaged
	}
	return len(tail) < emptySize || declaredSize(tail) > len(tail) ||
		le.Uint64(raw) == 0 || le.Uint64(raw[len(raw)-checksumSize:]) == 0
}

// placeholder is a record with no message. It keeps NATS from giving out a lost sequence
// again, which consumers and clients would take for the message that they have seen.
func placeholder(h hash.Hash64, sequence uint64, time int64) []byte {
	data := le.AppendUint32(nil, emptySize)
	data = le.AppendUint64(data, sequence|erasedBit)
	data = le.AppendUint64(data, uint64(time))
	sum := checksum(h, data[4:])
	return append(le.AppendUint16(data, 0), sum...)
}
