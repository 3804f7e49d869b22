package bus

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"go.uber.org/zap"

	"github.com/keelson/keelson/probes"
)

// recountEvery is how soon a process learns of dead letters that another has stored or deleted.
const recountEvery = 2 * time.Second

// letterCounts is how many dead letters the broker holds for each subscription, as last known.
// They are unhandled work, so those of an attached subscription degrade the program.
type letterCounts struct {
	gate *probes.Gate // nil if the program declares no stream

	mu     sync.Mutex // guards the rest
	byName map[string]int64
	// changes counts this process's own additions and deletions. A count from the broker is
	// dropped if there was one meanwhile, since it may be the older of the two.
	changes   int
	degrading bool
}

func (c *letterCounts) of(name string) int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byName[name]
}

func (c *letterCounts) snapshot() map[string]int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.byName)
}

func (b *Bus) addLetterCheck(health *probes.Registry) (err error) {
	b.letters.gate, err = health.Gate("bus/dead-letters", probes.Readiness)
	if err == nil {
		b.letters.gate.Open()
	}
	return err
}

// countLetter records that this process has stored a dead letter, or with -1 deleted one.
func (b *Bus) countLetter(name string, change int64) {
	c := &b.letters
	c.mu.Lock()
	defer c.mu.Unlock()
	c.changes++
	if c.byName == nil {
		c.byName = map[string]int64{}
	}
	c.byName[name] += change
	if c.byName[name] <= 0 {
		delete(c.byName, name)
	}
	// With many names the text can wait for the next recount, as long as the status is right.
	if !c.degrading || len(c.byName) <= maxReasons {
		b.reportLetters()
	}
}

// reportLettersOf degrades the program at once if a subscription that has just been attached has letters.
func (b *Bus) reportLettersOf(name string) {
	c := &b.letters
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.degrading && c.byName[name] > 0 {
		b.reportLetters()
	}
}

// keepLetterCounts recounts until ctx ends. While this replica's subscriptions have letters, it
// also replays them for other replicas.
func (b *Bus) keepLetterCounts(ctx context.Context, store Store) {
	server := newReplayServer(b)
	defer server.setListening(ctx, false)
	for {
		select {
		case <-time.After(recountEvery):
			hasLetters := b.recountLetters(ctx, store)
			server.setListening(ctx, hasLetters)
		case <-ctx.Done():
			return
		}
	}
}

// recountLetters reports whether any attached subscription has dead letters.
func (b *Bus) recountLetters(ctx context.Context, store Store) bool {
	c := &b.letters
	c.mu.Lock()
	before := c.changes
	c.mu.Unlock()
	counts, err := store.CountDeadLetters(ctx)
	if err != nil { // the checks of the connection and of the streams report the cause
		b.log.Debug("the dead letters were not counted", zap.Error(err))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil && c.changes == before {
		c.byName = counts
	}
	b.reportLetters()
	return c.degrading
}

// reportLetters updates the check. It needs the lock of b.letters.
func (b *Bus) reportLetters() {
	c := &b.letters
	// The letters of a subscription that is not attached may be another program's.
	attached := slices.DeleteFunc(slices.Sorted(maps.Keys(c.byName)), func(name string) bool { return b.table.find(name) == nil })
	c.degrading = len(attached) > 0
	if !c.degrading {
		c.gate.Open()
		return
	}
	var texts []string
	for _, name := range attached[:min(len(attached), maxReasons)] {
		texts = append(texts, name+": "+describeLetters(c.byName[name]))
	}
	if more := len(attached) - len(texts); more > 0 {
		texts = append(texts, fmt.Sprintf("and %d more", more))
	}
	c.gate.Degrade(strings.Join(texts, "; "))
}

func describeLetters(n int64) string {
	if n == 1 {
		return "1 dead letter"
	}
	return humanize.Comma(n) + " dead letters"
}
