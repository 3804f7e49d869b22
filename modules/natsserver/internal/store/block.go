package store

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/klauspost/compress/s2"
	"github.com/nats-io/nats-server/v2/server"
)

// blockName is a block's place in the store.
type blockName struct {
	streamName
	index int
}

func (n blockName) file() string      { return filepath.Join("msgs", strconv.Itoa(n.index)+".blk") }
func (n blockName) hash() hash.Hash64 { return newHash(fmt.Sprintf("%s-%d", n.Stream, n.index)) }

func (s *Store) blockPath(n blockName) string {
	return filepath.Join(s.streamDir(n.streamName), n.file())
}

// block is what the inventory knows of one file of messages.
type block struct {
	Index   int
	Size    int64
	ModTime int64
	// End is the offset after the last intact record, from which reading goes on as the
	// file grows.
	End int64

	First, Last uint64 // sequences, and 0 if the block has held no message
	FirstTime   int64
	Tombstone   uint64 // the highest sequence that the block deletes

	// Suspect makes the next Open read the block, and until then keeps this entry as it is.
	Suspect bool

	info os.FileInfo // nil in an entry that was loaded
}

func (b *block) add(r record) {
	switch {
	case r.tombstone:
		b.Tombstone = max(b.Tombstone, r.sequence)
	case b.First == 0:
		b.First, b.Last, b.FirstTime = r.sequence, r.sequence, r.time
	default:
		b.Last = max(b.Last, r.sequence)
	}
}

// addIntact adds the records of data as far as they are intact, and returns their length.
func (b *block) addIntact(h hash.Hash64, data []byte) int {
	offset := 0
	for {
		r, ok := readRecord(h, data[offset:])
		if !ok {
			return offset
		}
		b.add(r)
		offset += r.size
	}
}

func (b block) unchangedFrom(old block) bool { return b.Size == old.Size && b.ModTime == old.ModTime }

// listBlocks returns a stream's blocks in order, with nothing read from them yet.
func (s *Store) listBlocks(name streamName) ([]block, error) {
	entries, err := os.ReadDir(filepath.Join(s.streamDir(name), "msgs"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var blocks []block
	for _, entry := range entries {
		index, ok := blockIndex(entry.Name())
		if !ok || entry.IsDir() {
			continue
		}
		info, err := entry.Info()
		if errors.Is(err, fs.ErrNotExist) {
			continue // the server has just removed it
		} else if err != nil {
			return nil, err
		}
		blocks = append(blocks, newBlock(index, info))
	}
	slices.SortFunc(blocks, func(a, b block) int { return cmp.Compare(a.Index, b.Index) })
	return blocks, nil
}

func newBlock(index int, info os.FileInfo) block {
	return block{Index: index, Size: info.Size(), ModTime: info.ModTime().UnixNano(), info: info}
}

func blockIndex(file string) (int, bool) {
	number, isBlock := strings.CutSuffix(file, ".blk")
	index, err := strconv.Atoi(number)
	return index, isBlock && err == nil
}

func findBlock(blocks []block, index int) (int, bool) {
	return slices.BinarySearchFunc(blocks, index, func(b block, index int) int { return cmp.Compare(b.Index, index) })
}

// decompress returns the records of a block, which a stream with compression rewrites
// once it is full. Of a damaged one it returns what can be read, and false.
func decompress(data []byte) (records []byte, whole bool) {
	rest, compressed := bytes.CutPrefix(data, []byte("cmp\x01"))
	_, n := binary.Uvarint(rest)
	if !compressed || n <= 0 || len(rest) < n+checksumSize {
		return data, true
	}
	end := len(rest) - checksumSize
	records, err := io.ReadAll(s2.NewReader(bytes.NewReader(rest[n:end])))
	return append(records, rest[end:]...), err == nil
}

// damage is a stretch of a block that holds no intact record.
type damage struct {
	// after and before are the sequences around it, and 0 at the edges of the block.
	after, before uint64
}

// contents is a block as it was read.
type contents struct {
	block
	damage []damage
	intact []byte // the records without the damage

	compressed bool
}

// readBlock reads all of a block. Only the last one of a stream may end in a torn write.
func (s *Store) readBlock(name streamName, b block, last bool) (contents, error) {
	file := blockName{name, b.Index}
	raw, err := os.ReadFile(s.blockPath(file))
	if err != nil {
		return contents{}, err
	}
	key, err := s.blockKey(file)
	if err != nil {
		return contents{}, err
	}
	plain := key.xor(raw, 0)
	data, whole := decompress(plain)
	// What cannot be decrypted must not pass for a torn write.
	mayBeTorn := last && whole && (key.seed != nil || s.encryption.Key == "" || modTime(filepath.Join(s.streamDir(name), keyFile)) == 0)
	h, c := file.hash(), contents{block: b, compressed: len(plain) != len(data)}
	if c.compressed {
		raw = data
	}
	offset := c.addIntact(h, data)
	c.End = int64(offset)
	intact := data[:offset]
	for offset < len(data) {
		next := offset + skipDamage(h, data[offset:])
		if next == len(data) && mayBeTorn && isTorn(h, data[offset:], raw[offset:]) {
			break
		}
		var following block
		offset = next + following.addIntact(h, data[next:])
		c.damage = append(c.damage, damage{after: c.Last, before: following.First})
		if c.First == 0 {
			c.First, c.FirstTime = following.First, following.FirstTime
		}
		c.Last, c.Tombstone = max(c.Last, following.Last), max(c.Tombstone, following.Tombstone)
		intact = append(intact, data[next:offset]...)
	}
	if !s.tested && len(intact) == 0 {
		c.damage = nil // more likely a format of a later NATS than a block with nothing left
	}
	c.intact = intact
	return c, nil
}

// decompressLastBlock is for a kill that came after a full block was compressed, and before the next
// had a record. NATS would drop the next, append to the compressed one, and so destroy it.
func (s *Store) decompressLastBlock(name streamName, m meta) error {
	if m.Compression == server.NoCompression || !s.tested {
		return nil
	}
	blocks, err := s.listBlocks(name)
	for i, b := range slices.Backward(blocks) {
		c, err := s.readBlock(name, b, i == len(blocks)-1)
		switch {
		case err != nil, len(c.damage) > 0: // the repair leaves it decompressed
			return err
		case c.compressed:
			return s.writeBlock(blockName{name, b.Index}, c.intact)
		case c.End > 0:
			return nil
		}
	}
	return err
}

// readAppended brings old up to date with now, the same file after it has grown.
func (s *Store) readAppended(name streamName, old, now block) (block, error) {
	file := blockName{name, now.Index}
	data, err := s.readPart(file, old.End, now.Size)
	if err != nil {
		return old, err
	}
	old.End += int64(old.addIntact(file.hash(), data))
	old.Size, old.ModTime, old.info = now.Size, now.ModTime, now.info
	return old, nil
}

// readPart returns a block's bytes between two offsets, decrypted, as far as it has them.
func (s *Store) readPart(file blockName, from, to int64) ([]byte, error) {
	f, err := os.Open(s.blockPath(file))
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data := make([]byte, to-from)
	n, err := f.ReadAt(data, from)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	key, err := s.blockKey(file)
	return key.xor(data[:n], from), err
}
