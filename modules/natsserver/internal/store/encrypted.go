package store

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
)

// linksDir holds a second name for each encrypted block while the server recovers. That
// shows where recovery has cut a block off, even if it then removes the block.
const linksDir = "keelson.links"

// linkedBlock is an encrypted block, of which the first size bytes were acknowledged.
type linkedBlock struct {
	blockName
	link string
	size int64
}

// compareSizes is all that can be done for an encrypted stream before the server starts.
func (in *inspection) compareSizes() {
	if in.old == nil {
		return
	}
	s := in.store
	for _, old := range in.old.Blocks {
		file := blockName{in.now.streamName, old.Index}
		i, found := findBlock(in.now.Blocks, old.Index)
		if !found || in.now.Blocks[i].Size < old.Size {
			if in.before.Exact {
				in.loss.addFiles(file.file()+" is missing or cut short", file.file())
			}
			continue
		}
		link := filepath.Join(s.dir, linksDir, strconv.Itoa(len(s.linked)))
		if os.MkdirAll(filepath.Dir(link), 0o700) != nil || os.Link(s.blockPath(file), link) != nil {
			link = s.blockPath(file) // not every file system has links
		}
		s.linked = append(s.linked, linkedBlock{file, link, old.Size})
	}
}

// CheckEncrypted reports the blocks of encrypted streams that recovery has cut off, which
// Open cannot foresee. Call it once the server is up.
func (s *Store) CheckEncrypted() error {
	for _, b := range s.linked {
		info, err := os.Stat(b.link)
		if err != nil || info.Size() >= b.size {
			continue
		}
		cut := fmt.Sprintf("%s was damaged, and recovery has cut it from %d bytes to %d", b.file(), b.size, info.Size())
		if err := s.report(b.streamName, loss{problems: []string{cut}}); err != nil {
			return err
		}
	}
	return os.RemoveAll(filepath.Join(s.dir, linksDir))
}
