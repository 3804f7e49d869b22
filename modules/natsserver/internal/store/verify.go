package store

import (
	"context"
	"fmt"
	"path/filepath"
	"time"
)

// Between these bounds, reading every block again takes a thousandth of the time.
const (
	minVerifyInterval = 5 * time.Second
	maxVerifyInterval = 24 * time.Hour
)

// Verify has every block read, since the server has met a damaged record.
func (s *Store) Verify() { signal(s.verify) }

// verifyBlocks reads the blocks that Open trusted, and then all of them from time to time.
// Nothing else would find damage that appears later: the server steps over a record with
// a wrong checksum, and says nothing.
func (s *Store) verifyBlocks(ctx context.Context) {
	s.mu.Lock()
	blocks := s.unread
	s.mu.Unlock()
	for {
		var busy time.Duration
		for _, file := range blocks {
			began := time.Now()
			s.verifyBlock(file)
			took := time.Since(began)
			busy += took
			select {
			case <-time.After(3 * took): // leaves most of the disk to the program
			case <-ctx.Done():
				return
			}
		}
		select {
		case <-time.After(min(max(1000*busy, minVerifyInterval), maxVerifyInterval)):
		case <-s.verify:
		case <-ctx.Done():
			return
		}
		blocks = s.allBlocks()
	}
}

func (s *Store) verifyBlock(file blockName) {
	s.mu.Lock()
	st, entry := s.entry(file)
	if entry == nil {
		s.mu.Unlock()
		return
	}
	last, dirTime, isLast := entry.Last, st.dirTime, entry == &st.Blocks[len(st.Blocks)-1]
	s.mu.Unlock()

	c, err := s.readBlock(file.streamName, block{Index: file.index}, isLast)
	// The server shortens a block only by replacing it, which changes the directory.
	cut := c.Last < last && modTime(filepath.Dir(s.blockPath(file))) == dirTime
	if err == nil && (len(c.damage) > 0 || cut) {
		s.suspect(file)
	}
}

// entry returns nil for a block that is not in the inventory. The caller holds mu.
func (s *Store) entry(file blockName) (*stream, *block) {
	for _, st := range s.inventory.Streams {
		if st.streamName != file.streamName {
			continue
		}
		if i, found := findBlock(st.Blocks, file.index); found {
			return st, &st.Blocks[i]
		}
	}
	return nil, nil
}

func (s *Store) allBlocks() []blockName {
	s.mu.Lock()
	defer s.mu.Unlock()
	var names []blockName
	for _, st := range s.inventory.Streams {
		for _, b := range st.Blocks {
			names = append(names, blockName{st.streamName, b.Index})
		}
	}
	return names
}

// suspect ends Watch, so that the server is restarted and the block repaired.
func (s *Store) suspect(file blockName) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, entry := s.entry(file); entry != nil {
		s.markSuspect(file, entry)
	}
}

func (s *Store) markSuspect(file blockName, entry *block) {
	if entry.Suspect {
		return
	}
	entry.Suspect = true
	s.save()
	select {
	case s.damaged <- fmt.Errorf("%v: %s is damaged", file.streamName, file.file()):
	default:
	}
}

// Preserve is for a block that the server is about to cut off at a damaged record. It
// keeps a copy, and ends Watch.
func (s *Store) Preserve(path string) error {
	streamDir := filepath.Dir(filepath.Dir(path))
	name := streamName{filepath.Base(filepath.Dir(filepath.Dir(streamDir))), filepath.Base(streamDir)}
	index, ok := blockIndex(filepath.Base(path))
	file := blockName{name, index}
	if !ok || modTime(s.blockPath(file)) == 0 {
		return nil // it is a file of a cluster's log, which the peers repair
	}
	s.suspect(file)
	var l loss
	l.addFiles(file.file()+" was damaged while the server ran, and the server cut it off there", file.file(), file.keyFile())
	return s.report(name, l)
}
