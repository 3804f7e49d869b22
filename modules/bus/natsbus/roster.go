package natsbus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"

	"github.com/keelson/keelson/modules/natsclient"
)

const (
	// rosterEvery is how often a replica renews its entry and reads the others.
	rosterEvery = 2 * time.Second
	// entryLasts is how long the server keeps an entry that is not renewed. It adds up to a second.
	entryLasts = 10 * time.Second
	// answerTime is how long it takes until every replica has either answered a question or
	// dropped off the roster.
	answerTime = entryLasts + time.Second + rosterEvery
	// forbiddenRetry spaces requests that the server forbids, since it logs each of them.
	forbiddenRetry = 30 * time.Second
)

// roster tells this replica which others are live and what they declare.
//
// A replica's entry is a consumer on triesStream that matches no message, and carries an
// [announcement] as its metadata. The server deletes it once it is inactive. Unlike a stored
// heartbeat this needs no clock, writes nothing while nothing changes, works at a full quota,
// and does not expire while the server itself is down.
//
// An entry never changes: it is replaced by one with another name. The name ends with a
// digest of the announcement, so listing the names is all that a reader usually has to do.
type roster struct {
	conn  *conn
	id    string
	wake  chan struct{} // asks for a refresh now
	view  atomic.Pointer[rosterView]
	entry atomic.Pointer[string] // the name of this replica's entry, or "" if it has none

	turn  chan struct{}            // lets one refresh run at a time, and guards known
	known map[string]*announcement // by digest
}

// rosterView is the roster as it was read at one time. It never changes.
type rosterView struct {
	at time.Time // when the read began, which is after own was announced
	// err says why the roster could not be read or joined. Any other replica may then be
	// live, so nothing may be taken out of a stream or consumer.
	err error
	// steadySince is when this replica last joined the roster, or recovered from an error.
	steadySince time.Time
	own         *announcement
	others      []*announcement // each distinct one once
	locked      bool            // some replica holds the [changeLock]
	ids         []string        // of the other replicas
	lastLeft    time.Time       // when one was last found to have gone
}

func newRoster(c *conn) *roster {
	r := &roster{conn: c, id: nuid.Next(), wake: make(chan struct{}, 1), turn: make(chan struct{}, 1)}
	r.view.Store(&rosterView{own: &announcement{}})
	r.entry.Store(new(""))
	return r
}

// hasOthers reports whether another replica was live at the last reading.
func (r *roster) hasOthers() bool { return len(r.view.Load().others) > 0 }

// recent returns a view that is young enough to show every question that may soon be settled.
func (r *roster) recent(ctx context.Context) (*rosterView, error) {
	return r.readSince(ctx, time.Now().Add(-2*rosterEvery))
}

