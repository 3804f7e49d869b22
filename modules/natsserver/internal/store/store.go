// Package store finds out what a JetStream store has lost, which NATS does not report:
// its recovery cuts a file off at the first damaged record, and overlooks a missing one.
//
// There are two sources of evidence. Each record has a checksum, which shows damage. And
// while the server runs, the package keeps an inventory of the sequences in each file,
// which shows what is missing. [Open] judges both before the server starts. For each loss
// it writes a report and a copy of the damaged files, and then rewrites those files with
// every record that is intact.
//
// The package reads NATS's files and never calls the server.
package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/gofrs/flock"
)

const lockFile = "keelson.lock"

// Store is a locked directory that has been inspected. It is safe for concurrent use.
type Store struct {
	dir string
	// tested says that NATS's file format is known to be the one that is read here.
	// Otherwise none of NATS's files is changed.
	tested     bool
	encryption Encryption
	lock       *flock.Flock

	resting restingStates // Open sets it, and then only Watch uses it

	active  chan struct{} // says that the files may be changing
	verify  chan struct{} // asks for every block to be read
	damaged chan error    // holds the first damage that was found while the server runs

	mu        sync.Mutex // guards the rest
	file      *os.File   // holds the inventory
	inventory inventory
	unread    []blockName // the blocks that Open trusted without reading them
}

// Open locks dir, and inspects and repairs what is in it. The server must not be running.
// A loss is no error: see [Losses].
func Open(dir string, tested bool, encryption Encryption) (*Store, error) {
	lock, err := lockDir(dir)
	if err != nil {
		return nil, err
	}
	s := &Store{
		dir: dir, tested: tested, encryption: encryption, lock: lock,
		active: make(chan struct{}, 1), verify: make(chan struct{}, 1), damaged: make(chan error, 1),
	}
	s.file, err = os.OpenFile(filepath.Join(dir, inventoryFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err == nil {
		err = s.inspect()
	}
	if err != nil {
		_ = s.file.Close()
		_ = lock.Close()
		return nil, fmt.Errorf("the store %s cannot be inspected: %w", dir, err)
	}
	s.save()
	s.sync()
	return s, nil
}

// lockDir keeps a second server out of dir, which NATS does not: two would overwrite
// each other's messages. The system releases the lock of a process that dies.
func lockDir(dir string) (*flock.Flock, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("the store cannot be opened: %w (set --nats.store-dir)", err)
	}
	lock := flock.New(filepath.Join(dir, lockFile))
	locked, err := lock.TryLock()
	if err != nil {
		return nil, fmt.Errorf("the store cannot be locked: %w (set --nats.store-dir)", err)
	}
	if !locked {
		return nil, fmt.Errorf("the store %s is in use by another server (stop that, or set --nats.store-dir)", dir)
	}
	return lock, nil
}

// Close takes the last inventory and releases the lock. The server must have stopped.
func (s *Store) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, err := s.refresh(true)
	s.inventory.Exact = err == nil
	s.save()
	s.sync()
	_ = s.file.Close()
	_ = s.lock.Close()
}

// streamName is a stream's place in the store.
type streamName struct{ Account, Stream string }

func (n streamName) String() string {
	if n.Account == "$G" { // the only account of most servers
		return "stream " + n.Stream
	}
	return fmt.Sprintf("stream %s of account %s", n.Stream, n.Account)
}

func (s *Store) streamDir(n streamName) string {
	return filepath.Join(s.dir, "jetstream", n.Account, "streams", n.Stream)
}

// streamNames lists the streams that have a directory.
func (s *Store) streamNames() ([]streamName, error) {
	accounts, err := subdirectories(filepath.Join(s.dir, "jetstream"))
	if err != nil {
		return nil, err
	}
	var names []streamName
	for _, account := range accounts {
		streams, err := subdirectories(filepath.Join(s.dir, "jetstream", account, "streams"))
		if err != nil {
			return nil, err
		}
		for _, stream := range streams {
			if stream[0] != '.' { // NATS gives that mark to one that it is deleting
				names = append(names, streamName{account, stream})
			}
		}
	}
	return names, nil
}

// subdirectories lists those of dir, which need not exist.
func subdirectories(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var names []string
	for _, entry := range entries {
		if entry.IsDir() || entry.Type() == fs.ModeSymlink {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

// readIfExists returns nil for a file that does not exist.
func readIfExists(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return data, err
}

func removeIfExists(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// modTime is in Unix nanoseconds, and 0 for a file that does not exist.
func modTime(path string) int64 {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	return info.ModTime().UnixNano()
}

// replaceFile writes a file so that a crash leaves either the old content or the new.
func replaceFile(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	temporary := path + ".new"
	f, err := os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		_ = os.Remove(temporary)
		return err
	}
	if err := os.Rename(temporary, path); err != nil {
		return err
	}
	syncDir(filepath.Dir(path))
	return nil
}

func syncDir(path string) {
	if dir, err := os.Open(path); err == nil {
		_ = dir.Sync() // not every system can sync a directory
		_ = dir.Close()
	}
}
