package fleet

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/fleet/internal/bucket"
)

const (
	// MaxKeyLength is the most bytes that a key may have.
	MaxKeyLength = 256

	keysBucket     = "keelson_keys"
	keysBucketSize = 128 << 20
	present        = "1" // the stored value of a key that is in its set

	// shardCount is part of the stored format: replicas that differed in it would run a key twice.
	shardCount = 256
)

// ErrInvalidKey is the error for a key that is empty or longer than [MaxKeyLength].
var ErrInvalidKey = errors.New("invalid key")

// Keys is a stored set of names that any replica can change. It is also the
// [lifecycle.Service] that keeps this replica's copy current. It is safe for concurrent use.
type Keys struct {
	fleet *Fleet
	name  string
	store *bucket.Copy

	following atomic.Bool // Run has read the whole set, and has not returned

	mu      sync.Mutex // guards the rest
	shards  [shardCount]shard
	count   int
	changed changeSignal
	spread  bool // Spread has been called
}

type shard struct {
	keys    map[string]struct{}
	changed changeSignal
}

// changeSignal is a channel that is closed at the next change. It is made only when someone waits.
type changeSignal struct{ next chan struct{} }

func (s *changeSignal) wait() <-chan struct{} {
	if s.next == nil {
		s.next = make(chan struct{})
	}
	return s.next
}

func (s *changeSignal) send() {
	if s.next != nil {
		close(s.next)
		s.next = nil
	}
}

// KeySet returns the set of that name, which is then to be registered as a service.
func (f *Fleet) KeySet(name string) (*Keys, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if name == "" || slices.ContainsFunc(f.keySets, func(k *Keys) bool { return k.name == name }) {
		return nil, fmt.Errorf("the key set %q has no name, or exists already", name)
	}
	k := &Keys{fleet: f, name: name}
	k.store = bucket.New(f.nats, bucket.Options{
		Bucket: keysBucket, Prefix: bucket.Escape(f.name) + "." + bucket.Escape(name), MaxBytes: keysBucketSize,
		Changed: k.apply, Logger: f.log,
	})
	f.keySets = append(f.keySets, k)
	return k, nil
}

// LifecycleOptions adds a check that is degraded while the copy cannot be kept current.
func (k *Keys) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{degradedOn(k.store.Err)}
}

// Run is up once it has read the whole set. Through an outage it keeps the last known keys.
func (k *Keys) Run(ctx context.Context, ready func()) error {
	defer k.following.Store(false)
	return k.store.Run(ctx, func() {
		k.following.Store(true)
		ready()
	})
}

// Add stores a key, which may be any text. Adding a key again changes nothing.
func (k *Keys) Add(ctx context.Context, key string) error { return k.put(ctx, key, present) }

// Remove takes a key out of the set, if it is there. It does not wait for the key's child to stop.
func (k *Keys) Remove(ctx context.Context, key string) error { return k.put(ctx, key, "") }

func (k *Keys) put(ctx context.Context, key, value string) error {
	if key == "" || len(key) > MaxKeyLength {
		return fmt.Errorf("key set %s: %w: it has %d bytes, and must have 1 to %d", k.name, ErrInvalidKey, len(key), MaxKeyLength)
	}
	return k.describe(k.store.Put(ctx, bucket.Escape(key), value))
}

// Has reports whether key is in the set, counting every change that any replica had finished
// before the call. That takes at most one read from the broker, which concurrent callers share.
func (k *Keys) Has(ctx context.Context, key string) (bool, error) {
	if err := k.store.CatchUp(ctx); err != nil {
		return false, k.describe(err)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	_, found := k.shards[shardOf(key)].keys[key]
	return found, nil
}

// List returns this replica's copy of the set, sorted. Another replica's change arrives in it a moment later.
func (k *Keys) List() []string {
	keys, _ := k.all()
	slices.Sort(keys)
	return keys
}

// Follow calls sync with the whole set, in no particular order: at once, and after each
// change. Changes that come during a call lead to one more. It returns the first error of
// sync, or nil when ctx ends. The Sync method of a bus.Set can be given as it is.
func (k *Keys) Follow(ctx context.Context, sync func(ctx context.Context, keys []string) error) error {
	for ctx.Err() == nil {
		keys, changed := k.all()
		if err := sync(ctx, keys); err != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	return nil
}

func (k *Keys) describe(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("key set %s: %w", k.name, err)
}

func (k *Keys) apply(entry bucket.Entry) {
	key, valid := bucket.Unescape(entry.Key)
	if !valid {
		return // Remove could never take it out again
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	s := &k.shards[shardOf(key)]
	_, had := s.keys[key]
	switch {
	case had == (entry.Value != ""):
		return
	case had:
		delete(s.keys, key)
		k.count--
	default:
		if s.keys == nil {
			s.keys = map[string]struct{}{}
		}
		s.keys[key] = struct{}{}
		k.count++
	}
	s.changed.send()
	k.changed.send()
}

// all returns the keys, and a channel that is closed when they change.
func (k *Keys) all() ([]string, <-chan struct{}) {
	k.mu.Lock()
	defer k.mu.Unlock()
	keys := make([]string, 0, k.count)
	for i := range k.shards {
		keys = slices.AppendSeq(keys, maps.Keys(k.shards[i].keys))
	}
	return keys, k.changed.wait()
}

// inShard is all for one shard.
func (k *Keys) inShard(i int) (map[string]struct{}, <-chan struct{}) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return maps.Clone(k.shards[i].keys), k.shards[i].changed.wait()
}

func shardOf(key string) int { return int(xxhash.Sum64String(key) % shardCount) }
