package natsbus

import (
	"context"
	"maps"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/nats-io/nats.go/jetstream"
)

// letterCounts keeps the last count of the dead letters, which is good for as long as their
// stream does not change. keepStreams reads its state anyway, so a quiet bus makes no request.
type letterCounts struct {
	changed atomic.Bool // this process has stored or deleted a letter since

	mu       sync.Mutex // lets one count run at a time, and guards the rest
	state    jetstream.StreamState
	byName   map[string]int64
	longName map[string]string // the subscription of each consumer whose name was shortened
}

func (c *conn) CountDeadLetters(ctx context.Context) (map[string]int64, error) {
	counts, dead := &c.letterCounts, c.streams[deadStream]
	counts.mu.Lock()
	defer counts.mu.Unlock()
	latest := dead.latest.Load().State
	changed := counts.changed.Swap(false) || latest.Msgs != counts.state.Msgs || !latest.LastTime.Equal(counts.state.LastTime)
	if changed || counts.byName == nil {
		if err := counts.recount(ctx, c); err != nil {
			counts.changed.Store(true)
			return nil, err
		}
	}
	return maps.Clone(counts.byName), nil
}

// recount needs the lock.
func (counts *letterCounts) recount(ctx context.Context, c *conn) error {
	var state jetstream.StreamState
	err := c.call(ctx, func(ctx context.Context, l *link) (err error) {
		state, err = c.streams[deadStream].state(ctx, l, jetstream.WithSubjectFilter(c.letterFilter("")))
		return err
	})
	if err != nil {
		return err
	}
	byName, longName := map[string]int64{}, map[string]string{}
	for subject, n := range state.Subjects {
		consumer, ours := c.consumerOfLetter(subject)
		if !ours {
			continue
		}
		name, whole := subscriptionName(consumer)
		if !whole {
			name = counts.longName[consumer]
			if name == "" {
				letter, err := c.readLast(ctx, deadStream, subject)
				if err != nil {
					return err
				}
				name = letter.Header.Get(headerSubscription)
			}
			longName[consumer] = name
		}
		byName[name] += int64(n)
	}
	state.Subjects = nil
	counts.state, counts.byName, counts.longName = state, byName, longName
	return nil
}

// subscriptionName undoes consumerName. whole is false for a name that was shortened.
func subscriptionName(consumer string) (name string, whole bool) {
	name, err := url.PathUnescape(strings.NewReplacer("+", "/", "~", "%").Replace(consumer))
	return name, err == nil
}
