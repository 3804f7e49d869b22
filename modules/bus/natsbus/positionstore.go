package natsbus

import (
	"context"
	"encoding/json"
	"errors"
	"hash/crc32"
	"maps"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
)

const (
	// A stream's positions are stored in pages, so that thousands of subscriptions need few writes.
	positionPages = 64
	// pageLasts is how long a page that was read serves the subscriptions that open.
	pageLasts = time.Second
	// savePerConsumer spaces the saves, to bound their cost with many subscriptions.
	savePerConsumer = 3 * time.Millisecond
	// maxPageTries bounds the tries to write a page that other replicas write too.
	maxPageTries = 4
)

// positionStore holds the positions of a stream's consumers, on their way to triesStream.
type positionStore struct {
	pages [positionPages]positionPage

	lookupMu sync.Mutex // lets one lookUpSince ask at a time, and guards the rest
	lookedUp time.Time  // when the request for info was sent
	info     *jetstream.StreamInfo
}

type positionPage struct {
	mu      sync.Mutex // guards unsaved
	unsaved map[string]position

	storedMu sync.Mutex // is held while the page is read or written, and guards the rest
	stored   map[string]position
	sequence uint64
	readAt   time.Time
}

func pageOf(consumer string) int { return int(crc32.ChecksumIEEE([]byte(consumer)) % positionPages) }

func (s *stream) pageSubject(page int) string {
	return triesPrefix + s.Name + positionsToken + strconv.Itoa(page)
}

// lookUpSince is lookUp, with one request for all the consumers that need it at once.
func (s *stream) lookUpSince(ctx context.Context, l *link, since time.Time) (*jetstream.StreamInfo, error) {
	p := &s.positions
	p.lookupMu.Lock()
	defer p.lookupMu.Unlock()
	if began := time.Now(); !p.lookedUp.After(since) {
		info, err := s.lookUp(ctx, l)
		if err != nil {
			return nil, err
		}
		p.lookedUp, p.info = began, info
	}
	return p.info, nil
}

// put removes the consumer's position if at is zero.
func (p *positionStore) put(consumer string, at position) {
	page := &p.pages[pageOf(consumer)]
	page.mu.Lock()
	defer page.mu.Unlock()
	if page.unsaved == nil {
		page.unsaved = map[string]position{}
	}
	page.unsaved[consumer] = at
}

// storedPosition returns the zero position for a consumer that has none.
func (s *stream) storedPosition(ctx context.Context, consumer string) (position, error) {
	number := pageOf(consumer)
	page := &s.positions.pages[number]
	page.storedMu.Lock()
	defer page.storedMu.Unlock()
	if time.Since(page.readAt) > pageLasts {
		if err := s.readPage(ctx, number); err != nil {
			return position{}, err
		}
	}
	page.mu.Lock()
	defer page.mu.Unlock()
	return laterPosition(page.stored[consumer], page.unsaved[consumer]), nil
}

func laterPosition(a, b position) position {
	if a.At.After(b.At) {
		return a
	}
	return b
}

func (s *stream) readPage(ctx context.Context, number int) error {
	msg, err := s.conn.readLast(ctx, triesStream, s.pageSubject(number))
	if err != nil && !errors.Is(err, jetstream.ErrMsgNotFound) {
		return err
	}
	page := &s.positions.pages[number]
	page.stored, page.sequence, page.readAt = nil, 0, time.Now()
	if err == nil {
		page.sequence = msg.Sequence
		_ = json.Unmarshal(msg.Data, &page.stored) // what cannot be read is replaced
	}
	return nil
}

// savePage adds the unsaved positions to a page, without undoing another replica's write.
func (s *stream) savePage(ctx context.Context, number int) (err error) {
	page := &s.positions.pages[number]
	page.storedMu.Lock()
	defer page.storedMu.Unlock()
	page.mu.Lock()
	saving := maps.Clone(page.unsaved)
	page.mu.Unlock()
	for try := 0; len(saving) > 0 && try < maxPageTries; try++ {
		if try > 0 || page.readAt.IsZero() {
			if err := s.readPage(ctx, number); err != nil {
				return err
			}
		}
		all, newest := map[string]position{}, time.Time{}
		maps.Copy(all, page.stored)
		for consumer, at := range saving {
			all[consumer], newest = laterPosition(all[consumer], at), later(newest, at.At)
			if at.At.IsZero() {
				delete(all, consumer)
			}
		}
		maps.DeleteFunc(all, func(_ string, at position) bool { return newest.Sub(at.At) > triesMaxAge })
		msg := &nats.Msg{Subject: s.pageSubject(number), Data: []byte(asJSON(all))}
		receipt, appendErr := s.conn.streams[triesStream].appendAlone(ctx, withHeader(msg, jetstream.ExpectedLastSubjSeqHeader, strconv.FormatUint(page.sequence, 10)))
		if err = appendErr; err == nil {
			page.stored, page.sequence = all, receipt.Sequence
			page.mu.Lock()
			defer page.mu.Unlock()
			maps.DeleteFunc(page.unsaved, func(consumer string, at position) bool { return at == saving[consumer] })
			return nil
		}
	}
	return err
}

// savePositions reports whether it saved them all. It may fail, as it does at a full quota.
func (c *conn) savePositions(ctx context.Context) bool {
	if !c.client.Connected() {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, tryLimit)
	defer cancel()
	var saves errgroup.Group
	saves.SetLimit(8)
	for _, s := range c.streams {
		for number := range s.positions.pages {
			if s.positions.pages[number].hasUnsaved() {
				saves.Go(func() error { return s.savePage(ctx, number) })
			}
		}
	}
	err := saves.Wait()
	if err != nil {
		c.Log.Debug("positions were not stored", zap.Error(err))
	}
	return err == nil
}

func (p *positionPage) hasUnsaved() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.unsaved) > 0
}

// keepPositions saves them until the bus stops, and Close saves the last.
func (c *conn) keepPositions() {
	for pause := reviewEvery; sleep(c.ctx, pause); {
		pause = max(reviewEvery, time.Duration(c.feedCount.Load())*savePerConsumer)
		if !c.savePositions(c.ctx) {
			pause = max(pause, checkEvery)
		}
	}
}
