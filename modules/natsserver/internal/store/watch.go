package store

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"
)

const (
	// The inventory is taken busyInterval after any activity, and else every idleInterval.
	// A large store waits longer, by perFile for each stream and block, to keep the cost
	// near a hundredth of one core.
	busyInterval = 20 * time.Millisecond
	idleInterval = time.Second
	perFile      = 200 * time.Microsecond

	// The removals that a write causes follow its sync. If the server cannot be asked, they are
	// taken to be over after settleTime.
	settleTime = 5 * time.Second

	// A modification time this recent may stay the same through one more change.
	clockTick = 50 * time.Millisecond
)

// Touch says that the files may be about to change. It is cheap enough for each write.
func (s *Store) Touch() { signal(s.active) }

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Watch keeps the inventory current while the server runs, and reads the blocks that
// Open did not. It returns nil when ctx ends, and an error when it finds damage, which
// the next Open reports and repairs.
//
// awaitWrite waits for the write to a stream that is under way, if any. It reports false if it cannot.
func (s *Store) Watch(ctx context.Context, awaitWrite func(account, stream string) bool) error {
	ctx, cancel := context.WithCancel(ctx)
	var others sync.WaitGroup
	others.Go(func() { s.verifyBlocks(ctx) })
	others.Go(func() { s.followResting(ctx) })
	defer others.Wait()
	defer cancel()

	lastChange, synced, turns := time.Now(), time.Now(), 0
	for {
		// Until the inventory is synced, a power cut leaves an earlier one.
		due := time.Since(synced) > settleTime && synced.Sub(lastChange) <= settleTime
		changed, pause := s.update(due, s.awaitWrites(awaitWrite))
		if due {
			s.sync()
			synced = time.Now()
		}
		if changed {
			lastChange, turns = time.Now(), 2 // one to see that the stream is quiet, and one to settle it
		}
		if turns > 0 {
			turns--
			s.Touch()
		}
		select {
		case <-s.active:
		case <-time.After(idleInterval):
		case err := <-s.damaged:
			return err
		case <-ctx.Done():
			return nil
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil
		}
	}
}

// awaitWrites returns the streams that have become quiet, once the writes that the inventory
// has seen are over. Only Watch changes what it reads of them.
// It does not hold mu as it waits, since a server that finds damage needs that.
func (s *Store) awaitWrites(awaitWrite func(account, stream string) bool) []*stream {
	s.mu.Lock()
	streams := slices.DeleteFunc(slices.Clone(s.inventory.Streams), func(st *stream) bool { return !st.quiet || st.Settled })
	s.mu.Unlock()
	return slices.DeleteFunc(streams, func(st *stream) bool { return st.mayBeRemoving(time.Now()) && !awaitWrite(st.Account, st.Stream) })
}

// update takes the inventory, and says how long to wait before the next. It saves the
// inventory if that has changed, or if told to. awaited is the result of awaitWrites.
func (s *Store) update(save bool, awaited []*stream) (changed bool, pause time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// After a failure, such as for lack of descriptors, the next turn tries again.
	changed, err := s.refresh(false)
	for _, st := range awaited {
		st.Settled = st.quiet && err == nil
		save = save || st.Settled
	}
	_, dirTime := s.times()
	if changed || err == nil && (save || dirTime != s.inventory.DirTime) {
		s.save()
	}
	pause = busyInterval
	for _, st := range s.inventory.Streams {
		pause += time.Duration(1+len(st.Blocks)) * perFile
	}
	return changed, min(pause, idleInterval)
}

// refresh brings the inventory in memory up to date. final says that the server has stopped.
func (s *Store) refresh(final bool) (changed bool, err error) {
	names, err := s.streamNames()
	if err != nil {
		return false, err
	}
	old := s.inventory.byName()
	changed = len(names) != len(old)
	streams := make([]*stream, len(names))
	for i, name := range names {
		st := old[name]
		if st == nil {
			st, changed = &stream{streamName: name}, true
		}
		streamChanged, streamErr := s.refreshStream(st, final)
		st.quiet = !streamChanged && streamErr == nil
		st.Settled = st.Settled && st.quiet
		streams[i], changed, err = st, changed || streamChanged, errors.Join(err, streamErr)
	}
	s.inventory.Streams = streams
	return changed, err
}

func (s *Store) refreshStream(st *stream, final bool) (changed bool, err error) {
	// Adding, removing or replacing a block changes its directory. Otherwise only the
	// last block can have changed.
	dirTime := modTime(filepath.Join(s.streamDir(st.streamName), "msgs"))
	if !final && dirTime == st.dirTime {
		return s.refreshLastBlock(st)
	}
	if st.unloadable && len(st.Blocks) > 0 && !s.sumMatches(st.streamName) {
		return false, nil
	}
	settled := time.Since(time.Unix(0, dirTime)) > clockTick
	m, err := s.readMeta(st.streamName)
	if err != nil || !m.readable {
		return false, err
	}
	if !m.Created.Equal(st.Created) || m.Replicas > 1 {
		changed = len(st.Blocks) > 0
		*st = stream{streamName: st.streamName, Created: m.Created}
	}
	st.meta, st.Consumers = m, nil
	if m.Replicas <= 1 {
		blocksChanged, err := s.refreshBlocks(st)
		if err != nil {
			return changed, err
		}
		changed = changed || blocksChanged
	}
	if settled {
		st.dirTime = dirTime
	}
	if final && m.Replicas <= 1 {
		st.Consumers, err = s.consumerSums(st.streamName)
	}
	return changed, err
}

func (s *Store) refreshLastBlock(st *stream) (changed bool, err error) {
	if len(st.Blocks) == 0 {
		return false, nil
	}
	last := &st.Blocks[len(st.Blocks)-1]
	info, err := os.Stat(s.blockPath(blockName{st.streamName, last.Index}))
	if err != nil {
		return false, err
	}
	old := *last
	if info.Size() < old.End && info.Size() < old.Size && os.SameFile(old.info, info) {
		s.markSuspect(blockName{st.streamName, last.Index}, last) // it was cut in place
	}
	*last, err = s.refreshBlock(st, old, newBlock(last.Index, info))
	return !last.unchangedFrom(old), err
}

func (s *Store) refreshBlocks(st *stream) (changed bool, err error) {
	listed, err := s.listBlocks(st.streamName)
	if err != nil {
		return false, err
	}
	blocks := make([]block, 0, len(listed))
	for _, now := range listed {
		var old block
		if i, found := findBlock(st.Blocks, now.Index); found {
			old = st.Blocks[i]
		}
		b, err := s.refreshBlock(st, old, now)
		if errors.Is(err, fs.ErrNotExist) {
			continue // the server has just removed it
		} else if err != nil {
			return false, err
		}
		blocks, changed = append(blocks, b), changed || !b.unchangedFrom(old)
	}
	changed = changed || len(blocks) != len(st.Blocks)
	st.Blocks = blocks
	return changed, nil
}

// refreshBlock returns the entry for a file that was old and is now. It reads no more
// than it must.
func (s *Store) refreshBlock(st *stream, old, now block) (block, error) {
	switch {
	case old.Suspect, now.unchangedFrom(old):
		return old, nil
	case now.Size > old.Size && old.End <= old.Size && os.SameFile(old.info, now.info):
		return s.readAppended(st.streamName, old, now)
	}
	c, err := s.readBlock(st.streamName, now, true)
	if err != nil {
		return old, err
	}
	return c.block, nil
}
