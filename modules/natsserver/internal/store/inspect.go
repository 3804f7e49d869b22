package store

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// readAtOpen is how much Open reads of the blocks that look unchanged and that NATS will
// not read as it starts. The rest is read once the server is up.
const readAtOpen = 64 << 20

// inspection is the work of Open on one stream.
type inspection struct {
	store  *Store
	before *inventory
	old    *stream // nil if the inventory says nothing about the stream
	now    *stream

	delivered uint64 // the highest sequence that any consumer was given
	consumers int
	indexed   indexed // read only after a kill
	loss      loss
	repairs   []func() error // to run once the loss is on record
}

func (s *Store) inspect() error {
	before, known, err := s.load()
	if err != nil {
		return err
	}
	s.loadResting()
	names, err := s.streamNames()
	if err != nil {
		return err
	}
	remaining, allowance := before.byName(), int64(readAtOpen)
	for _, name := range names {
		in := &inspection{store: s, before: &before, old: remaining[name], now: &stream{streamName: name}}
		delete(remaining, name)
		if err := in.run(known, &allowance); err != nil {
			return fmt.Errorf("%v: %w", name, err)
		}
		s.inventory.Streams = append(s.inventory.Streams, in.now)
	}
	for name, old := range remaining {
		gone := loss{problems: []string{"its directory is gone"}}
		for _, b := range old.Blocks {
			gone.addRange(b.First, b.Last)
		}
		beingDeleted := modTime(s.streamDir(streamName{name.Account, "." + name.Stream})) != 0
		if len(gone.ranges) > 0 && !beingDeleted {
			if err := s.report(name, gone); err != nil {
				return err
			}
		}
	}
	return nil
}

func (in *inspection) run(known bool, allowance *int64) error {
	s, name := in.store, in.now.streamName
	dir := s.streamDir(name)
	m, err := s.readMeta(name)
	if err != nil {
		return err
	}
	matches, err := s.checkSum(dir, name.Stream, m.readable)
	if err != nil {
		return err
	}
	in.now.meta, in.now.Created = m, m.Created
	switch {
	case !matches || !m.readable:
		// NATS will not touch this stream, and the start fails on that. What is known of
		// it is kept for when its settings have been restored.
		in.now = cmp.Or(in.old, in.now)
		in.now.unloadable = true
		return nil
	case m.Replicas > 1:
		return nil // its peers repair it
	case modTime(filepath.Join(dir, "__new_msgs__")) != 0:
		return nil // NATS is about to finish a purge
	case in.old != nil && !in.old.Created.Equal(m.Created), in.old == nil && known && !in.before.Exact:
		in.old = &stream{streamName: name} // it was created after the inventory was taken
	}
	if err := s.finishBlocks(name); err != nil {
		return err
	}
	if err := s.keyEmptyBlocks(name); err != nil {
		return err
	}
	if err := s.decompressLastBlock(name, m); err != nil {
		return err
	}
	in.now.Blocks, err = s.listBlocks(name)
	if err != nil {
		return err
	}
	if err := in.readFiles(allowance); err != nil {
		return err
	}
	if len(in.loss.ranges)+len(in.loss.problems) == 0 {
		return nil
	}
	if err := s.report(name, in.loss); err != nil || !s.tested {
		return err
	}
	return in.repair()
}

func (in *inspection) readFiles(allowance *int64) error {
	if err := in.readBlocks(allowance); err != nil {
		return err
	}
	if err := in.readConsumers(); err != nil {
		return err
	}
	if in.old != nil && !in.before.Exact {
		index, _ := in.store.readIndex(in.now.streamName)
		in.indexed = parseIndex(index)
	}
	in.findMissing()
	return nil
}

