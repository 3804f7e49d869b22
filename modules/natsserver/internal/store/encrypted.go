package store

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/big"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nats-io/nats-server/v2/server"
	"golang.org/x/crypto/chacha20"
	"golang.org/x/crypto/chacha20poly1305"
)

// In an encrypted store, each stream, consumer and block has a key file: a nonce, and a random
// seed that is sealed with a key made from the server's. A seed seals settings, a state or an index
// as a whole, each behind a nonce of its own. For a block it gives a key stream. What has no key
// file is plain, whatever the server's settings.

// Encryption is the server's settings for encrypting the store. The zero value is none.
type Encryption struct {
	Key, OldKey string
	Cipher      server.StoreCipher
}

const seedSize = 32

// fileKey is what a key file holds. The zero value leaves data as it is.
type fileKey struct {
	cipher      server.StoreCipher
	seed, nonce []byte
	// outdated says that the server will convert the file to another key or cipher.
	outdated bool
}

var errBadKey = errors.New("the key file is damaged, or is for another key")

// readKey reads a key file of the account. context names what the key is for.
func (s *Store) readKey(path, account, context string) (fileKey, error) {
	e := s.encryption
	data, err := readIfExists(path)
	if err != nil || data == nil {
		return fileKey{outdated: e.Key != ""}, err
	}
	for _, key := range []string{e.Key, e.OldKey} {
		for _, c := range []server.StoreCipher{server.ChaCha, server.AES} {
			outer := outerKey(c, key, account, context)
			if seed, ok := outer.open(data); ok && len(seed) == seedSize {
				return fileKey{c, seed, data[:outer.aead().NonceSize()], key != e.Key || c != e.Cipher}, nil
			}
		}
	}
	return fileKey{}, errBadKey
}

func outerKey(c server.StoreCipher, key, account, context string) fileKey {
	h := hmac.New(sha256.New, []byte(key))
	h.Write([]byte(account + context))
	return fileKey{cipher: c, seed: h.Sum(nil)}
}

// readSettings returns the settings of the stream or the consumer in dir, or nil if they are
// missing or cannot be decrypted.
func (s *Store) readSettings(dir, account, context string) ([]byte, error) {
	sealed, err := readIfExists(filepath.Join(dir, metaFile))
	if err != nil {
		return nil, err
	}
	key, err := s.readKey(filepath.Join(dir, keyFile), account, context)
	if errors.Is(err, errBadKey) {
		return nil, nil
	}
	data, _ := key.open(sealed)
	return data, err
}

// The constructors below fail only for a seed or a nonce of another length.

func (k fileKey) aead() cipher.AEAD {
	if k.cipher == server.ChaCha {
		aead, _ := chacha20poly1305.NewX(k.seed)
		return aead
	}
	block, _ := aes.NewCipher(k.seed)
	aead, _ := cipher.NewGCMWithNonceSize(block, aes.BlockSize)
	return aead
}

func (k fileKey) open(sealed []byte) ([]byte, bool) {
	if k.seed == nil {
		return sealed, true
	}
	aead := k.aead()
	if len(sealed) < aead.NonceSize() {
		return nil, false
	}
	data, err := aead.Open(nil, sealed[:aead.NonceSize()], sealed[aead.NonceSize():], nil)
	return data, err == nil
}

// xor encrypts or decrypts the part of a block that begins at offset.
func (k fileKey) xor(data []byte, offset int64) []byte {
	if k.seed == nil {
		return data
	}
	const step = 64 // a whole number of either cipher's blocks
	var stream cipher.Stream
	if k.cipher == server.ChaCha {
		chacha, _ := chacha20.NewUnauthenticatedCipher(k.seed, k.nonce)
		chacha.SetCounter(uint32(offset / step))
		stream = chacha
	} else {
		block, _ := aes.NewCipher(k.seed)
		counter := new(big.Int).SetBytes(k.nonce)
		counter.Add(counter, big.NewInt(offset/step*(step/aes.BlockSize)))
		stream = cipher.NewCTR(block, counter.FillBytes(make([]byte, 1+aes.BlockSize))[1:])
	}
	skipped, result := make([]byte, offset%step), make([]byte, len(data))
	stream.XORKeyStream(skipped, skipped)
	stream.XORKeyStream(result, data)
	return result
}