// readSince returns a view that was read at or after since. Callers that wait together share
// one read. An error is one that may pass; a lasting one is in the view.
func (r *roster) readSince(ctx context.Context, since time.Time) (*rosterView, error) {
	if view := r.view.Load(); view.serves(since) {
		return view, nil
	}
	select {
	case r.turn <- struct{}{}:
		defer func() { <-r.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	before := r.view.Load()
	if before.serves(since) {
		return before, nil
	}
	view, err := r.refresh(ctx, before)
	if err != nil {
		view = &rosterView{at: time.Now(), err: err, own: before.own, others: before.others, ids: before.ids}
	}
	view.lastLeft = before.lastLeft
	if slices.ContainsFunc(before.ids, func(id string) bool { return !slices.Contains(view.ids, id) }) {
		view.lastLeft = view.at
	}
	r.view.Store(view)
	if view.failedForNow() {
		return nil, err
	}
	r.report(before, view)
	return view, nil
}

func (v *rosterView) failedForNow() bool { return temporary(v.err) || gone(v.err) }

func (v *rosterView) serves(since time.Time) bool {
	if forbidden(v.err) {
		return time.Since(v.at) < forbiddenRetry
	}
	return !v.at.Before(since) && !v.failedForNow()
}

// refresh announces what this replica declares and then reads the others, until what it has
// read calls for no other announcement.
func (r *roster) refresh(ctx context.Context, view *rosterView) (*rosterView, error) {
	steadySince, fresh := view.steadySince, false
	for round := 1; ; round++ {
		own := r.conn.announce(view)
		name := entryPrefix + r.id + "-" + own.digest
		if fresh && name == r.entryName() {
			return view, nil
		}
		if r.entryName() == "" || steadySince.IsZero() {
			steadySince = time.Now()
		}
		if round > 3 && !backOff(ctx, round-3) {
			return nil, ctx.Err()
		}
		next := &rosterView{steadySince: steadySince, own: own}
		err := r.conn.try(ctx, tryLimit, func(ctx context.Context, l *link) error {
			if err := r.enter(ctx, l, name, own); err != nil {
				return err
			}
			return r.read(ctx, l, next)
		})
		fresh = err == nil
		switch {
		case fresh:
			view = next
		case !errors.Is(err, jetstream.ErrConsumerNotFound): // which means that an entry was replaced as it was being read
			return nil, err
		}
	}
}

func (r *roster) entryName() string { return *r.entry.Load() }

func (r *roster) enter(ctx context.Context, l *link, name string, own *announcement) error {
	if name == r.entryName() {
		return nil
	}
	if _, err := createConsumer(ctx, l, triesStream, markerConfig(name, entryLasts, metadataDeclares, own.encoded)); err != nil {
		return err
	}
	r.entry.Store(&name)
	return nil
}

// read fills in the view. It also deletes this replica's older entries, and notes if
// the current one has expired.
func (r *roster) read(ctx context.Context, l *link, view *rosterView) error {
	handle, err := r.conn.streams[triesStream].handleOn(ctx, l)
	if err != nil {
		return err
	}
	view.at = time.Now()
	names, err := consumerNames(ctx, l, handle)
	if err != nil {
		return err
	}
	view.locked = slices.Contains(names, lockName)
	known := map[string]*announcement{}
	for _, name := range names {
		rest, isEntry := strings.CutPrefix(name, entryPrefix)
		id, digest, _ := strings.Cut(rest, "-")
		if isEntry && id != r.id {
			view.ids = append(view.ids, id)
		}
		switch {
		case !isEntry, name == r.entryName():
		case id == r.id:
			err = deleteConsumer(ctx, l, triesStream, name)
		case known[digest] == nil:
			known[digest], err = r.fetch(ctx, l, name, digest)
			view.others = append(view.others, known[digest])
		}
		if err != nil {
			return err
		}
	}
	r.known = known
	if !slices.Contains(names, r.entryName()) {
		r.entry.Store(new(""))
	}
	return nil
}

func (r *roster) fetch(ctx context.Context, l *link, name, digest string) (*announcement, error) {
	if cached := r.known[digest]; cached != nil {
		return cached, nil
	}
	info, err := consumerInfo(ctx, l, triesStream, name)
	if err != nil {
		return nil, err
	}
	var other announcement
	if err := json.Unmarshal([]byte(info.Config.Metadata[metadataDeclares]), &other); err != nil {
		return nil, fmt.Errorf("consumer %s of stream %s: %w", name, triesStream, err)
	}
	other.index()
	return &other, nil
}

// report says when the roster is out of use. A replica without the permission is invisible
// to others that have it, which may then drop what it needs. At the limit of consumers nobody
// can take the lock either, so nothing is dropped.
func (r *roster) report(before, view *rosterView) {
	const problem = "this replica cannot tell the others what it declares: "
	if forbidden(view.err) {
		r.conn.Problem("stream "+triesStream, "roster", problem+view.err.Error())
		return
	}
	r.conn.Problem("stream "+triesStream, "roster", "")
	if view.err != nil && before.err == nil {
		r.conn.Log.Warn(problem + view.err.Error())
	}
}

func forbidden(err error) bool {
	_, is := errors.AsType[*natsclient.Refusal](err)
	return is
}

// follow keeps the view, and this replica's announcement, current until the bus stops.
func (r *roster) follow() {
	for {
		select {
		case <-time.After(rosterEvery):
		case <-r.wake:
		case <-r.conn.ctx.Done():
			return
		}
		ctx, cancel := context.WithTimeout(r.conn.ctx, entryLasts)
		_, _ = r.readSince(ctx, time.Now()) // the view has the error, and the next round tries again
		cancel()
	}
}

// keepEntry renews this replica's entry until the bus stops. It is apart from follow, so that a
// slow read cannot make the entry expire.
func (r *roster) keepEntry() {
	for sleep(r.conn.ctx, rosterEvery) {
		if err := r.renew(r.conn.ctx); forbidden(err) {
			sleep(r.conn.ctx, forbiddenRetry)
		}
	}
}

func (r *roster) refreshSoon() {
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

func (r *roster) renew(ctx context.Context) error {
	name := r.entryName()
	if name == "" {
		return nil
	}
	err := r.conn.try(ctx, rosterEvery, func(ctx context.Context, l *link) error { return keepConsumer(ctx, l, triesStream, name) })
	if forbidden(err) {
		r.conn.Problem("stream "+triesStream, "renewal", "this replica cannot show the others that it is live: "+err.Error())
	} else if err == nil {
		r.conn.Problem("stream "+triesStream, "renewal", "")
	}
	return err
}

// leave deletes this replica's entry, so that the others need not wait for it to expire.
func (r *roster) leave(ctx context.Context) {
	r.conn.Problem("stream "+triesStream, "roster", "")
	r.conn.Problem("stream "+triesStream, "renewal", "")
	select {
	case r.turn <- struct{}{}:
		defer func() { <-r.turn }()
	case <-ctx.Done():
		return
	}
	if name := r.entryName(); name != "" {
		r.conn.deleteMarker(ctx, name)
	}
}