// readBlocks fills in the entries of the blocks, and notes their damage.
func (in *inspection) readBlocks(allowance *int64) error {
	s, name, blocks := in.store, in.now.streamName, in.now.Blocks
	mayTrust := in.old != nil && len(blocks) > 0 && s.indexIsCurrent(name, blocks[len(blocks)-1]) &&
		slices.EqualFunc(blocks, in.old.Blocks, func(b, old block) bool {
			return b.Index == old.Index && b.unchangedFrom(old) && !old.Suspect
		})
	damaged := map[int][]damage{}
	for i, b := range blocks {
		if mayTrust && *allowance < b.Size {
			blocks[i] = in.old.Blocks[i]
			blocks[i].info = b.info
			s.unread = append(s.unread, blockName{name, b.Index})
			continue
		}
		*allowance -= b.Size
		c, err := s.readBlock(name, b, i == len(blocks)-1)
		if err != nil {
			return err
		}
		blocks[i] = c.block
		if len(c.damage) > 0 {
			damaged[i] = c.damage
			blocks[i].Suspect = !s.tested // it stays damaged
			in.noteDamagedBlock(b, i == len(blocks)-1)
		}
	}
	if len(damaged) > 0 && mayTrust && len(s.unread) > 0 && s.unread[len(s.unread)-1].streamName == name {
		// The repair will make NATS read every block, so each must be known to be intact.
		s.unread = slices.DeleteFunc(s.unread, func(n blockName) bool { return n.streamName == name })
		return in.readAllBlocksAgain()
	}
	for _, i := range slices.Sorted(maps.Keys(damaged)) {
		for _, d := range damaged[i] {
			in.addDamagedRange(i, d)
		}
	}
	return nil
}

func (in *inspection) readAllBlocksAgain() (err error) {
	in.loss, in.repairs = loss{}, nil
	in.now.Blocks, err = in.store.listBlocks(in.now.streamName)
	if err != nil {
		return err
	}
	unlimited := int64(1 << 62)
	return in.readBlocks(&unlimited)
}

func (in *inspection) noteDamagedBlock(b block, last bool) {
	s, file := in.store, blockName{in.now.streamName, b.Index}
	in.loss.addFiles(file.file()+" is damaged", file.file(), file.keyFile())
	in.repairs = append(in.repairs, func() error {
		// It is read again so that only one block is in memory at a time.
		c, err := s.readBlock(file.streamName, b, last)
		if err != nil {
			return err
		}
		return s.writeBlock(file, c.intact)
	})
}

// addDamagedRange adds the sequences between the intact records around d, in block i.
func (in *inspection) addDamagedRange(i int, d damage) {
	after, before := d.after, d.before
	for j := i - 1; after == 0 && j >= 0; j-- {
		after = in.now.Blocks[j].Last
	}
	for j := i + 1; before == 0 && j < len(in.now.Blocks); j++ {
		before = in.now.Blocks[j].First
	}
	first, last := after+1, before-1
	if before == 0 { // the damage ends the stream, and held at least one record
		last = first
	}
	if in.old != nil {
		if j, found := findBlock(in.old.Blocks, in.now.Blocks[i].Index); found {
			first = max(first, in.old.Blocks[j].First)
		}
	}
	in.loss.addRange(first, last)
}

func (in *inspection) oldHighest() uint64 {
	if in.old == nil {
		return 0
	}
	return in.old.highest()
}

func (in *inspection) repair() error {
	s, name := in.store, in.now.streamName
	blocksChange := len(in.loss.ranges) > 0 || slices.ContainsFunc(in.loss.files, func(file string) bool { return filepath.Ext(file) == ".blk" })
	if blocksChange {
		if err := removeIfExists(s.indexPath(name)); err != nil {
			return err
		}
	}
	for _, repair := range in.repairs {
		if err := repair(); err != nil {
			return err
		}
	}
	if n := len(in.loss.ranges); n > 0 && in.loss.ranges[n-1].last > in.now.highest() {
		return in.holdSequence(in.loss.ranges[n-1].last)
	}
	return nil
}

// holdSequence adds a block that makes the stream go on after sequence.
func (in *inspection) holdSequence(sequence uint64) error {
	s, name, blocks := in.store, in.now.streamName, in.now.Blocks
	file := blockName{name, 1}
	if n := len(blocks); n > 0 {
		// A torn end is allowed only in the last block, which this one is about to stop being.
		last := blocks[n-1]
		lastFile := blockName{name, last.Index}
		if last.End < last.Size && !slices.Contains(in.loss.files, lastFile.file()) {
			if err := os.Truncate(s.blockPath(lastFile), last.End); err != nil {
				return err
			}
		}
		file.index = last.Index + 1
	}
	return s.writeBlock(file, placeholder(file.hash(), sequence, time.Now().UnixNano()))
}
