package bucket

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/natsclient"
)

const (
	requestTimeout = 5 * time.Second
	retryWait      = 250 * time.Millisecond
	// checkInterval is how often the copy is compared with the bucket. A watch can end
	// without any notice, as when the server that holds it is killed.
	checkInterval = time.Second
	// startAttempts is how often an error other than an outage may come before the first
	// reading. Replicas that start together get in each other's way as they make the bucket.
	startAttempts = 8
)

var errWatchEnded = fmt.Errorf("the watch has ended or fallen behind: %w", lifecycle.ErrUnavailable)

// Run reads the keys, calls loaded, and keeps the copy current until ctx ends. It fails only
// before that first reading. After it, [Copy.Err] tells of any trouble.
func (c *Copy) Run(ctx context.Context, loaded func()) error {
	f := &follower{Copy: c, loaded: loaded}
	for failures := 0; ; {
		err := c.nats.WhileConnected(ctx, f.watch)
		if ctx.Err() != nil {
			if f.everLoaded {
				return nil
			}
			return c.Err() // says what held up the start
		}
		if c.problem.Swap(&err) == nil && f.everLoaded {
			c.Logger.Warn("cannot follow the bucket; trying again", zap.String("bucket", c.Bucket), zap.Error(err))
		}
		if !errors.Is(err, lifecycle.ErrUnavailable) {
			failures++
		}
		if !f.everLoaded && failures == startAttempts {
			return err
		}
		select {
		case <-time.After(retryWait):
		case <-ctx.Done():
		}
	}
}

// follower is the state of one call of [Copy.Run].
type follower struct {
	*Copy
	loaded     func()
	everLoaded bool
	firstSeq   uint64 // tells one life of the bucket from the next
	checked    checked
}

// checked is what the latest check of the current watch found.
type checked struct {
	lastSeq, messages uint64 // of the whole bucket
	latest            uint64 // under the prefix
}

// watch reads all keys and then their changes, until something goes wrong.
func (f *follower) watch(ctx context.Context, conn *natsclient.Conn) error {
	needs := f.needs()
	needs.Inbox = true
	f.opened.Store(nil)
	f.checked = checked{}
	return conn.WhilePermitted(ctx, needs, func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		var kv jetstream.KeyValue
		var info *jetstream.StreamInfo
		err := f.use(ctx, func(ctx context.Context, o *opened) (err error) {
			kv = o.kv
			info, err = f.info(ctx, o)
			return err
		})
		if err != nil {
			return err
		}
		f.noticeIfRemade(info)

		// The watch lasts as long as its context, so only a timer can limit its opening.
		opening := time.AfterFunc(requestTimeout, cancel)
		watcher, err := kv.Watch(ctx, f.Prefix+".>")
		if !opening.Stop() {
			err = context.DeadlineExceeded
		}
		if err != nil {
			return f.describe(err)
		}
		defer func() {
			cancel()
			for range watcher.Updates() { // nats.go's goroutine ends only when the channel is empty
			}
		}()
		return f.read(ctx, watcher.Updates(), info.State.LastSeq)
	})
}

// info asks with a new Stream, because that type caches its answer without a lock.
func (c *Copy) info(ctx context.Context, o *opened) (*jetstream.StreamInfo, error) {
	stream, err := o.conn.JetStream.Stream(ctx, c.streamName())
	if err != nil {
		return nil, err
	}
	return stream.CachedInfo(), nil
}

func (f *follower) noticeIfRemade(info *jetstream.StreamInfo) {
	replaced := f.everLoaded && info.Config.FirstSeq != f.firstSeq
	if f.Remade != nil && (replaced || info.Config.Metadata[metadataRemade] != "") {
		f.Remade(max(info.TimeStamp.Sub(info.Created), 0))
	}
	if replaced {
		f.Logger.Warn("the bucket was deleted and made again, and what it held is gone", zap.String("bucket", f.Bucket))
		for key := range f.keySet() {
			f.drop(key, math.MaxUint64)
		}
	}
	f.firstSeq = info.Config.FirstSeq
}

// read applies a watch that began when the bucket was at revision began.
func (f *follower) read(ctx context.Context, updates <-chan jetstream.KeyValueEntry, began uint64) error {
	missing := f.keySet() // what the copy has and this watch has not shown; nil once it has shown all
	var seen, seenAtCheck, target uint64
	sawAllKeys, checkedAt := false, time.Now()
	ticker := time.NewTicker(checkInterval)
	defer ticker.Stop()
	for {
		var err error
		select {
		case <-ctx.Done():
			return ctx.Err()
		case entry, open := <-updates:
			switch {
			case !open:
				return errWatchEnded
			case entry == nil:
				// The watch may be on a server that lags, so the leader says where the end is.
				sawAllKeys = true
				target, err = f.latestRevision(ctx)
			default:
				key := strings.TrimPrefix(entry.Key(), f.Prefix+".")
				f.apply(Entry{key, string(entry.Value()), entry.Revision()})
				delete(missing, key)
				seen = entry.Revision()
			}
		case <-ticker.C:
			if seen == seenAtCheck && seen < target || time.Since(checkedAt) > purgeAfter/2 {
				return errWatchEnded
			}
			seenAtCheck, checkedAt = seen, time.Now()
			target, err = f.check(ctx, seen)
		}
		if err != nil {
			return err
		}
		if missing != nil && sawAllKeys && seen >= target {
			f.finishLoading(missing, began)
			missing = nil
		}
		if missing == nil {
			f.advance(max(seen, began))
		}
	}
}

func (f *follower) finishLoading(missing map[string]struct{}, began uint64) {
	for key := range missing {
		f.drop(key, began)
	}
	f.problem.Store(nil)
	if !f.everLoaded {
		f.everLoaded = true
		f.loaded()
	}
}

// check returns the revision that the watch must reach, and purges old removals.
func (f *follower) check(ctx context.Context, seen uint64) (uint64, error) {
	var state jetstream.StreamState
	err := f.use(ctx, func(ctx context.Context, o *opened) error {
		info, err := f.info(ctx, o)
		if err != nil {
			return err
		}
		state = info.State
		if info.Config.FirstSeq != f.firstSeq {
			return errWatchEnded
		}
		return f.purge(ctx, o.stream)
	})
	if err != nil {
		return 0, err
	}
	if state.LastSeq == f.checked.lastSeq && state.Msgs == f.checked.messages {
		return f.checked.latest, nil
	}
	latest, err := f.latestRevision(ctx)
	if err != nil {
		return 0, err
	}
	if latest < seen && f.hasValueAfter(latest, seen) {
		return 0, errWatchEnded // someone has purged the bucket, which a watch does not show
	}
	f.checked = checked{state.LastSeq, state.Msgs, latest}
	return latest, nil
}

// hasValueAfter reports whether a key that is in use was last written after from, and no later than to.
func (c *Copy) hasValueAfter(from, to uint64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key, entry := range c.entries {
		_, obsolete := c.obsolete[key]
		if !obsolete && from < entry.Revision && entry.Revision <= to {
			return true
		}
	}
	return false
}

func (c *Copy) keySet() map[string]struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	keys := make(map[string]struct{}, len(c.entries))
	for key := range c.entries {
		keys[key] = struct{}{}
	}
	return keys
}
