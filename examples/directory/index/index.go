package index

import (
	"errors"
	"sync"

	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/chain/kvsource"
)

// Ready is the command that the index raises when it has taken a new snapshot.
const Ready chain.Command = "index/ready"

var (
	// ErrNotFound says that the bucket has no such key.
	ErrNotFound = errors.New("no such entry")
	// ErrUnread says that there is no snapshot yet, so nothing is known of any key.
	ErrUnread = errors.New("the directory has not been read yet")
)

// Index is the bucket in memory. It reads each sweep into a new map, which replaces the
// old one only when it is whole: lookups go on through an outage, and keys that were
// deleted meanwhile are gone afterwards.
type Index struct {
	sweep map[string][]byte // nil between sweeps; only the plugin uses it

	mu      sync.RWMutex // guards entries
	entries map[string][]byte
}

// Get returns a key's value, which the caller must not change.
func (x *Index) Get(key string) ([]byte, error) {
	x.mu.RLock()
	defer x.mu.RUnlock()
	if x.entries == nil {
		return nil, ErrUnread
	}
	value, found := x.entries[key]
	if !found {
		return nil, ErrNotFound
	}
	return value, nil
}

// Plugin is the index's position in the chain.
func (x *Index) Plugin() chain.Plugin[kvsource.Entry] {
	return chain.Plugin[kvsource.Entry]{Name: "index", Handle: x.handle}
}

func (x *Index) handle(e chain.Event[kvsource.Entry], link *chain.Link[kvsource.Entry]) {
	switch {
	case e.Command == chain.Connected, e.Command == chain.Cold:
		x.sweep = map[string][]byte{}
	case e.Command == chain.Disconnected:
		x.sweep = nil
	case e.Command == chain.Swept && x.sweep != nil:
		x.mu.Lock()
		x.entries, x.sweep = x.sweep, nil
		x.mu.Unlock()
		link.Raise(Ready)
	case e.Live() && x.sweep != nil:
		apply(x.sweep, e.Payload)
	case e.Live() && e.Warm:
		x.mu.Lock()
		apply(x.entries, e.Payload)
		x.mu.Unlock()
	}
	link.Next(e)
}

func apply(entries map[string][]byte, e kvsource.Entry) {
	if e.Deleted {
		delete(entries, e.Key)
	} else {
		entries[e.Key] = e.Value
	}
}
