package store

import (
	"encoding/hex"
	"encoding/json"
	"path/filepath"

	"github.com/nats-io/nats-server/v2/server"
)

const (
	metaFile  = server.JetStreamMetaFile
	sumFile   = server.JetStreamMetaFileSum
	keyFile   = server.JetStreamMetaFileKey
	stateFile = "o.dat"
)

// meta is a stream's settings.
type meta struct {
	server.FileStreamInfo
	readable bool
}

func (s *Store) readMeta(name streamName) (meta, error) {
	var m meta
	data, err := s.readSettings(s.streamDir(name), name.Account, name.Stream)
	m.readable = json.Unmarshal(data, &m.FileStreamInfo) == nil
	return m, err
}

// sumMatches reports whether a stream's settings match their checksum. It changes nothing.
func (s *Store) sumMatches(name streamName) bool {
	data, _ := readIfExists(filepath.Join(s.streamDir(name), metaFile))
	sum, _ := readIfExists(filepath.Join(s.streamDir(name), sumFile))
	return string(sum) == hex.EncodeToString(checksum(newHash(name.Stream), data))
}

// checkSum reports whether the settings in dir match their checksum, whose key is given.
// readable says that they can be decrypted and parsed.
//
// NATS replaces the two files one after the other. A kill between the two leaves a pair
// that NATS refuses although nothing is damaged, so checkSum finishes that update.
func (s *Store) checkSum(dir, key string, readable bool) (bool, error) {
	metaPath, sumPath := filepath.Join(dir, metaFile), filepath.Join(dir, sumFile)
	data, err := readIfExists(metaPath)
	if err != nil {
		return false, err
	}
	sum, err := readIfExists(sumPath)
	want := hex.EncodeToString(checksum(newHash(key), data))
	if err != nil || string(sum) == want {
		return err == nil, err
	}
	// A rename leaves the directory at least as new as the file, and a change in place does not.
	replaced := modTime(metaPath) > modTime(sumPath) && modTime(metaPath) <= modTime(dir)
	prepared, _ := readIfExists(sumPath + ".tmp")
	if !s.tested || !readable || !replaced && string(prepared) != want {
		return false, nil
	}
	return true, replaceFile(sumPath, []byte(want))
}