func (n blockName) keyFile() string    { return strings.TrimSuffix(n.file(), ".blk") + ".key" }
func (n blockName) keyContext() string { return fmt.Sprintf("%s:%d", n.Stream, n.index) }

func (s *Store) blockKeyPath(n blockName) string {
	return filepath.Join(s.streamDir(n.streamName), n.keyFile())
}

// blockKey is called after the block has been read, since the server writes the key after it
// creates the block, and removes it after the block. A block whose key is damaged is read as
// plain, and so is found to be damaged throughout.
func (s *Store) blockKey(n blockName) (fileKey, error) {
	if s.encryption.Key == "" {
		return fileKey{}, nil
	}
	key, err := s.readKey(s.blockKeyPath(n), n.Account, n.keyContext())
	if key.seed == nil && (err == nil || errors.Is(err, errBadKey)) {
		_, err = os.Stat(s.blockPath(n))
	}
	return key, err
}

// nextSuffix marks the two files that are about to replace an encrypted block and its key.
const nextSuffix = ".next"

// writeBlock replaces a block. An encrypted one gets a new key, since the copy in the list of
// losses keeps the old one, and two texts under one key stream give each other away.
func (s *Store) writeBlock(n blockName, records []byte) error {
	e := s.encryption
	if e.Key == "" {
		return replaceFile(s.blockPath(n), records)
	}
	outer := outerKey(e.Cipher, e.Key, n.Account, n.keyContext()).aead()
	key := fileKey{cipher: e.Cipher, seed: make([]byte, seedSize), nonce: make([]byte, outer.NonceSize())}
	rand.Read(key.seed)
	rand.Read(key.nonce)
	if err := replaceFile(s.blockPath(n)+nextSuffix, key.xor(records, 0)); err != nil {
		return err
	}
	if err := replaceFile(s.blockKeyPath(n)+nextSuffix, outer.Seal(slices.Clone(key.nonce), key.nonce, key.seed, nil)); err != nil {
		return err
	}
	return s.finishBlocks(n.streamName)
}

// keyEmptyBlocks gives a current key to each empty block that lacks one, as a kill leaves it between
// the creation of the two. NATS would try to convert the block, find no record, and refuse the stream.
func (s *Store) keyEmptyBlocks(name streamName) error {
	if s.encryption.Key == "" || !s.tested {
		return nil
	}
	blocks, err := s.listBlocks(name)
	for _, b := range blocks {
		if b.Size > 0 {
			continue
		}
		file := blockName{name, b.Index}
		key, err := s.blockKey(file)
		if err == nil && key.outdated {
			err = s.writeBlock(file, nil)
		}
		if err != nil {
			return err
		}
	}
	return err
}

// finishBlocks puts in place what writeBlock has prepared, also if a crash came between.
func (s *Store) finishBlocks(name streamName) error {
	if s.encryption.Key == "" {
		return nil
	}
	dir := filepath.Join(s.streamDir(name), "msgs")
	entries, _ := os.ReadDir(dir) // listBlocks reports a failure
	for _, entry := range entries {
		number, prepared := strings.CutSuffix(entry.Name(), ".key"+nextSuffix)
		if !prepared {
			continue
		}
		for _, path := range []string{filepath.Join(dir, number+".blk"), filepath.Join(dir, number+".key")} {
			if err := os.Rename(path+nextSuffix, path); err != nil && !errors.Is(err, os.ErrNotExist) {
				return err
			}
			syncDir(dir)
		}
	}
	return nil
}
