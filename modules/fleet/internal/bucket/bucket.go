// Package bucket keeps a local copy of one part of a JetStream key-value bucket, and writes
// to that part. The leases and the key sets are both stored in this way.
//
// A key is removed by writing an empty value, so that every replica sees the removal in
// order with the other writes. Such entries are purged from the bucket a minute later.
package bucket

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/keelson/keelson/modules/natsclient"
)

// ErrConflict is returned by [Copy.Swap] when the key has another revision.
var ErrConflict = errors.New("the key was changed by another replica")

// Entry is the latest write to a key. Its Value is empty if the key was removed.
type Entry struct {
	Key      string
	Value    string
	Revision uint64 // 0 if the bucket has no trace of the key
}

// Options say what a [Copy] follows, and whom it tells.
type Options struct {
	Bucket string
	// Prefix is the first tokens of every key, without the final dot. Keys are given and
	// returned without it.
	Prefix string
	// MaxBytes is used only in an account that requires a size for each stream.
	MaxBytes int64
	// Changed is called for each change, one at a time and in each key's order. It must
	// not block, or call the copy.
	Changed func(Entry)
	// Remade, if set, is called when the bucket turns out to have been deleted and made again,
	// with the time since then. That may have been before this process started.
	Remade func(ago time.Duration)
	Logger *zap.Logger
}

// Copy is safe for concurrent use. It is filled and kept current by [Copy.Run].
type Copy struct {
	Options
	nats *natsclient.Client

	opened     atomic.Pointer[opened]
	problem    atomic.Pointer[error]
	latest     sharedRead
	lastTarget atomic.Pointer[knownTarget]

	mu       sync.Mutex // guards the rest, and orders the calls of Changed
	entries  map[string]Entry
	obsolete map[string]time.Time // keys to purge, and since when
	position uint64               // the copy has every write up to this revision
	advanced chan struct{}        // closed when position grows; nil while nobody waits
}

// New returns an empty copy. It opens nothing.
func New(nats *natsclient.Client, opts Options) *Copy {
	c := &Copy{Options: opts, nats: nats, entries: map[string]Entry{}, obsolete: map[string]time.Time{}}
	c.latest.turn = make(chan struct{}, 1)
	return c
}

// Entry returns what the copy has for key.
func (c *Copy) Entry(key string) Entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	entry := c.entries[key]
	entry.Key = key
	return entry
}

// Err returns why the copy is not being kept current, or nil if it is.
func (c *Copy) Err() error {
	if err := c.problem.Load(); err != nil {
		return *err
	}
	return nil
}

// Connected reports whether the broker is within reach.
func (c *Copy) Connected() bool { return c.nats.Connected() }

// Put writes a value, and puts it in the copy too.
func (c *Copy) Put(ctx context.Context, key, value string) error {
	_, err := c.write(ctx, key, value, func(ctx context.Context, kv jetstream.KeyValue) (uint64, error) {
		return kv.PutString(ctx, c.Prefix+"."+key, value)
	})
	return err
}

// Swap is Put if the key still has the given revision, and returns the new revision. After
// [ErrConflict], the copy has what was in the way. After any other error, the value may
// still have been stored.
func (c *Copy) Swap(ctx context.Context, key, value string, revision uint64) (uint64, error) {
	written, err := c.write(ctx, key, value, func(ctx context.Context, kv jetstream.KeyValue) (uint64, error) {
		return kv.Update(ctx, c.Prefix+"."+key, []byte(value), revision)
	})
	if !natsclient.IsSequenceConflict(err) {
		return written, err
	}
	if err := c.refresh(ctx, key); err != nil {
		return 0, err
	}
	return 0, ErrConflict
}

func (c *Copy) write(ctx context.Context, key, value string, send func(context.Context, jetstream.KeyValue) (uint64, error)) (revision uint64, err error) {
	err = c.use(ctx, func(ctx context.Context, o *opened) (err error) {
		revision, err = send(ctx, o.kv)
		return err
	})
	if err == nil {
		c.apply(Entry{key, value, revision})
	}
	return revision, err
}

// refresh reads one key from the stream's leader, without relying on the watch.
func (c *Copy) refresh(ctx context.Context, key string) error {
	known := c.Entry(key).Revision
	return c.use(ctx, func(ctx context.Context, o *opened) error {
		msg, err := o.stream.GetLastMsgForSubject(ctx, c.subject(key))
		switch {
		case errors.Is(err, jetstream.ErrMsgNotFound):
			c.drop(key, known)
		case err != nil:
			return err
		default:
			c.apply(Entry{key, string(msg.Data), msg.Sequence})
		}
		return nil
	})
}

// Discard has a key that nobody will write again purged later, as if it had been removed.
func (c *Copy) Discard(key string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, known := c.obsolete[key]; !known {
		c.obsolete[key] = time.Now()
	}
}

// apply takes an entry unless the copy has a later one.
func (c *Copy) apply(entry Entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if entry.Revision <= c.entries[entry.Key].Revision {
		return
	}
	c.entries[entry.Key] = entry
	if entry.Value == "" {
		c.obsolete[entry.Key] = time.Now()
	} else {
		delete(c.obsolete, entry.Key)
	}
	c.Changed(entry)
}

// drop forgets a key that is not in the bucket, unless it was written after revision.
func (c *Copy) drop(key string, revision uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	entry, known := c.entries[key]
	if entry.Revision > revision {
		return
	}
	delete(c.entries, key)
	delete(c.obsolete, key)
	if known {
		c.Changed(Entry{Key: key})
	}
}

func (c *Copy) subject(key string) string {
	return fmt.Sprintf("$KV.%s.%s.%s", c.Bucket, c.Prefix, key)
}
