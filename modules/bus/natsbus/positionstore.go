package natsbus

import (
	"context"
	"encoding/json"
	"errors"
	"hash/crc32"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/keelson/keelson/modules/bus"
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
	// maxListedGaps bounds the list of a stream's gaps that is asked for.
	maxListedGaps = 10_000
)

// positionStore holds the positions of a stream's consumers, on their way to triesStream.
type positionStore struct {
	pages [positionPages]positionPage

	lookupMu sync.Mutex // lets one lookUpSince or gapsSince ask at a time, and guards the rest
	lookedUp time.Time  // when the request for info was sent
	info     *jetstream.StreamInfo
	listed   time.Time // and that for gaps
	gaps     []uint64
	gapsFrom uint64 // the first sequence at that time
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

// gapsSince is the same for the sequences, in order, that the stream lacks between its first and last.
func (s *stream) gapsSince(ctx context.Context, l *link, since time.Time) ([]uint64, error) {
	p := &s.positions
	p.lookupMu.Lock()
	defer p.lookupMu.Unlock()
	if began := time.Now(); !p.listed.After(since) && (len(p.gaps) != p.info.State.NumDeleted || p.gapsFrom != p.info.State.FirstSeq) {
		state, err := s.state(ctx, l, jetstream.WithDeletedDetails(true))
		if err != nil {
			return nil, err
		}
		slices.Sort(state.Deleted)
		p.listed, p.gaps, p.gapsFrom = began, state.Deleted, state.FirstSeq
	}
	return p.gaps, nil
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
			page.noteSaved(saving)
			return nil
		}
		if errors.Is(err, bus.ErrFull) {
			return s.saveInMetadata(ctx, page, saving)
		}
	}
	return err
}

func (p *positionPage) noteSaved(saved map[string]position) {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.unsaved, func(consumer string, at position) bool { was, ok := saved[consumer]; return ok && at == was })
}

// saveInMetadata is for a full quota, against which a consumer's settings do not count. Room that
// was kept for the pages would not do, since any publish can take it once it is given up.
func (s *stream) saveInMetadata(ctx context.Context, page *positionPage, saving map[string]position) error {
	return s.conn.lock.change(ctx, func(ctx context.Context, l *link, _ *rosterView) error {
		for consumer, at := range saving {
			info, err := consumerInfo(ctx, l, s.Name, consumer)
			if err == nil && at.isOf(info) && at.At.After(positionInMetadata(info).At) {
				info.Config.Metadata = withEntry(info.Config.Metadata, metadataPosition, asJSON(at))
				_, err = updateConsumer(ctx, l, s.Name, info.Config)
			}
			if err != nil && !gone(err) {
				return err
			}
			page.noteSaved(map[string]position{consumer: at})
		}
		return nil
	})
}

func withEntry(metadata map[string]string, key, value string) map[string]string {
	all := map[string]string{}
	maps.Copy(all, metadata)
	all[key] = value
	return all
}

// positionInMetadata returns the zero position if there is none, or if a later one may have expired from triesStream.
func positionInMetadata(info *jetstream.ConsumerInfo) (at position) {
	if json.Unmarshal([]byte(info.Config.Metadata[metadataPosition]), &at) != nil || info.TimeStamp.Sub(at.At) > triesMaxAge {
		return position{}
	}
	return at
}

// savePositions reports whether it saved them all.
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
